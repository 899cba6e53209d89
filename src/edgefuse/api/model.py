"""A loaded model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from edgefuse.api.feeds import named_feeds
from edgefuse.api.source import Source, read_source
from edgefuse.api.variant import GuardError, Variant, extents_by_key
from edgefuse.compiler.stages import Compute, Sample, trace_model, with_guards
from edgefuse.dtypes import Array, dtype_of
from edgefuse.expr import Symbols
from edgefuse.graph import Graph, NeedsDataError
from edgefuse.importers import ModelFile, Request, open_model
from edgefuse.options import Options
from edgefuse.runtime.discovery import drivers
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.executable import Executable, Workspace

_VARIANTS_KEPT = 16


class Model:
    def __init__(self, file: ModelFile, driver: Driver | None, options: Options) -> None:
        self._file, self._driver, self._options = file, driver, options
        self.inputs, self.outputs = file.inputs, file.outputs
        self._variants: list[Variant] = []
        self._first_seen: dict[str, int] = {}
        self._varying: set[str] = set()
        self._state: dict[str, Array] = {}
        self._workspaces = [Workspace(driver)] if driver else []

    def _note(self, found: Mapping[str, int]) -> None:
        for key, value in found.items():
            if self._first_seen.setdefault(key, value) != value:
                self._varying.add(key)

    def _compile(self, sample: Sample) -> Variant:
        self._note(extents_by_key({name: shape for name, (_, shape) in sample.types.items()}))
        self._note(sample.seen)
        symbols = Symbols(frozenset(self._varying if self._driver else ()))
        schedule = trace_model(self._file, sample, symbols)
        self._note(symbols.observed)
        executables, stages = {}, list(schedule.stages)
        for position, stage in enumerate(stages):
            if self._driver and isinstance(stage, Compute) and isinstance(stage.work, Graph):
                from edgefuse.compiler.pipeline import compile_graph

                program = compile_graph(stage.work, self._driver.target, self._options)
                stages[position] = replace(stage, work=program)
                binary = self._driver.compile(program.codes)
                executables[position] = Executable(
                    program, self._driver, binary, self._options.threads
                )
        variant = Variant(
            with_guards(replace(schedule, stages=tuple(stages)), symbols), executables
        )
        self._variants = [variant, *self._variants[: _VARIANTS_KEPT - 1]]
        return variant

    def run(self, feeds: Mapping[str, Any] | Sequence[Any]) -> dict[str, Array]:
        arrays = named_feeds(self._file, feeds)
        shapes = {name: array.shape for name, array in arrays.items()}
        types = {name: (dtype_of(array.dtype), array.shape) for name, array in arrays.items()}
        untried, seen = list(self._variants), {}
        while True:
            variant = (
                untried.pop(0)
                if untried
                else self._compile(Sample(types, arrays, self._state, seen))
            )
            sizes = variant.admit(shapes)
            if sizes is None:
                continue
            try:
                outputs, self._state = variant.run(
                    list(arrays.values()), sizes, self._state, self._workspaces
                )
            except GuardError as failure:
                seen = failure.seen
                continue
            return {spec.name: y for spec, y in zip(self._file.outputs, outputs, strict=True)}

    def reset(self) -> None:
        self._state = {}


def load(
    source: Source,
    backend: str = "auto",
    *,
    precision: Literal["fp32", "fp16"] = "fp32",
    fast_math: bool = False,
    threads: int | None = None,
    fuse: bool = True,
    cache: bool = True,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Model:
    data, path = read_source(source)
    request = Request(
        path.name if path else "the model",
        path.parent if path else None,
        signature,
        None if outputs is None else tuple(outputs),
        custom_ops or {},
    )
    file = open_model(data, request)
    driver = None if backend == "reference" else drivers("cpu" if backend == "auto" else backend)[0]
    model = Model(
        file, driver, Options(precision, fast_math, fuse, threads or len(os.sched_getaffinity(0)))
    )
    shapes: dict[str, Any] = {
        spec.name: file.stored_shapes.get(spec.name, spec.shape) for spec in file.inputs
    }
    if all(
        shape is not None and all(isinstance(n, int) for n in shape) for shape in shapes.values()
    ):
        with suppress(NeedsDataError):
            model._compile(
                Sample({s.name: (dtype_of(s.dtype), shapes[s.name]) for s in file.inputs})
            )
    return model
