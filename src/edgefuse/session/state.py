"""The variables that a model keeps between runs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.locks import Lockable
from edgefuse.runtime.memory import Address
from edgefuse.runtime.region import Data, Region, dense_strides
from edgefuse.runtime.sharing.base import Sharing
from edgefuse.session.foresight import Foresight
from edgefuse.session.loaded import LoadedModule, Updated

Shape = tuple[int, ...]
_LEAST_ROOM = 1 << 17
"""Bytes for a variable that grows, so that it does not move in each of its first runs."""
_LEAST_ROOM_APART = 1 << 20
"""The same in a GPU's own memory, where to move a cache takes as long as a dozen runs."""


def _strides(shape: Shape, order: Sequence[int], itemsize: int) -> Shape:
    steps = dense_strides([shape[n] for n in order], itemsize)
    return tuple([steps[order.index(n)] for n in range(len(order))])


def _has_room(memory: Region, shape: Shape, order: Sequence[int], sharing: Sharing) -> bool:
    layout = sharing, _strides(shape, order, memory.dtype.itemsize)
    return (memory.space, memory.strides) == layout and memory.shape[order[0]] >= shape[order[0]]


@dataclass(slots=True, eq=False)
class _Extent:
    """The layers of a cache share one, so a run lengthens them all in a single assignment."""

    shape: Shape


