"""Each step of the pipeline as text for people. `docs/architecture.md` walks through an example."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from edgefuse.compiler.dumps.graphs import Names, graph_lines, group_lines
from edgefuse.compiler.dumps.kernels import kernel_lines
from edgefuse.compiler.module import Module
from edgefuse.compiler.observer import Observer
from edgefuse.compiler.pipeline import compile_model
from edgefuse.compiler.schedule import Compute, HostCall, Read, Sample
from edgefuse.fusion import Storage
from edgefuse.graph import Graph
from edgefuse.importers import ModelFile
from edgefuse.kernel import ir
from edgefuse.options import Options
from edgefuse.program import Code, Program, link
from edgefuse.target import Target

Listing = Literal["graph", "groups", "ir", "source"]


class _Collector(Observer):
    def __init__(self, step: Listing) -> None:
        super().__init__()
        self._step = step
        self.stages: list[list[str]] = []

    def simplified(self, graph: Graph) -> None:
        self.stages.append(list(graph_lines(graph, Names())) if self._step == "graph" else [])

    def fused(self, storage: Storage) -> None:
        if self._step == "groups":
            self.stages[-1] += group_lines(storage)

    def printed(self, kernel: ir.Kernel, code: Code, target: Target) -> None:
        if self._step == "ir":
            self.stages[-1] += [*kernel_lines(kernel, code.name), ""]


def dump(
    step: Listing,
    file: ModelFile,
    targets: Sequence[Target],
    options: Options,
    sample: Sample | None,
) -> list[str]:
    """The lines of one step's result. A sample's shapes are built in."""
    collector = _Collector(step)
    module = compile_model(file, targets, options, sample, fixed=bool(sample), observer=collector)
    if step == "source":
        devices = range(len(targets))
        return [line for n in devices for line in link(module.codes(n)).splitlines()]
    lines, texts, stages = _symbols(module), iter(collector.stages), module.schedule.stages
    for position, stage in enumerate(stages):
        title = f"stage {position}"
        if isinstance(stage, Compute):
            assert isinstance(stage.work, Program)
            lines += [f"{title}, on {targets[stage.device].label}:"] * (len(stages) > 1)
            lines += next(texts)
        elif isinstance(stage, Read | HostCall):
            found = ", ".join(repr(symbol) for symbol, _ in stage.then.symbols) or "a condition"
            work = f"reads {found}" if isinstance(stage, Read) else f"calls {stage.name}"
            lines.append(f"{title}: the host {work}")
        lines += [""] * (bool(lines) and lines[-1] != "")
    return lines[:-1]


def _symbols(module: Module) -> list[str]:
    schedule, lines = module.schedule, []
    for symbol, key in schedule.entry.symbols:
        position, axis = map(int, key.removeprefix("feed").split("."))
        name, typical = schedule.feeds[position], schedule.typical[key]
        lines.append(f'{symbol!r} is axis {axis} of "{name}"; tiles are chosen for {typical}')
    return [*lines, ""] if lines else []
