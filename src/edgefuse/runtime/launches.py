"""A GPU program's calls with their arguments set, kept for the places where its ports last were."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgefuse.runtime.driver import Address, Call, Memory, Port

Play = Callable[[], None]
_BINDINGS = 2
"""A model's state, like a double-buffered input, goes back and forth between two places."""


class Launches(ABC):
    """One backend's form of the calls, which it knows by their numbers."""

    @abstractmethod
    def bind(self, number: int, buffers: Sequence[Address]) -> None:
        """Sets a call's arguments, in earlier batches too. It keeps no port's memory alive."""

    @abstractmethod
    def batch(self, numbers: Sequence[int]) -> Play:
        """A function that queues these calls, in order."""

    @abstractmethod
    def time(self, numbers: Sequence[int]) -> list[float]:
        """Runs these calls, and gives the seconds of each."""


@dataclass
class Binding:
    launches: Launches
    places: Sequence[tuple[weakref.ref[Memory], int]] = ()
    """Where the launches take each port to be."""
    play: Play | None = None


class Bindings:
    def __init__(self, calls: Sequence[Call], make: Callable[[], Launches]) -> None:
        self._calls, self._make = calls, make
        self._kept: list[Binding] = []
        """From the one that was used longest ago."""

    def at(self, ports: Sequence[Address]) -> Binding:
        """The launches for ports at these addresses."""
        kept, places = self._kept, [(weakref.ref(x.memory), x.offset) for x in ports]
        for n, binding in enumerate(kept):
            if binding.places == places:
                kept.append(kept.pop(n))
                return binding
        # It is out of the list while it changes, so that an interrupt leaves none half bound.
        is_new = len(kept) < _BINDINGS
        binding = Binding(self._make()) if is_new else kept.pop(0)
        moved = {n for n, place in enumerate(binding.places) if place != places[n]}
        for number, call in enumerate(self._calls):
            if is_new or any(isinstance(b, Port) and b.position in moved for b in call.buffers):
                buffers = [ports[b.position] if isinstance(b, Port) else b for b in call.buffers]
                binding.launches.bind(number, buffers)
        binding.places = places
        kept.append(binding)
        return binding