class Held:
    """A variable's value: the elements of `memory` up to `shape`. Any others are spare room."""

    __slots__ = ("extent", "memory")

    def __init__(self, memory: Data, shape: Shape) -> None:
        self.memory, self.extent = memory, _Extent(shape)

    @property
    def shape(self) -> Shape:
        return self.extent.shape

    @property
    def data(self) -> Data:
        memory = self.memory
        if isinstance(memory, Region) and memory.shape != self.shape:
            return memory.part((0,) * len(self.shape), self.shape)
        return memory

    def read(self) -> Array:
        data = self.data
        return data.read() if isinstance(data, Region) else data.copy()

    def with_room(
        self, shape: Shape, order: Sequence[int], sharing: Sharing, zeros: Region | None = None
    ) -> Region:
        """Its memory, moved if need be so that it can be updated in place until it has `shape`.
        `zeros`, if given, has room for that."""
        memory, dtype, outer, room = self.memory, self.memory.dtype, order[0], list(shape)
        if isinstance(memory, Region) and _has_room(memory, shape, order, sharing):
            return memory
        strides = _strides(shape, order, dtype.itemsize)
        if shape != self.shape:
            least = _LEAST_ROOM if sharing.is_unified else _LEAST_ROOM_APART
            room[outer] = max(2 * shape[outer], least // max(strides[outer], 1))
        data, moved = self.data, zeros or sharing.empty(room, dtype, strides, zeroed=True)
        target = moved.part((0,) * len(room), self.shape)
        if isinstance(data, Region):
            data.copy_to(target)
        elif data.size:
            target.write(data)
        self.memory = moved
        return moved


Fed = tuple[list[Held], tuple[Shape, ...]]
"""The values of the inputs that a model feeds itself, and their shapes."""


@dataclass(slots=True, eq=False)
class _Room:
    """Where alike variables are updated in place. A run checks them all at once."""

    values: list[Held]
    extent: _Extent
    memories: list[Region]
    addresses: list[Address]
    length: int
    """How far their outermost axis can grow."""


class State(Lockable):
    """A run holds the lock from reading the values to committing the next.

    It writes those beside the present ones, or into spare room, so a failed run changes nothing.
    """

    def __init__(self, values: Mapping[str, Array] | None = None) -> None:
        super().__init__()
        self.values: dict[str, Held] = {}
        """Those that are no longer the first."""
        self._spares: dict[str, Region] = {}
        self._loaded: LoadedModule | None = None
        self._rooms: dict[Updated, _Room] = {}
        """As the last run of that module left them."""
        self._retired: dict[Updated, list[Region]] = {}
        """A GPU's own memory, kept through a reset: to allocate it and to bind the launches to it
        again would take longer than a short prompt does."""
        self._updated: list[tuple[Updated, _Room, Shape]] = []
        """By the present run, with their next shapes."""
        self.grows = False
        """Whether the last run lengthened a variable."""
        self._fed: tuple[dict[str, Held], list[Held], list[tuple[_Extent, int]]] | None = None
        """`values` as `fed` last saw it, what that gave, and their runs of one extent."""
        self.foresight = Foresight()
        self.replace(values or {})

    def fed(self, names: Sequence[str]) -> Fed | None:
        """None if any still has its first value. The names are always the same."""
        if self._fed is None or self._fed[0] is not self.values:
            if not all(name in self.values for name in names):
                return None
            values = [self.values[name] for name in names]
            runs = [(x, len(list(run))) for x, run in groupby(x.extent for x in values)]
            self._fed = self.values, values, runs
        shapes: tuple[Shape, ...] = ()
        for extent, count in self._fed[2]:
            shapes += (extent.shape,) * count
        return self._fed[1], shapes

    def supply(self, loaded: LoadedModule, slots: list[Any]) -> None:
        """Puts the values in a run's slots, which have those of the feeds already."""
        self._updated = []
        if loaded is not self._loaded:
            self._rooms, self._retired, self._loaded = {}, {}, loaded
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

    def in_place(
        self, alike: Updated, slots: list[Any], shape: Shape, sharing: Sharing
    ) -> list[Address]:
        """Memory that has these variables' values in it, and room for them to reach `shape`."""
        outer = alike.order[0]
        if alike in self._rooms and self._rooms[alike].length >= shape[outer]:
            room = self._rooms[alike]
        else:
            self._rooms.pop(alike, None)  # Each old buffer then goes before the next one moves.
            values = [slots[n] for n in alike.slots]
            pairs = zip_longest(values, self._cleared(alike, shape, sharing))
            memories = [x.with_room(shape, alike.order, sharing, zeros) for x, zeros in pairs]
            length = min(memory.shape[outer] for memory in memories)
            extent, self._fed = _Extent(values[0].shape), None
            for value in values:
                value.extent = extent
            room = _Room(values, extent, memories, [memory.address for memory in memories], length)
        self._updated.append((alike, room, shape))
        return room.addresses

    def _cleared(self, alike: Updated, shape: Shape, sharing: Sharing) -> list[Region]:
        """What these variables had before their values were replaced, if it has room."""
        memories = self._retired.pop(alike, [])
        if not (memories and all(_has_room(x, shape, alike.order, sharing) for x in memories)):
            return []
        sharing.clear([x.address.memory for x in memories])
        return memories

    def commit(self, loaded: LoadedModule, results: dict[Any, Data]) -> None:
        """Takes the next values from a run that has succeeded."""
        rooms = {alike: room for alike, room, _ in self._updated}
        self.grows = any(room.extent.shape != shape for _, room, shape in self._updated)
        are_known = rooms == self._rooms
        before = self.values
        values = before if are_known and not loaded.assigned else dict(before)
        for number, (name, _) in enumerate(loaded.assigned):
            data = results.pop(number)
            values[name] = Held(data, data.shape)
        for alike, room, shape in self._updated:
            if not are_known:
                values.update(zip(alike.names, room.values, strict=True))
            room.extent.shape = shape
        # In this order, an interrupt never leaves a value that is also a spare.
        self._spares, self.values = {}, values
        self._rooms, self._fed = rooms, self._fed if values is before else None
        for name, _ in loaded.assigned:
            if (old := before.get(name)) and isinstance(old.memory, Region):
                self._spares[name] = old.memory

    def replace(self, values: Mapping[str, Array]) -> None:
        with self.lock:
            rooms, self._rooms, self._updated, self.grows = self._rooms, {}, [], False
            self.values = {name: Held(data, data.shape) for name, data in values.items()}
            self._fed = None
            for alike, room in rooms.items():
                if room.memories[0].array is None and room.memories[0].nbytes:
                    self._retired[alike] = room.memories

    def arrays(self) -> dict[str, Array]:
        """Copies of `values`."""
        with self.lock:
            return {name: value.read() for name, value in self.values.items()}
