"""One trace of a model, loaded on its devices and ready to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.compiler.stages import Checkpoint, Compute, HostCall, Read, Schedule, extent_key
from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.graph import Graph
from edgefuse.reference import run_graph
from edgefuse.runtime.executable import Executable, Workspace

Sizes = dict[E.Expr, int]


class GuardError(Exception):
    """Sizes read from the data do not fit this variant."""

    def __init__(self, seen: dict[str, int]) -> None:
        self.seen = seen


def _passes(checkpoint: Checkpoint, found: Mapping[str, int], sizes: Sizes) -> bool:
    sizes.update((E.symbol(key), value) for key, value in found.items())
    sizes.update((symbol, found[key]) for symbol, key in checkpoint.symbols)
    return E.guards_hold(checkpoint.guards, sizes)


class Variant:
    def __init__(self, schedule: Schedule, executables: Mapping[int, Executable]) -> None:
        self.schedule = schedule
        self.executables = executables
        """By the position of their stage."""

    def admit(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes | None:
        """The symbols' values for inputs of these shapes, or None if a guard fails."""
        schedule = self.schedule
        if tuple(shapes) != schedule.feeds or tuple(map(len, shapes.values())) != schedule.ranks:
            return None
        sizes: Sizes = {}
        return sizes if _passes(schedule.entry, extents_by_key(shapes), sizes) else None

    def run(
        self,
        feeds: Sequence[Array],
        sizes: Sizes,
        state: Mapping[str, Array],
        workspaces: Sequence[Workspace],
    ) -> tuple[list[Array], dict[str, Array]]:
        """The outputs, and the next state. `sizes` gains those that are read from the data."""
        schedule = self.schedule
        slots: list[Any] = [slot.data for slot in schedule.slots]
        slots[: len(feeds)] = feeds
        for before, _ in schedule.variables:
            slots[before] = state.get(schedule.slots[before].name, slots[before])
        fresh: set[int] = set()
        seen: dict[str, int] = {}
        for position, stage in enumerate(schedule.stages):
            if isinstance(stage, Compute):
                inputs = [np.require(slots[n], requirements="CA") for n in stage.inputs]
                if isinstance(stage.work, Graph):
                    results = run_graph(stage.work, inputs)
                else:
                    specs = [schedule.slots[n] for n in stage.outputs]
                    results = [
                        np.empty([E.evaluate_size(n, sizes) for n in spec.shape], spec.dtype.numpy)
                        for spec in specs
                    ]
                    replay = workspaces[stage.device].replay(self.executables[position], sizes)
                    replay.run([*inputs, *results])
                    fresh.update(stage.outputs)
                for n, result in zip(stage.outputs, results, strict=True):
                    slots[n] = result
            else:
                found = _on_host(stage, slots)
                seen.update(found)
                if not _passes(stage.then, found, sizes):
                    raise GuardError(seen)
        if schedule.status is not None and slots[schedule.status]:
            raise InputError(schedule.messages[int(slots[schedule.status]) - 1])

        def own(n: int) -> Array:
            if n in fresh:
                fresh.remove(n)
                return slots[n]  # type: ignore[no-any-return]
            return np.array(slots[n], order="C")

        outputs = [own(n) for n in schedule.outputs]
        return outputs, {schedule.slots[a].name: own(b) for a, b in schedule.variables}


def _on_host(stage: HostCall | Read, slots: list[Any]) -> dict[str, int]:
    if isinstance(stage, Read):
        return dict(zip(stage.keys, slots[stage.slot].ravel().tolist(), strict=True))
    found = {}
    results = stage.function(*[slots[n] for n in stage.inputs])
    for n, keys, result in zip(stage.outputs, stage.keys, results, strict=True):
        slots[n] = result
        found.update((key, size) for key, size in zip(keys, result.shape, strict=True) if key)
    return found


def extents_by_key(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    return {
        extent_key(position, axis): size
        for position, shape in enumerate(shapes.values())
        for axis, size in enumerate(shape)
    }
