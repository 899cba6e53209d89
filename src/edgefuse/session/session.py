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
from functools import partial
from operator import attrgetter
from typing import Any

from edgefuse.compiler.first_state import FirstShapes, first_shapes, shape_at, zeros_for
from edgefuse.compiler.samples import Shapes, fixed_sample, shapes_of
from edgefuse.compiler.schedule import Sample
from edgefuse.dtypes import dtype_of
from edgefuse.errors import DeviceError, Error, InputError, ModelError, NeedsDataError
from edgefuse.importers import TensorSpec
from edgefuse.locks import Lockable
from edgefuse.quotas import usable_cpus
from edgefuse.runtime.region import Data
from edgefuse.runtime.workspace import Pool, Workspaces
from edgefuse.session.devices import DeviceList
from edgefuse.session.foresight import Bound
from edgefuse.session.loaded import LoadedModule
from edgefuse.session.loader import Loader, Need
from edgefuse.session.run import GuardError, Run, Timings, on_host
from edgefuse.session.sizes import Shape, Sized
from edgefuse.session.state import Fed, Held, State
from edgefuse.source.interface import check_shape
from edgefuse.target import REFERENCE

_MODULES_KEPT = 16
"""Beside the general one and the first."""
_SHAPES_REMEMBERED = 64
_MOST_ARENAS = 8
_SHAPE_OF = attrgetter("shape")
_NEEDED_DATA = "A run compiled the model, because its graph depends on its inputs."
_GUARD_FAILED = "A run compiled the model again, because its inputs gave it another graph."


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
        self._state_names = tuple(spec.name for spec in self.interface.state)
        self._names = (*(spec.name for spec in self.interface.inputs), *self._state_names)
        self._has_variables = bool(self.interface.state)
        self._firsts: FirstShapes | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.devices.notes, *self._late, *self.loader.cache.notes)

    @property
    def may_have_variables(self) -> bool:
        """Until a module has been loaded, nobody knows."""
        return self._has_variables or not (self._general or self._modules)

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
        feeds: list[Any],
        places: list[Any] | None,
        state: State,
        timings: Timings | None = None,
        fed: Fed | None = None,
    ) -> tuple[dict[str, Data], LoadedModule, Sized]:
        """The outputs, and what they were computed with.

        `places` has for each output the memory that it goes to, or None, and then one more None.
        `fed` is only for a call that holds the state's lock.
        """
        if self._has_variables and fed is None:
            with state.lock:
                fed = state.fed(self._state_names) or self._fed_first(specs, feeds, state)
                return self.run(specs, feeds, places, state, timings, fed)
        key = tuple(map(_SHAPE_OF, feeds))
        if fed is not None:
            feeds, key = feeds + fed[0], key + fed[1]
        if specs is not self.interface.inputs:
            key = (*[spec.name for spec in specs], *key)
        known = state.foresight.bound_for(key) if state.grows else self._bound.get(key)
        bound = known or self._bind(key, specs, feeds, state, {})
        foresees = state.grows and specs is self.interface.inputs
        failures = 0
        while True:
            loaded, sized = bound
            slots, ends = feeds + loaded.initial, places or loaded.no_places
            if loaded.has_variables:
                if fed is None:  # This module is the first to show that the model has any.
                    return self.run(specs, feeds, places, state, timings)
                ends = ends[: len(loaded.names)] + loaded.no_places[len(loaded.names) :]
                state.supply(loaded, slots)
            try:
                workspaces = self.pool.pick()
                idle = partial(self._foresee, key, state, workspaces) if foresees else None
                with workspaces.lock:
                    results, sized = Run(loaded, slots, ends, state).execute(
                        sized, workspaces, timings, idle
                    )
            except GuardError as failure:
                failures += 1
                if failures > 4 * _MODULES_KEPT + len(failure.seen):
                    raise ModelError(
                        "the sizes that the model reads from its data change from one attempt "
                        "to the next, as when a host function is random"
                    ) from None
                seen = failure.seen
            else:
                if fed is not None:
                    state.commit(loaded, results)
                return results, loaded, sized
            bound = self._bind(key, specs, feeds, state, seen)

    def _foresee(self, shapes: tuple[Shape, ...], state: State, workspaces: Workspaces) -> None:
        """Sizes the run after this one, if a module that is loaded suits it."""
        if (following := state.foresight.guess(shapes)) is None:
            return
        names, listed = self._names, list(following)
        if bound := self._find(names, listed, {}, self._is_fixed(names, listed)):
            loaded, sized = bound
            for position, symbols, _ in sized.stages:
                executable = loaded.stages[position].executable
                workspaces.on(executable.driver).foresee(executable, symbols)
            state.foresight.expect(following, bound)

    def _fed_first(self, specs: Sequence[TensorSpec], feeds: list[Data], state: State) -> Fed:
        """`State.fed`, where some have their first values."""
        values = [
            state.values.get(spec.name) or self._first_value(spec, specs, feeds)
            for spec in self.interface.state
        ]
        return values, tuple(map(_SHAPE_OF, values))

    def _first_value(
        self, spec: TensorSpec, specs: Sequence[TensorSpec], feeds: list[Data]
    ) -> Held:
        given = {other.name: x.shape for other, x in zip(specs, feeds, strict=True)}
        built_in = shapes_of(self._fixed) if self._fixed else {}
        if spec.name in self.shapes or (built_in and given.items() <= built_in.items()):
            shape = self.shapes.get(spec.name, built_in.get(spec.name, ()))
        elif all(isinstance(size, int) for size in spec.shape or ()):
            shape = spec.shape  # type: ignore[assignment]
        else:
            for other in self.interface.inputs:
                check_shape(other, given[other.name])
            shape = shape_at(self._first_shapes()[spec.name], list(given.values()))
        return Held(zeros_for(spec, shape), shape)

    def _first_shapes(self) -> FirstShapes:
        if self._firsts is None:
            general = self._general
            self._firsts = first_shapes(general.schedule) if general else self.loader.first_shapes()
        return self._firsts

    @property
    def _interprets(self) -> bool:
        """The interpreter has nothing to compile, so it always gets the shapes as constants."""
        return self.devices.working[-1].target is REFERENCE

    def bound_for(self, specs: Sequence[TensorSpec], feeds: list[Data], state: State) -> Bound:
        """What a run with these inputs would start with."""
        names = () if specs is self.interface.inputs else [spec.name for spec in specs]
        key = (*names, *[x.shape for x in feeds])
        return self._bound.get(key) or self._bind(key, specs, feeds, state, {})

    def _bind(
        self,
        key: tuple[Any, ...],
        specs: Sequence[TensorSpec],
        feeds: Sequence[Data | Held],
        state: State,
        seen: Mapping[str, int],
    ) -> Bound:
        """A module for these inputs and these sizes from data, which is loaded if there is none."""
        is_usual, shapes = specs is self.interface.inputs, list(key[len(key) - len(feeds) :])
        names = self._names if is_usual else (*key[: len(specs)], *self._state_names)
        fixed = self._is_fixed(names, shapes)
        bound = self._find(names, shapes, seen, fixed)
        if bound is None:
            for spec, shape in zip((*specs, *self.interface.state), shapes, strict=True):
                check_shape(spec, shape)
            with self._compiling.lock:
                if not fixed and is_usual:
                    self._load_general()
                bound = self._find(names, shapes, seen, fixed)
                if bound is None:
                    why = _GUARD_FAILED if self._general or self._modules else _NEEDED_DATA
                    loaded = self._add_for(names, feeds, state, seen, fixed)
                    self._late.update({} if self._interprets else {why: None})
                    sized = loaded.sizes.first(names, shapes)
                    assert sized is not None, "a trace does not hold for its own sample"
                    bound = loaded, sized
        if state.grows and not seen:  # These shapes will not come again.
            return bound
        self._bound[key] = bound
        if len(self._bound) > _SHAPES_REMEMBERED:
            with suppress(KeyError, RuntimeError, StopIteration):  # Another thread got there first.
                del self._bound[next(iter(self._bound))]
        return bound

    def _is_fixed(self, names: tuple[str, ...], shapes: list[Shape]) -> bool:
        """Whether these shapes get a module that has them built in."""
        return self._interprets or (
            self._fixed is not None
            and dict(zip(names, shapes, strict=True)) == shapes_of(self._fixed)
        )

    def _add_for(
        self,
        names: Sequence[str],
        feeds: Sequence[Data | Held],
        state: State,
        seen: Mapping[str, int],
        fixed: bool,
    ) -> LoadedModule:
        arrays = [x.read() if isinstance(x, Held) else on_host(x) for x in feeds]
        data = dict(zip(names, arrays, strict=True))
        types = {name: (dtype_of(x.dtype), x.shape) for name, x in data.items()}
        own = {name: x.read() for name, x in state.values.items() if name not in data}
        try:
            return self._add(Need(Sample(types, data, own, seen), fixed))
        except (InputError, ModelError) as error:
            kept = next((name for name in self._state_names if name in state.values), None)
            if kept is None:
                raise
            raise type(error)(
                f'{error}. Earlier runs have left the state "{kept}" with shape '
                f"{data[kept].shape}; reset() clears it"
            ) from error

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
                self._has_variables |= loaded.has_variables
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
