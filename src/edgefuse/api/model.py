"""A loaded model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from edgefuse.api.backends import Lineup
from edgefuse.api.compilation import Compilation
from edgefuse.api.engine import Engine, remember
from edgefuse.api.feeds import apart_from, checked_destinations, checked_feeds
from edgefuse.api.samples import Shapes, shapes_of, with_any_shapes, with_zeros
from edgefuse.api.shortcut import Shortcut, signature
from edgefuse.api.source import Interface, Origin
from edgefuse.api.state import State
from edgefuse.api.variant import Instance, sizes_for
from edgefuse.compiler.schedule import Sample
from edgefuse.dtypes import Array
from edgefuse.errors import InputError, ModelError
from edgefuse.importers import ModelFile
from edgefuse.options import Options
from edgefuse.runtime.driver import Driver

if TYPE_CHECKING:
    from edgefuse.api.plan import Plan

Feeds = Mapping[str, Any] | Sequence[Any]


class Model:
    """What `ef.load` returns. Any number of threads may run it at once."""

    def __init__(
        self,
        model: ModelFile | Engine,
        driver: Driver | None = None,
        options: Options | None = None,
    ) -> None:
        """A file runs on `driver`, or on the reference backend, and is compiled when it is run."""
        if isinstance(model, ModelFile):
            origin = Origin(model)
            compilation = Compilation(origin, options or Options())
            model = Engine(origin, Interface.of(model), Lineup((driver,)), compilation)
        self.inputs, self.outputs = model.interface.inputs, model.interface.outputs
        self._open_engine: Engine | None = model
        self._state = State()
        self._latest: Instance | None = None
        self._first_plan: Plan | None = None
        self._shapes: Shapes = {}
        """Those that were given to `load`."""
        self._reload: Callable[[Origin], Callable[[], Model]] | None = None
        """Gives a function that can be pickled, and that loads this model again."""

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reload is None:
            raise InputError("only a model that came from ef.load can be pickled")
        return _unpickle, (self._reload(self._engine.origin), self._state.arrays())

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise InputError("the model is closed")
        return self._open_engine

    def run(self, feeds: Feeds, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Every output, by name. Those that `out` names are written into the memory it gives."""
        engine = self._engine
        arrays = key = None
        if type(feeds) is dict:
            if len(feeds) == len(engine.names):
                arrays = [feeds.get(name) for name in engine.names]
        elif type(feeds) in (list, tuple):
            arrays = list(feeds)
        if arrays is not None and (key := signature(arrays)) is not None:
            shortcut = engine.shortcuts.get(key)
            results = shortcut.run(engine.pool, self._state, arrays, out) if shortcut else None
            if shortcut and results is not None:
                self._latest = shortcut.instance
                return results

        data = checked_feeds(engine.interface, feeds, engine.drivers)
        places = {} if out is None else checked_destinations(engine.interface, out, engine.drivers)
        if places:
            data = apart_from(data, places)
        results, instance = engine.run(data, places, self._state)
        self._latest = instance
        if key is not None and (shortcut := Shortcut.of(instance)):
            remember(engine.shortcuts, key, shortcut)
        return {**results, **(out or {})}

    @property
    def plan(self) -> Plan:
        """For the latest run's shapes. Before a run, for those given to `load` or in the file."""
        from edgefuse.api.plan import describe

        engine = self._engine
        if self._latest is not None:
            return describe(self._latest, engine.notes)
        if self._first_plan is None:
            shapes = {**engine.interface.stored_shapes, **self._shapes}
            try:
                instance, note = with_any_shapes(engine.interface, shapes, self._preview)
            except ModelError:  # A converter stores 1 for an unknown extent, which may be too few.
                if shapes == self._shapes:
                    raise
                instance, note = with_any_shapes(engine.interface, self._shapes, self._preview)
            self._first_plan = describe(instance, (*engine.notes, note))
        return self._first_plan

    def _preview(self, sample: Sample) -> tuple[Instance, str]:
        variant = self._engine.preview(with_zeros(sample))
        shapes = shapes_of(sample)
        sizes = sizes_for(variant.schedule, shapes, variant.observed)
        assert sizes is not None
        note = f"The model has not run yet. This plan is for zeros of shapes {shapes}."
        return Instance(variant, sizes), note

    def reset(self) -> None:
        """Gives every variable its first value again."""
        self._state.replace({})

    def clone(self) -> Model:
        """A model with this one's code and weights, and with fresh state."""
        twin = Model(self._engine)
        twin._latest, twin._shapes, twin._reload = self._latest, self._shapes, self._reload
        return twin

    def close(self) -> None:
        """Frees what no clone uses, once the runs in progress have ended."""
        self._open_engine = self._latest = None
        self._state = State()


def _unpickle(load: Callable[[], Model], variables: Mapping[str, Array]) -> Model:
    model = load()
    model._state.replace(variables)
    return model
