"""A GPU program's calls with their arguments set, kept for their latest grids and places.

To change a launch costs more than to run a small kernel. So sizes are no arguments: kernels read
them from a table on the device. New sizes that leave the grids and the arena's offsets as they are,
as most steps of a decoder do, cost one small copy.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, count, cycle
from typing import Any, NamedTuple

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.native.formulas import Register
from edgefuse.runtime.driver import Buffers, Call, Number, Numbers, Port, Slice, Use
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.queue import Queue

Play = Callable[[], None]
Uses = Sequence[Sequence[Use | None]]
"""`Call.uses` of each call, for a GPU that must be told which calls wait for which."""
_ALIKE_BINDINGS = 2
"""A model's state, like a double-buffered input, goes back and forth between two places."""
_BINDINGS = 5
"""In all, for sizes that need different kernels, as a prompt and a step of decoding do."""


class Launches(ABC):
    """One backend's form of the calls, which it knows by their numbers."""

    @abstractmethod
    def bind(self, number: int, buffers: Sequence[Address]) -> None:
        """Sets a call's arguments, in earlier batches too. It keeps none of the memory alive."""

    @abstractmethod
    def set_grid(self, number: int, grid: Sequence[int]) -> None:
        """Sets a call's work-groups along three axes, in earlier batches too."""

    @abstractmethod
    def batch(self, numbers: Sequence[int]) -> Play:
        """A function that queues these calls, in order."""

    @abstractmethod
    def time(self, numbers: Sequence[int]) -> list[float]:
        """Runs these calls, and gives the seconds of each."""


class SizeTable:
    """The calls' symbols, in the device's memory. Calls with the same ones share an entry."""

    def __init__(self, queue: Queue, calls: Sequence[Call]) -> None:
        self._queue, self._starts = queue, dict[tuple[Number, ...], int]()
        numbers: list[Number] = []
        for symbols in dict.fromkeys(call.symbols for call in calls):
            self._starts[symbols] = len(numbers)
            numbers += symbols
        self._numbers = Numbers(numbers)
        self._memory = queue.upload(self._numbers.values) if numbers else None
        nbytes = self._numbers.values.nbytes
        staged = queue.staging(2 * nbytes) if numbers else None
        both = np.empty(2 * nbytes, np.uint8) if staged is None else staged
        self._outgoing = cycle(both[: 2 * nbytes].view(np.int64).reshape(2, -1) if numbers else ())
        """The next run's values may be sent while the present one's are still on their way."""
        self._is_stale = False
        """Whether the device may have other values than the host, once its queue is done."""

    def entry(self, call: Call) -> tuple[Address, ...]:
        """The argument that a call takes after its buffers, if it has symbols."""
        if self._memory is None or not call.symbols:
            return ()
        return (Address(self._memory, self._starts[call.symbols] * self._numbers.values.itemsize),)

    def resize(self, registers: Array) -> None:
        self._is_stale = True
        self._numbers.update(registers)

    def send(self) -> None:
        if self._is_stale and self._memory is not None:
            outgoing = next(self._outgoing)
            outgoing[:] = self._numbers.values
            self._queue.send(outgoing, Address(self._memory))
        self._is_stale = False

    def doubt(self) -> None:
        """After a failure, what was sent may never arrive."""
        self._is_stale = True


@lru_cache(maxsize=64)
def _positions(flags: bytes) -> frozenset[int]:
    """The same flags give the same object, which a dictionary finds without reading it."""
    return frozenset(compress(count(), flags))


class Sizing(NamedTuple):
    """The grids and the arena that `Replay.resize` gave."""

    numbers: bytes
    arena: list[weakref.ref[Memory]]
    cap: int
    skipped: frozenset[int]
    """The calls that have no work-group."""

    def address(self, offset: int) -> Address:
        buffer, offset = divmod(offset, self.cap)
        memory = self.arena[buffer]()
        assert memory is not None
        return Address(memory, offset)


@dataclass(eq=False)
class Binding:
    launches: Launches
    arguments: dict[int, Any] = field(default_factory=dict)
    """For each call, all that its arguments were last made from."""
    grids: dict[int, list[int]] = field(default_factory=dict)
    sizing: Sizing | None = None
    ports: list[Address] = field(default_factory=list)
    """With a proxy for each memory, which equals it, and does not keep it alive."""
    plays: dict[frozenset[int], Play] = field(default_factory=dict)
    """By the calls that they skip."""

    def is_at(self, ports: list[Address]) -> bool:
        try:
            return self.ports == ports
        except ReferenceError:
            return False

    @property
    def is_stale(self) -> bool:
        """Whether some port's memory has gone."""
        try:
            return not all(port.memory for port in self.ports)
        except ReferenceError:
            return True


