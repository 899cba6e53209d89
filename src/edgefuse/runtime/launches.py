"""A GPU program's calls with their arguments set, kept for their latest sizes and places."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from edgefuse.dtypes import Array
from edgefuse.runtime.driver import Buffers, Call, Number, Numbers, Port, Slice
from edgefuse.runtime.memory import Address, Memory

Play = Callable[[], None]
_BINDINGS = 2
"""A model's state, like a double-buffered input, goes back and forth between two places."""


class Launches(ABC):
    """One backend's form of the calls, which it knows by their numbers."""

    @abstractmethod
    def bind(
        self, number: int, buffers: Sequence[Address], symbols: Sequence[int], grid: Sequence[int]
    ) -> None:
        """Sets a call's arguments, in earlier batches too. It keeps none of the memory alive."""

    @abstractmethod
    def batch(self, numbers: Sequence[int]) -> Play:
        """A function that queues these calls, in order."""

    @abstractmethod
    def time(self, numbers: Sequence[int]) -> list[float]:
        """Runs these calls, and gives the seconds of each."""


class Sizing(NamedTuple):
    """What `Replay.resize` gave."""

    numbers: list[int]
    arena: list[weakref.ref[Memory]]
    cap: int
    skipped: frozenset[int]
    """The calls that have no work-group."""

    def address(self, offset: int) -> Address:
        buffer, offset = divmod(offset, self.cap)
        memory = self.arena[buffer]()
        assert memory is not None
        return Address(memory, offset)


@dataclass
class Binding:
    launches: Launches
    arguments: list[Any]
    """For each call, all that its arguments were last made from."""
    sizing: Sizing | None = None
    ports: Sequence[tuple[weakref.ref[Memory], int]] = ()
    plays: dict[frozenset[int], Play] = field(default_factory=dict)
    """By the calls that they skip."""


class Bindings:
    def __init__(self, calls: Sequence[Call], make: Callable[[], Launches]) -> None:
        self._calls, self._make = calls, make
        self._kept: list[Binding] = []
        """From the one that was used longest ago."""
        numbers: list[Number] = []
        self._spans: list[slice] = []
        """Where each call has its grid, its symbols and then the offsets of its slices."""
        for call in calls:
            start = len(numbers)
            numbers += (*call.grid, 1, 1)[:3] + call.symbols
            numbers += [x.offset for x in call.buffers if isinstance(x, Slice)]
            self._spans.append(slice(start, len(numbers)))
        self._ports = [[x.position for x in call.buffers if isinstance(x, Port)] for call in calls]
        self._numbers = Numbers(numbers)
        self.sizing = self._sizing(Buffers((), 1))

    def resize(self, registers: Array, arena: Buffers) -> None:
        self._numbers.update(registers)
        self.sizing = self._sizing(arena)

    def _sizing(self, arena: Buffers) -> Sizing:
        numbers = self._numbers.values.tolist()
        idle = [n for n, at in enumerate(self._spans) if 0 in numbers[at.start : at.start + 3]]
        return Sizing(numbers, list(map(weakref.ref, arena.memories)), arena.cap, frozenset(idle))

    def at(self, ports: Sequence[Address]) -> Binding:
        """The launches for the present sizes, and for ports at these addresses."""
        kept, sizing = self._kept, self.sizing
        places = [(weakref.ref(x.memory), x.offset) for x in ports]
        for n, binding in enumerate(kept):
            if binding.ports == places and (binding.sizing is sizing or binding.sizing == sizing):
                binding.sizing = sizing
                kept.append(kept.pop(n))
                return binding
        # It is out of the list while it changes, so that an interrupt leaves none half bound.
        is_new = len(kept) < _BINDINGS
        binding = Binding(self._make(), [None] * len(self._calls)) if is_new else kept.pop(0)
        for n, span in enumerate(self._spans):
            if n in sizing.skipped:
                continue
            numbers = sizing.numbers[span]
            arguments = numbers, sizing.arena, [places[port] for port in self._ports[n]]
            if arguments != binding.arguments[n]:
                self._bind(binding.launches, n, numbers, ports)
                binding.arguments[n] = arguments
        binding.sizing, binding.ports = sizing, places
        kept.append(binding)
        return binding

    def _bind(
        self, launches: Launches, n: int, numbers: list[int], ports: Sequence[Address]
    ) -> None:
        call, buffers = self._calls[n], []
        first = 3 + len(call.symbols)
        offsets = iter(numbers[first:])
        for x in call.buffers:
            if isinstance(x, Slice):
                buffers.append(self.sizing.address(next(offsets)))
            else:
                buffers.append(ports[x.position] if isinstance(x, Port) else x)
        launches.bind(n, buffers, numbers[3:first], numbers[:3])
