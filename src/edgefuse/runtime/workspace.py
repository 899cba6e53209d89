"""The device memory that one run works in, and the launches that are bound to it."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.runtime.driver import Address, Argument, Driver, Memory, Replay
from edgefuse.runtime.executable import Executable, Sizes
from edgefuse.runtime.host import address_of, as_bytes
from edgefuse.runtime.region import Region
from edgefuse.runtime.sharing import sharing_of
from edgefuse.runtime.turns import Turns

_RECORDINGS_KEPT = 32
"""For each program. A shape that has dropped out is planned again, never compiled."""
_GROWTH = 1.25
"""Growing unbinds every launch, so an arena for dynamic shapes gets some to spare."""
_WORTH_IMPORTING = 1 << 16
"""Bytes below which a copy costs less than an import."""
_BYTE = np.dtype(np.uint8)


class Recording(NamedTuple):
    replay: Replay
    groups: tuple[int, ...]
    """The group of each call."""


class Workspace:
    """An arena that grows as needed. It serves one run at a time."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.sharing = driver, sharing_of(driver)
        self.buffers: list[Memory] = []
        self._lengths: list[int] = []
        self._recordings: weakref.WeakKeyDictionary[
            Executable, OrderedDict[tuple[int, ...], Recording]
        ] = weakref.WeakKeyDictionary()
        self._sides: dict[int, Region] = {}
        self._imports: dict[int, tuple[weakref.ref[Array], tuple[int, int], Address]] = {}

    def release(self) -> None:
        """Gives all memory back, and remembers how large the arena was."""
        self.buffers = []
        for held in (self._recordings, self._sides, self._imports):
            held.clear()

    def reserve(self, lengths: Sequence[int] = (), besides: int = 0, growth: float = 1) -> None:
        """Makes the arena at least as long as `lengths`, and as it was before `release`.

        It must leave room for `besides` more bytes. A buffer that grows does so by at least
        the factor `growth`.
        """
        wanted = self._lengths + [0] * (len(lengths) - len(self._lengths))
        for n, length in enumerate(lengths):
            if length > wanted[n]:
                spare = min(int(wanted[n] * growth), self.driver.target.max_allocation)
                wanted[n] = max(length, spare)
        held = sum(buffer.nbytes for buffer in self.buffers)
        self.sharing.check_room(sum(wanted) + besides - held, "a run of the model")
        if wanted != self._lengths or len(self.buffers) < len(wanted):
            self._recordings.clear()
            self.buffers = []  # The old arena goes before the new one comes.
            self.buffers = [self.driver.allocate(length) for length in wanted]
            self._lengths = wanted

    def recording(self, executable: Executable, key: tuple[int, ...]) -> Recording:
        """The program's launches, for the sizes that `key` holds."""
        known = self._recordings.get(executable)
        if known is not None and key in known:
            known.move_to_end(key)
            return known[key]
        sizes: Sizes = dict(zip(executable.symbols, key, strict=True))
        layout, ports = executable.layout(sizes), executable.ports(sizes)
        outputs = sum(port.nbytes for port in ports if port.is_output)
        self.reserve(layout.buffers, outputs, _GROWTH if key else 1)
        bound = executable.bind(sizes, layout, self.buffers)
        replay = self.driver.record(executable.module, bound.calls, ports, executable.threads)
        known = self._recordings.setdefault(executable, OrderedDict())
        known[key] = Recording(replay, bound.groups)
        if len(known) > _RECORDINGS_KEPT:
            known.popitem(last=False)
        return known[key]

    def side(self, number: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Region:
        """Memory outside the arena that is good until this run ends, and is used again after."""
        nbytes = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
        if number not in self._sides or self._sides[number].nbytes < nbytes:
            self._sides[number] = self.sharing.empty((nbytes,), _BYTE)
        return self._sides[number].viewed_as(shape, dtype)

    def imported(self, number: int, array: Array) -> Argument:
        """A dense array as a GPU driver's argument: its own memory if that pays, else itself."""
        if array.nbytes < _WORTH_IMPORTING or not self.sharing.is_unified:
            return array
        place, last = (address_of(array), array.nbytes), self._imports.get(number)
        if last and last[0]() is array and last[1] == place:
            return last[2]
        with suppress(InputError):
            address = Address(self.sharing.import_host(as_bytes(array)))
            self._imports[number] = (weakref.ref(array), place, address)
            return address
        return array


class Workspaces(Turns):
    """One for each device that a run uses. Hold the lock to use them."""

    def __init__(self) -> None:
        super().__init__()
        self.by_driver: dict[Driver, Workspace] = {}
        self.refusal: str | None = None
        """Why no memory may be used now."""

    def require_memory(self) -> None:
        if self.refusal:
            raise InputError(self.refusal)

    def on(self, driver: Driver) -> Workspace:
        if self.refusal or driver not in self.by_driver:
            self.require_memory()
            self.by_driver[driver] = Workspace(driver)
        return self.by_driver[driver]

    def release(self) -> None:
        for workspace in self.by_driver.values():
            workspace.release()

    def abandon(self) -> None:
        super().abandon()
        for workspace in self.by_driver.values():
            if not workspace.driver.target.has_work_groups:  # A GPU's cannot be touched at all.
                workspace.release()


class Pool:
    """Workspaces for `count` runs at once. Each allocates only when a run first needs it."""

    def __init__(self, count: int) -> None:
        self.members = [Workspaces() for _ in range(count)]
        self._queues = cycle(self.members)

    def pick(self) -> Workspaces:
        """The first that is free, or else one to wait for."""
        for workspaces in self.members:
            if not workspaces.lock.locked():
                return workspaces
        return next(self._queues)