class Bindings:
    def __init__(
        self, calls: Sequence[Call], table: SizeTable, make: Callable[[], Launches]
    ) -> None:
        self._calls, self._table, self._make = calls, table, make
        self._kept: list[Binding] = []
        """From the one that was used longest ago."""
        numbers: list[Number] = []
        self._spans: list[slice] = []
        """Where each call has its grid, and then the offsets of its slices."""
        for call in calls:
            start = len(numbers)
            numbers += (*call.grid, 1, 1)[:3]
            numbers += [x.offset for x in call.buffers if isinstance(x, Slice)]
            self._spans.append(slice(start, len(numbers)))
        self._grids = np.array([at.start for at in self._spans], np.intp)[:, None] + np.arange(3)
        self._ports = [[x.position for x in call.buffers if isinstance(x, Port)] for call in calls]
        self._with_ports = [n for n, ports in enumerate(self._ports) if ports]
        self._numbers = Numbers(numbers)
        self._sources = np.unique([x.number for x in numbers if isinstance(x, Register)]).astype(
            int
        )
        self._basis: object = None
        """All that `sizing` was made from, in a form that is quick to compare."""
        self.sizing = self._sizing(Buffers((), 1))

    def resize(self, registers: Array, arena: Buffers) -> None:
        basis = registers[self._sources].tobytes(), list(map(weakref.ref, arena.memories))
        if basis != self._basis:
            self._basis = None
            self._numbers.update(registers)
            self.sizing, self._basis = self._sizing(arena), basis

    def _sizing(self, arena: Buffers) -> Sizing:
        numbers, memories = self._numbers.values, list(map(weakref.ref, arena.memories))
        are_idle = (numbers[self._grids] == 0).any(1)
        return Sizing(numbers.tobytes(), memories, arena.cap, _positions(are_idle.tobytes()))

    def at(self, ports: list[Address]) -> Binding:
        """The launches for the present sizes, and for ports at these addresses."""
        kept, sizing = self._kept, self.sizing
        for binding in reversed(kept):
            if (binding.sizing is sizing or binding.sizing == sizing) and binding.is_at(ports):
                binding.sizing = sizing
                if binding is not kept[-1]:
                    kept.append(kept.pop(kept.index(binding)))
                return binding
        # It is out of the list while it changes, so that an interrupt leaves none half bound.
        binding = self._spare()
        self._update(binding, ports)
        proxies = [Address(weakref.proxy(memory), offset) for memory, offset in ports]
        binding.sizing, binding.ports = sizing, proxies
        kept.append(binding)
        return binding

    def _spare(self) -> Binding:
        """One that runs the same calls needs the fewest changes."""
        kept, skipped = self._kept, self.sizing.skipped
        alike = [n for n, x in enumerate(kept) if x.sizing and x.sizing.skipped == skipped]
        is_stale = [n for n in alike if kept[n].is_stale]
        if is_stale or len(alike) == _ALIKE_BINDINGS:
            return kept.pop((is_stale or alike)[0])
        return kept.pop(0) if len(kept) == _BINDINGS else Binding(self._make())

    def _update(self, binding: Binding, ports: Sequence[Address]) -> None:
        sizing = self.sizing
        places = [(weakref.ref(memory), offset) for memory, offset in ports]
        every = np.frombuffer(sizing.numbers, np.int64).tolist()
        for n in self._with_ports if binding.sizing == sizing else range(len(self._calls)):
            if n in sizing.skipped:
                continue
            grid, offsets = (numbers := every[self._spans[n]])[:3], numbers[3:]
            arguments = offsets, sizing.arena, [places[port] for port in self._ports[n]]
            if arguments != binding.arguments.get(n):
                binding.launches.bind(n, self._buffers(self._calls[n], iter(offsets), ports))
                binding.arguments[n] = arguments
            if grid != binding.grids.get(n):
                binding.launches.set_grid(n, grid)
                binding.grids[n] = grid

    def _buffers(
        self, call: Call, offsets: Iterator[int], ports: Sequence[Address]
    ) -> list[Address]:
        buffers = []
        for x in call.buffers:
            if isinstance(x, Slice):
                buffers.append(self.sizing.address(next(offsets)))
            else:
                buffers.append(ports[x.position] if isinstance(x, Port) else x)
        return [*buffers, *self._table.entry(call)]
