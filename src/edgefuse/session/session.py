"""What a model and its clones share: its modules, its devices and a pool of arenas.

A run takes the first module whose guards hold, in an order that does not depend on earlier runs:

1. The one with shapes built in, if `load` was given these shapes or the file fixes them.
2. The general one, which suits every size.
3. One traced for a run that broke a guard, which happens only where the graph itself differs.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from edgefuse.compiler.samples import Shapes, fixed_sample, shapes_of
from edgefuse.compiler.schedule import Sample
from edgefuse.dtypes import dtype_of
from edgefuse.errors import DeviceError, Error, ModelError, NeedsDataError
from edgefuse.importers import TensorSpec
from edgefuse.locks import Lockable
from edgefuse.quotas import usable_cpus
from edgefuse.runtime.region import Data
from edgefuse.runtime.workspace import Pool
from edgefuse.session.devices import DeviceList
from edgefuse.session.loaded import LoadedModule
from edgefuse.session.loader import Loader, Need
from edgefuse.session.run import GuardError, Run, Timings, on_host
from edgefuse.session.sizes import Shape, Sized
from edgefuse.session.state import State
from edgefuse.source.interface import check_shape
from edgefuse.target import REFERENCE

_MODULES_KEPT = 16
"""Beside the general one and the first."""
_SHAPES_REMEMBERED = 64
_MOST_ARENAS = 8
_NEEDED_DATA = "A run compiled the model, because its graph depends on its inputs."
_GUARD_FAILED = "A run compiled the model again, because its inputs gave it another graph."


Bound = tuple[LoadedModule, Sized]
"""A module, with the sizes of its first segment."""


class Session:
    def __init__(
        self, loader: Loader, devices: DeviceList, shapes: Shapes, pool: Pool | None = None
    ) -> None:
        """`shapes` are those that were given to `load`."""
        self.loader, self.devices, self.shapes = loader, devices, shapes
        self.interface = loader.interface
        self.pool = pool or Pool(max(2, min(usable_cpus(), _MOST_ARENAS)))
        self._fixed = fixed_sample(self.interface, shapes)
        self._compiling = Lockable()
        self._modules: tuple[tuple[LoadedModule, bool], ...] = ()
        """Each with whether its shapes are built in."""
        self._general: LoadedModule | None = None
        self._has_tried_general = False
        self._late: dict[str, None] = {}
        """Notes on why runs have had to wait for the compiler."""
        self._bound: dict[tuple[Any, ...], Bound] = {}
        """For recent shapes, the module that last ran them."""

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.devices.notes, *self._late, *self.loader.cache.notes)

    @property
    def first(self) -> LoadedModule | None:
        """What `prepare` loaded."""
        return self._general if self._fixed is None else next((x for x, _ in self._modules), None)

    def prepare(self) -> None:
        """Loads the module that runs will need, unless that takes their data or their ranks."""
        with self._compiling.lock:
            if self._fixed is not None:
                with suppress(NeedsDataError):
                    self._add(Need(self._fixed, fixed=True))
            elif not self._interprets:
                self._load_general()

    def run(
        self,
        specs: Sequence[TensorSpec],
        feeds: list[Data],
        places: list[Any] | None,
        state: State,
        timings: Timings | None = None,
    ) -> tuple[dict[str, Data], LoadedModule, Sized]:
        """The outputs, and what they were computed with. A run that is timed keeps the state.

        `places` has for each output the memory that it goes to, or None, and then one more None.
        """
        parts: list[Any] = [] if specs is self.interface.inputs else [s.name for s in specs]
        for x in feeds:
            parts.append(x.shape)
        key = tuple(parts)
        bound = self._bound.get(key) or self._bind(key, specs, feeds, state, {})
        failures = 0
        while True:
            loaded, sized = bound
            try:
                if loaded.variables:
                    return self._run_with_state(bound, feeds, places, state, timings)
                run = Run(loaded, feeds + loaded.initial, places or loaded.no_places)
                workspaces = self.pool.pick()
                with workspaces.lock:
                    results, sized = run.execute(sized, workspaces, timings)
                return results, loaded, sized
            except GuardError as failure:
                failures += 1
                if failures > 4 * _MODULES_KEPT + len(failure.seen):
                    raise ModelError(
                        "the sizes that the model reads from its data change from one attempt "
                        "to the next, as when a host function is random"
                    ) from None
                seen = failure.seen
            bound = self._bind(key, specs, feeds, state, seen)

    def _run_with_state(
        self,
        bound: Bound,
        feeds: list[Data],
        places: list[Any] | None,
        state: State,
        timings: Timings | None,
    ) -> tuple[dict[str, Data], LoadedModule, Sized]:
        (loaded, sized), count = bound, len(bound[0].names)
        slots, places = feeds + loaded.initial, (places or loaded.no_places)[:count]
        with state.lock:
            for n, slot in loaded.variables:
                slots[n] = state.read(slot)
            places += [state.spare(slot, loaded.writers.get(n)) for slot, n in loaded.assigned]
            run, workspaces = Run(loaded, slots, [*places, None]), self.pool.pick()
            with workspaces.lock:
                results, sized = run.execute(sized, workspaces, timings)
            values = {slot.name: results.pop(n) for n, (slot, _) in enumerate(loaded.assigned)}
            if timings is None:
                state.commit(values)
        return results, loaded, sized

    @property
    def _interprets(self) -> bool:
        """The interpreter has nothing to compile, so it always gets the shapes as constants."""
        return any(driver.target == REFERENCE for driver in self.devices.working)

    def _bind(
        self,
        key: tuple[Any, ...],
        specs: Sequence[TensorSpec],
        feeds: Sequence[Data],
        state: State,
        seen: Mapping[str, int],
    ) -> Bound:
        """A module for these inputs and these sizes from data, which is loaded if there is none."""
        names, shapes = tuple([spec.name for spec in specs]), [x.shape for x in feeds]
        fixed = self._interprets or (
            self._fixed is not None
            and dict(zip(names, shapes, strict=True)) == shapes_of(self._fixed)
        )
        bound = self._find(names, shapes, seen, fixed)
        if bound is None:
            for spec, shape in zip(specs, shapes, strict=True):
                check_shape(spec, shape)
            types = {n: (dtype_of(x.dtype), x.shape) for n, x in zip(names, feeds, strict=True)}
            data = dict(zip(names, map(on_host, feeds), strict=True))
            sample = Sample(types, data, state.arrays(), seen)
            with self._compiling.lock:
                if not fixed and specs is self.interface.inputs:
                    self._load_general()
                bound = self._find(names, shapes, seen, fixed)
                if bound is None:
                    why = _GUARD_FAILED if self._general or self._modules else _NEEDED_DATA
                    loaded = self._add(Need(sample, fixed))
                    self._late.update({} if self._interprets else {why: None})
                    sized = loaded.sizes.first(names, shapes)
                    assert sized is not None, "a trace does not hold for its own sample"
                    bound = loaded, sized
        self._bound[key] = bound
        if len(self._bound) > _SHAPES_REMEMBERED:
            with suppress(KeyError, RuntimeError, StopIteration):  # Another thread got there first.
                del self._bound[next(iter(self._bound))]
        return bound

    def _find(
        self, names: tuple[str, ...], shapes: list[Shape], seen: Mapping[str, int], fixed: bool
    ) -> Bound | None:
        for loaded, is_fixed in ((self._general, False), *self._modules):
            if loaded is not None and is_fixed == fixed:
                sized = loaded.sizes.first(names, shapes)
                if sized is not None and (not seen or loaded.sizes.furthest(sized, seen)):
                    return loaded, sized
        return None

    def _load_general(self) -> None:
        if not self._has_tried_general:
            try:
                self._general = self._load(Need())
            except DeviceError:
                raise
            except (NeedsDataError, Error):
                pass  # A run's own trace either succeeds, or fails with that run's sizes to show.
            self._has_tried_general = True

    def _add(self, need: Need) -> LoadedModule:
        loaded, kept = self._load(need), self._modules
        if len(kept) > _MODULES_KEPT:
            self._bound, kept = {}, (kept[0], *kept[2:])
        self._modules = (*kept, (loaded, need.fixed))
        return loaded

    def preview(self, sample: Sample) -> LoadedModule:
        """A module for guessed inputs, which is not kept."""
        with self._compiling.lock:
            return self.loader.load(Need(sample, fixed=True), self.devices.working)

    def _load(self, need: Need) -> LoadedModule:
        """Until a module has been loaded, a device that fails gives way to the next."""
        while True:
            try:
                loaded = self.loader.load(need, self.devices.working)
                self._record(loaded, need.sample)
            except DeviceError as error:
                first, *rest = self.devices.drivers
                if self._modules or self._general or not rest:
                    raise
                failed, following = first.target.label, rest[0].target.label
                note = f"{failed} failed, so {following} runs the model: {error}"
                self.devices = DeviceList(tuple(rest), (*self.devices.notes, note))
                warnings.warn(note, RuntimeWarning, stacklevel=2)
            else:
                return loaded

    def _record(self, loaded: LoadedModule, sample: Sample | None) -> None:
        """Records the launches and, for a sample, allocates the arena: their faults show now."""
        shapes = shapes_of(sample) if sample else {}
        sized = loaded.sizes.first(tuple(shapes), list(shapes.values())) if sample else None
        workspaces = self.pool.pick()
        with workspaces.lock:
            if not workspaces.refusal:
                for position, symbols, _ in sized.stages if sized else ():
                    executable = loaded.stages[position].executable
                    workspaces.on(executable.driver).replay(executable, symbols)
                for stage in loaded.stages.values():
                    workspaces.on(stage.executable.driver).record(stage.executable)
