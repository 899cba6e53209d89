"""The device memory that one run works in, and the launches that are bound to it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, zip_longest
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError, InputError
from edgefuse.host import address_of, as_bytes, owner_of
from edgefuse.locks import Lockable
from edgefuse.runtime.driver import Argument, Buffers, Driver, Replay
from edgefuse.runtime.executable import Executable
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.region import Region
from edgefuse.runtime.results import Results
from edgefuse.runtime.sharing import sharing_of

_GROWTH = 1.25
"""Growing moves every tensor, so an arena for sizes that vary gets some to spare."""
_WORTH_IMPORTING = 1 << 16
"""Bytes below which a copy costs less than an import."""
_BYTE = np.dtype(np.uint8)


@dataclass(slots=True)
class _Recording:
    replay: Replay
    symbols: tuple[int, ...] | None = None
    """The values that it is sized for; None if it is not sized for the present arena."""
    registers: Array | None = None
    """For the latest symbols."""


class Workspace:
    """An arena that grows as needed. It serves one run at a time."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.sharing = driver, sharing_of(driver)
        self.buffers: list[Memory] = []
        self.results = Results()
        self._lengths: list[int] = []
        self._recordings = weakref.WeakKeyDictionary[Executable, _Recording]()
        self._boundaries: dict[int, Region] = {}
        self._imports: dict[int, tuple[weakref.ref[Array], tuple[int, int], Address]] = {}

    def release(self) -> None:
        """Gives all memory back, and remembers how large the arena was."""
        for held in (self._recordings, self._boundaries, self._imports, self.results):
            held.clear()
        self.buffers = []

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
            for recording in self._recordings.values():
                recording.symbols = None
            self.buffers = []  # The old arena goes before the new one comes.
            self.buffers = [self.driver.allocate(length) for length in wanted]
            self._lengths = wanted

    def record(self, executable: Executable) -> _Recording:
        if executable not in self._recordings:
            self._recordings[executable] = _Recording(executable.record())
        return self._recordings[executable]

    def replay(self, executable: Executable, symbols: tuple[int, ...]) -> Replay:
        """The program's launches, for these values of its symbols."""
        recording = self._recordings.get(executable)
        if recording is None or recording.symbols != symbols:
            arena = executable.arena
            registers = arena.registers_at(symbols, recording.registers if recording else None)
            growth = _GROWTH if symbols else 1
            self.reserve(arena.buffers(registers), executable.output_bytes(registers), growth)
            recording = self.record(executable)
            self._resize(recording, arena.cap, symbols, registers)
        return recording.replay

    def foresee(self, executable: Executable, symbols: tuple[int, ...]) -> None:
        """Does a later `replay` while the device is still busy, if that needs no more memory."""
        recording, arena = self._recordings.get(executable), executable.arena
        if recording is None or recording.symbols in (None, symbols):
            return
        registers = arena.registers_at(symbols, recording.registers)
        try:
            lengths = zip_longest(arena.buffers(registers), self._lengths, fillvalue=0)
        except DeviceError:  # A tensor would be too long, which is for that run to report.
            return
        fits = all(needed <= held for needed, held in lengths)
        if fits and recording.replay.may_resize_early(registers):
            self._resize(recording, arena.cap, symbols, registers)

    def _resize(
        self, recording: _Recording, cap: int, symbols: tuple[int, ...], registers: Array
    ) -> None:
        recording.symbols = None  # An interrupt may leave it half sized.
        recording.replay.resize(registers, Buffers(self.buffers, cap))
        recording.symbols, recording.registers = symbols, registers

    def boundary(self, number: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Region:
        """Memory outside the arena that is good until this run ends, and is used again after."""
        nbytes, known = math.prod(shape) * dtype.itemsize, self._boundaries.get(number)
        if known is None or known.nbytes < nbytes:
            nbytes = max(nbytes, int(known.nbytes * _GROWTH) if known else 0)
            known = self._boundaries[number] = self.sharing.empty((nbytes,), _BYTE)
        return known.viewed_as(shape, dtype)

    def imported(self, number: int, array: Array, writing: bool = False) -> Argument:
        """A dense array as a GPU driver's argument: its own memory if that pays, else itself."""
        if array.nbytes < _WORTH_IMPORTING or not self.sharing.is_unified:
            return array
        place, last = (address_of(array), array.nbytes), self._imports.get(number)
        if not (last and last[0]() is array and last[1] == place):
            if self.sharing.may_copy and not owner_of(array).flags.owndata:
                return array
            try:
                address = Address(self.sharing.import_host(as_bytes(array)))
            except InputError:
                return array
            last = self._imports[number] = (weakref.ref(array), place, address)
        return last[2] if last[2].memory.is_writable or not writing else array


class Workspaces(Lockable):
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
            if workspace.driver.is_host:  # A GPU's cannot be touched at all.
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
