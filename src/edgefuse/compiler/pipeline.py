"""The compiler, as its own table of contents. Nothing here needs a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from edgefuse import expr as E
from edgefuse import progress, templates
from edgefuse.compiler.assembly import assemble
from edgefuse.compiler.interpreted import interpreted
from edgefuse.compiler.module import Module
from edgefuse.compiler.observer import Observer
from edgefuse.compiler.partition import partition
from edgefuse.compiler.schedule import Compute, Sample, Schedule, Stage
from edgefuse.compiler.sizes import known_symbols, sizes_at, sizes_of_sample
from edgefuse.compiler.tracing import trace_fixed, trace_general
from edgefuse.compiler.updates import update_in_place
from edgefuse.fusion import choose_storage, fuse
from edgefuse.graph import Graph
from edgefuse.importers import ModelFile
from edgefuse.options import Options
from edgefuse.passes import simplify
from edgefuse.program import Program
from edgefuse.source.interface import Interface
from edgefuse.target import REFERENCE, Target

Choices = Mapping[int, tuple[int, ...]]
"""From the tuner: `Options.choices`, by the position of their stage."""


def compile_model(
    file: ModelFile,
    targets: Sequence[Target],
    options: Options,
    sample: Sample | None = None,
    *,
    fixed: bool = False,
    choices: Choices | None = None,
    observer: Observer | None = None,
) -> Module:
    """The model for these targets, each of which takes the nodes that those before it cannot run.

    The result holds for every size that it can, and for `sample` if there is one. With `fixed`,
    the sample's shapes are built in.
    """
    schedule, observer = trace_stages(file, targets, sample, fixed=fixed), observer or Observer()
    sizes = sizes_at(schedule, sizes_of_sample(schedule, sample))
    stages: list[Stage] = []
    for position, stage in enumerate(schedule.stages):
        if isinstance(stage, Compute):
            graph, target = stage.work, targets[stage.device]
            own = replace(options, choices=(choices or {}).get(position, ()))
            assert isinstance(graph, Graph)
            if target == REFERENCE:
                observer.simplified(graph)
                program = interpreted(graph, known_symbols(schedule, position))
            else:
                program = compile_graph(graph, target, own, observer)
            if not E.guards_hold(program.conditions, sizes):
                program = compile_graph(graph, target, replace(own, wide=True), observer)
            stage = replace(stage, work=program)
        stages.append(stage)
    # A copy, so that the module holds no view of the file.
    slots = [s if s.data is None else replace(s, data=s.data.copy()) for s in schedule.slots]
    schedule = replace(schedule, stages=tuple(stages), slots=tuple(slots))
    return Module(schedule, tuple(targets), options, Interface.of(file))


def trace_stages(
    file: ModelFile, targets: Sequence[Target], sample: Sample | None, *, fixed: bool
) -> Schedule:
    """The model's graph, cut where the host must step in and where the device must change."""
    progress.report("tracing", 0, 1)
    schedule = trace_fixed(file, sample) if fixed and sample else trace_general(file, sample)
    return update_in_place(partition(schedule, targets), targets)


def compile_graph(
    graph: Graph, target: Target, options: Options, observer: Observer | None = None
) -> Program:
    observer = observer or Observer()
    graph = simplify(graph, target, options)
    observer.simplified(graph)
    fused = fuse(graph, target, options, templates.chaining(target, options))
    storage = choose_storage(fused, target, options)
    observer.fused(storage)
    return assemble(storage, target, options, observer)
