"""The variables that a model keeps between runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.locks import Lockable
from edgefuse.runtime.region import Data, Region, dense_strides
from edgefuse.runtime.sharing.base import Sharing
from edgefuse.session.loaded import LoadedModule

Shape = tuple[int, ...]
_LEAST_ROOM = 1 << 17
"""Bytes for a variable that grows, so that it does not move in each of its first runs."""


@dataclass(slots=True)
class Held:
    """A variable's value: the elements of `memory` up to `shape`. Any others are spare room."""

    memory: Data
    shape: Shape
    order: tuple[int, ...] | None = None
    """The memory's axes from the outermost, if it was made to be updated in place."""

    @property
    def data(self) -> Data:
        memory = self.memory
        if isinstance(memory, Region) and memory.shape != self.shape:
            return memory.part((0,) * len(self.shape), self.shape)
        return memory

    def read(self) -> Array:
        data = self.data
        return data.read() if isinstance(data, Region) else data.copy()

    def make_room(self, shape: Shape, order: tuple[int, ...], sharing: Sharing) -> Region:
        """Its memory, moved if need be so that it can be updated in place until it has `shape`."""
        memory, outer = self.memory, order[0]
        is_here = type(memory) is Region and memory.space is sharing
        if is_here and self.order == order and memory.shape[outer] >= shape[outer]:
            return memory  # type: ignore[return-value]
        room, itemsize = list(shape), memory.dtype.itemsize
        if shape != self.shape:
            row = math.prod(shape[n] for n in order[1:]) * itemsize
            room[outer] = max(2 * shape[outer], _LEAST_ROOM // max(row, 1))
        steps = dict(zip(order, dense_strides([room[n] for n in order], itemsize), strict=True))
        moved = sharing.empty(room, memory.dtype, [steps[n] for n in sorted(order)], zeroed=True)
        data, target = self.data, moved.part((0,) * len(shape), self.shape)
        if isinstance(data, Region):
            data.copy_to(target)
        else:
            target.write(data)
        self.memory, self.order = moved, order
        return moved


class State(Lockable):
    """A run holds the lock from reading the values to committing the next.

    It writes those beside the present ones, or into spare room, so a failed run changes nothing.
    """

    def __init__(self, values: Mapping[str, Array] | None = None) -> None:
        super().__init__()
        self.values: dict[str, Held] = {}
        """Those that are no longer the first."""
        self._spares: dict[str, Region] = {}
        self.replace(values or {})

    def supply(self, loaded: LoadedModule, slots: list[Any]) -> None:
        """Puts the values in a run's slots, which have those of the feeds already."""
        for n, slot in loaded.own:
            name, first = slot.name, slot.data
            assert first is not None
            value = slots[n] = self.values.get(name) or Held(first, first.shape)
            if (value.shape, value.memory.dtype) != (first.shape, first.dtype):
                raise ModelError(
                    f'variable "{name}" holds {value.memory.dtype} of shape {value.shape}, and '
                    f"these inputs need {first.dtype} of shape {first.shape}; call reset() first"
                )
        for n in loaded.read:
            slots[n] = slots[n].data

    def spare(self, name: str, shape: Shape, dtype: np.dtype[Any], sharing: Sharing) -> Region:
        """Memory on a GPU for a variable's next value."""
        spare, nbytes = self._spares.get(name), math.prod(shape) * dtype.itemsize
        if spare is None or spare.space is not sharing:
            spare = sharing.empty(shape, dtype)
        elif spare.address.memory.nbytes < nbytes:
            spare = sharing.empty((2 * math.prod(shape),), dtype)
        if (spare.shape, spare.dtype) != (shape, dtype) or not spare.is_dense:
            spare = spare.viewed_as(shape, dtype)
        self._spares[name] = spare
        return spare

    def commit(self, loaded: LoadedModule, slots: list[Any], results: dict[Any, Data]) -> None:
        """Takes the next values from a run that has succeeded."""
        values = {name: slots[n] for name, n in loaded.updated}
        for number, (name, _) in enumerate(loaded.assigned):
            data = results.pop(number)
            values[name] = Held(data, data.shape)
        # In this order, an interrupt never leaves a value that is also a spare.
        before, self._spares = self.values, {}
        self.values = {**before, **values}
        for name, _ in loaded.assigned:
            if (old := before.get(name)) and isinstance(old.memory, Region):
                self._spares[name] = old.memory

    def replace(self, values: Mapping[str, Array]) -> None:
        with self.lock:
            self.values = {name: Held(data, data.shape) for name, data in values.items()}

    def arrays(self) -> dict[str, Array]:
        """Copies of `values`."""
        with self.lock:
            return {name: value.read() for name, value in self.values.items()}
