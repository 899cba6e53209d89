"""From a sample of inputs to a variant that is ready to run: from the cache, or else compiled."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from edgefuse import progress
from edgefuse.api.backends import label
from edgefuse.api.feeds import Drivers
from edgefuse.api.samples import Shapes, shapes_of
from edgefuse.api.saved import SavedModel, SavedStage, SavedVariant
from edgefuse.api.source import Origin
from edgefuse.api.variant import Variant, sizes_for
from edgefuse.api.weights import Packing, Weights
from edgefuse.cache import Store, key_of
from edgefuse.compiler.schedule import Compute, HostCall, Sample, Schedule, extent_key
from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.expr import Symbols
from edgefuse.options import Options
from edgefuse.program import Program, link
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.executable import Executable
from edgefuse.runtime.quotas import needing_memory, return_freed_memory
from edgefuse.runtime.sharing import sharing_of
from edgefuse.target import REFERENCE

if TYPE_CHECKING:
    from edgefuse.graph import Graph

Traced = tuple[Schedule, Symbols]
_WORTH_COLLECTING = 1 << 23
"""Bytes of model above which the graph's cycles are collected at once: they hold weights."""


class Compilation:
    def __init__(
        self, origin: Origin, options: Options, store: Store | None = None, tune: bool = False
    ) -> None:
        self._origin, self._options, self._store, self._tune = origin, options, store, tune
        self.saved = SavedModel(store, origin)
        self._weights = Weights()

    @property
    def notes(self) -> list[str]:
        if self._store is None or self._store.trouble is None:
            return []
        return [f"The cache in {self._store.folder} was not written: {self._store.trouble}."]

    def variant(self, sample: Sample, varying: frozenset[str], drivers: Drivers) -> Variant:
        """`varying` holds the keys of the sizes that are to be symbols."""
        with needing_memory("compile the model"):
            if None in drivers:  # The reference backend reads the graph itself, with static shapes.
                traced = self._trace(sample, frozenset(), drivers)
                return self._compile(traced, sample, drivers, None)
            variant = self._load_or_compile(sample, varying, drivers)
        if self._origin.let_go() and self._origin.nbytes > _WORTH_COLLECTING:
            return_freed_memory()
        return variant

    def _load_or_compile(
        self, sample: Sample, varying: frozenset[str], drivers: Drivers
    ) -> Variant:
        trace = cache(partial(self._trace, sample, varying, drivers))
        shapes = shapes_of(sample)
        fixed = [
            [None if extent_key(n, axis) in varying else size for axis, size in enumerate(shape)]
            for n, shape in enumerate(shapes.values())
        ]
        targets = [driver.target for driver in drivers if driver]
        parts = (self._options, self._tune, targets, list(shapes), fixed, sorted(varying))
        key = None
        for key, saved in self.saved.variants(parts):  # noqa: B007  (the last key is written)
            if saved is None or sizes_for(saved.schedule, shapes, sample.seen) is None:
                continue
            schedule: Schedule | None = saved.schedule
            if any(isinstance(stage, HostCall) for stage in saved.schedule.stages):
                schedule = _with_functions(saved.schedule, shapes, trace())
            if schedule is not None:
                with suppress(LookupError, DeviceError):
                    return self._restore(saved, schedule, drivers)
                break
        return self._compile(trace(), sample, drivers, key)

    def _trace(self, sample: Sample, varying: frozenset[str], drivers: Drivers) -> Traced:
        from edgefuse.compiler.partition import partition
        from edgefuse.compiler.stages import trace_model

        progress.report("tracing", 0, 1)
        symbols = Symbols(varying)
        schedule = trace_model(self._origin.open(), sample, symbols)
        targets = [driver.target if driver else REFERENCE for driver in drivers]
        return partition(schedule, targets, [label(driver) for driver in drivers]), symbols

    def _restore(self, saved: SavedVariant, schedule: Schedule, drivers: Drivers) -> Variant:
        """Raises LookupError if a part is gone."""
        executables, weights = {}, self.saved.weights_of(saved)
        for position, parts in saved.stages.items():
            stage = schedule.stages[position]
            assert self._store and isinstance(stage, Compute) and isinstance(stage.work, Program)
            binary, driver = self._store.read("code", parts.code), drivers[stage.device]
            if binary is None or driver is None:
                raise LookupError(parts.code)
            executables[position] = self._load(stage.work, driver, binary, parts, weights)
        return Variant(schedule, drivers, executables, saved.observed, saved.names)

    def _load(
        self,
        program: Program,
        driver: Driver,
        binary: bytes,
        parts: SavedStage,
        weights: Callable[[str], Array],
    ) -> Executable:
        constants = {
            n: self._weights.place(driver, digest, weights) for n, digest in parts.constants.items()
        }
        return Executable(program, driver, binary, self._options.threads, constants)

    def _compile(
        self, traced: Traced, sample: Sample, drivers: Drivers, key: str | None
    ) -> Variant:
        schedule, symbols = traced
        stages, executables, parts = list(schedule.stages), {}, {}
        weights: dict[str, Array] = {}
        for position, stage in enumerate(stages):
            if isinstance(stage, Compute) and (driver := drivers[stage.device]):
                assert not isinstance(stage.work, Program)
                options = self._options
                if self._tune:
                    where = (position, list(sample.types.items()), symbols.observed)
                    options = self._tuned(stage.work, driver, symbols, where)
                progress.report("compiling", position, len(stages))
                executable, parts[position] = self._fit(stage.work, driver, options, weights)
                executables[position] = executable
                stages[position] = replace(stage, work=executable.program)
        slots = [s if s.data is None else replace(s, data=s.data.copy()) for s in schedule.slots]
        schedule = replace(schedule, stages=tuple(stages), slots=tuple(slots))
        names = tuple(spec.name for spec in self._origin.open().outputs)
        if key is not None:
            self.saved.save(
                key, SavedVariant(schedule, symbols.observed, names, parts, {}), weights
            )
        return Variant(schedule, drivers, executables, symbols.observed, names)

    def _tuned(self, graph: Graph, driver: Driver, symbols: Symbols, where: object) -> Options:
        from edgefuse.tuner import tune

        options = self._options
        choices = self.saved.remembered(
            "tuning",
            (options, driver.target, sorted(symbols.varying), where),
            lambda: tune(graph, driver, options, dict(symbols.values)).choices,
        )
        return replace(options, choices=choices)

    def _fit(
        self, graph: Graph, driver: Driver, options: Options, weights: dict[str, Array]
    ) -> tuple[Executable, SavedStage]:
        """Compiles, with smaller work-groups each time that the driver finds them too large.

        The program's constants are added to `weights`, by digest.
        """
        from edgefuse.compiler.pipeline import compile_graph
        from edgefuse.runtime.queued import GroupSizeError

        target = driver.target
        while True:
            packing = Packing(self._weights, driver, self._origin.drop_pages)
            try:
                program = compile_graph(graph, target, options, packing.keep)
                result = self._build(program, driver, packing)
                weights.update(packing.kept)
                return result
            except GroupSizeError as error:
                target = error.fit(target)

    def _build(
        self, program: Program, driver: Driver, packing: Packing
    ) -> tuple[Executable, SavedStage]:
        own = packing.kept
        if driver.target.has_work_groups:
            sharing_of(driver).check_room(
                sum(x.nbytes for x in own.values()), "the model's weights"
            )
        key = key_of(driver.target, link(program.codes)) if self._store else ""
        parts = SavedStage(key, {n: packing.digest(data) for n, data in program.constants.items()})
        executable = None
        if self._store and (binary := self._store.read("code", key)) is not None:
            with suppress(DeviceError):
                executable = self._load(program, driver, binary, parts, own.__getitem__)
        if executable is None:
            binary = driver.compile(program.codes)
            executable = self._load(program, driver, binary, parts, own.__getitem__)
            if self._store:
                self._store.write("code", key, [binary])
        return executable, parts


def _with_functions(saved: Schedule, shapes: Shapes, traced: Traced) -> Schedule | None:
    """The saved schedule with the host functions of a new trace, if both take the same path."""
    fresh, symbols = traced
    old, new = ([s for s in each.stages if isinstance(s, HostCall)] for each in (saved, fresh))
    alike = [(s.name, s.nodes, s.keys) for s in old] == [(s.name, s.nodes, s.keys) for s in new]
    if not alike or sizes_for(saved, shapes, symbols.observed) is None:
        return None
    functions = iter([stage.function for stage in new])
    stages = [
        replace(stage, function=next(functions)) if isinstance(stage, HostCall) else stage
        for stage in saved.stages
    ]
    return replace(saved, stages=tuple(stages))
