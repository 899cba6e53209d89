"""What a model and its clones share: compiled variants, weights, and a pool of arenas."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from edgefuse.api.backends import Lineup, label
from edgefuse.api.compilation import Compilation
from edgefuse.api.execution import Execution, GuardError, Timings, on_host
from edgefuse.api.feeds import Data, Drivers
from edgefuse.api.samples import Shapes, shapes_of
from edgefuse.api.shortcut import Shortcut
from edgefuse.api.source import Interface, Origin
from edgefuse.api.state import State
from edgefuse.api.variant import Instance, Variant, extents_by_key, sizes_for
from edgefuse.compiler.schedule import Sample
from edgefuse.dtypes import dtype_of
from edgefuse.errors import DeviceError, ModelError
from edgefuse.runtime.quotas import usable_cpus
from edgefuse.runtime.turns import Turns
from edgefuse.runtime.workspace import Pool

Item = TypeVar("Item")

_VARIANTS_KEPT = 16
_SHAPES_REMEMBERED = 64
_MOST_ARENAS = 8


class Engine:
    def __init__(
        self,
        origin: Origin,
        interface: Interface,
        lineup: Lineup,
        compilation: Compilation,
        pool: Pool | None = None,
    ) -> None:
        self.origin, self.interface, self.lineup = origin, interface, lineup
        self.pool = pool or Pool(max(2, min(usable_cpus(), _MOST_ARENAS)))
        self.names = [spec.name for spec in interface.inputs]
        self.shortcuts: dict[tuple[Any, ...], Shortcut] = {}
        self._compilation = compilation
        self._compiling = Turns()
        self._variants: tuple[Variant, ...] = ()
        """Oldest first: those have the most extents built in, and so are the fastest."""
        self._favourites: dict[tuple[Any, ...], Instance] = {}
        """What last worked for some shapes."""
        self._first_seen: dict[str, int] = {}
        self._varying: frozenset[str] = frozenset()

    @property
    def drivers(self) -> Drivers:
        """Those of the lineup that can get work: up to the first that runs everything."""
        drivers = self.lineup.drivers
        able = (n for n, driver in enumerate(drivers) if not driver or driver.target.has_float64)
        return drivers[: next(able, 0) + 1]

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.lineup.notes, *self._compilation.notes)

    def run(
        self,
        feeds: Mapping[str, Data],
        out: Mapping[str, Data],
        state: State,
        timings: Timings | None = None,
    ) -> tuple[dict[str, Any], Instance]:
        """A run that is timed leaves the state as it was."""
        shapes = {name: data.shape for name, data in feeds.items()}
        key = tuple(shapes.items())
        seen: dict[str, int] = {}
        failures = 0

        def sample() -> Sample:
            types = {name: (dtype_of(data.dtype), data.shape) for name, data in feeds.items()}
            arrays = {name: on_host(data) for name, data in feeds.items()}
            return Sample(types, arrays, state.arrays(), seen)

        instance = self._favourites.get(key) or self.instance(shapes, seen, sample)
        while True:
            try:
                with state.lock if instance.variant.schedule.variables else nullcontext():
                    workspaces = self.pool.pick()
                    with workspaces.lock:
                        execution = Execution(instance, workspaces, timings)
                        outputs, following = execution.run(list(feeds.values()), out, state)
                    if following and timings is None:
                        state.commit(following)
            except GuardError as failure:
                seen = failure.seen
                failures += 1
                if failures > 4 * _VARIANTS_KEPT + len(seen):
                    raise ModelError(
                        "the sizes that the model reads from its data change from one attempt "
                        "to the next, as when a host function is random"
                    ) from None
                instance = self.instance(shapes, seen, sample)
                continue
            remember(self._favourites, key, instance)
            return outputs, Instance(instance.variant, execution.sizes)

    def instance(
        self, shapes: Shapes, seen: Mapping[str, int], sample: Callable[[], Sample]
    ) -> Instance:
        """A variant for these inputs and these sizes from data, compiled if there is none."""
        variant = self._find(shapes, seen)
        if variant is None:
            made = sample()
            with self._compiling.lock:
                variant = self._find(shapes, seen) or self._add(made, shapes)
        sizes = sizes_for(variant.schedule, shapes, {})
        assert sizes is not None
        return Instance(variant, sizes)

    def _find(self, shapes: Shapes, seen: Mapping[str, int]) -> Variant | None:
        fitting = (v for v in self._variants if sizes_for(v.schedule, shapes, seen) is not None)
        return next(fitting, None)

    def _add(self, sample: Sample, shapes: Shapes) -> Variant:
        found = {**extents_by_key(list(shapes.values())), **sample.seen}
        variant = self._build(sample, self._varying | self._changed(found))
        self._varying |= self._changed(found) | self._changed(variant.observed)
        self._first_seen = {**variant.observed, **self._first_seen}
        if len(self._variants) == _VARIANTS_KEPT:
            self._favourites, self.shortcuts = {}, {}
        self._variants = (*self._variants[1 - _VARIANTS_KEPT :], variant)
        return variant

    def _changed(self, found: Mapping[str, int]) -> set[str]:
        return {key for key, size in found.items() if self._first_seen.get(key, size) != size}

    def preview(self, sample: Sample) -> Variant:
        """A variant for guessed inputs. It is not kept, lest real ones count as a second shape."""
        with self._compiling.lock:
            return self._compilation.variant(sample, frozenset(), self.drivers)

    def _build(self, sample: Sample, varying: frozenset[str]) -> Variant:
        """Until one has been built, a device that fails gives way to the next."""
        while True:
            try:
                variant = self._compilation.variant(sample, varying, self.drivers)
                self._bind(variant, shapes_of(sample))
            except DeviceError as error:
                first, *rest = self.lineup.drivers
                if self._variants or not rest:
                    raise
                note = f"{label(first)} failed, so {label(rest[0])} runs the model: {error}"
                self.lineup = Lineup(tuple(rest), (*self.lineup.notes, note))
                warnings.warn(note, RuntimeWarning, stacklevel=2)
            else:
                return variant

    def _bind(self, variant: Variant, shapes: Shapes) -> None:
        """Allocates the arena and records the launches, so that their faults show now."""
        sizes = sizes_for(variant.schedule, shapes, variant.observed)
        if sizes is None:  # It is from the cache, and was traced with other sizes from data.
            return
        workspaces = self.pool.pick()
        with workspaces.lock:
            for executable in () if workspaces.refusal else variant.executables.values():
                workspaces.on(executable.driver).recording(executable, executable.key(sizes))


def remember(known: dict[Any, Item], key: Any, item: Item) -> None:
    known[key] = item
    if len(known) > _SHAPES_REMEMBERED:
        with suppress(KeyError, RuntimeError, StopIteration):  # Another thread got there first.
            del known[next(iter(known))]
