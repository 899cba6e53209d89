"""What the GPU backends share: the host queues copies and launches, and then waits once."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count, groupby

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.runtime.driver import Address, Argument, Call, Cycle, Driver, Port, Replay

_LONGEST_BATCH = 2048
"""Launches. A loop that would make more is counted on the host."""
_PORT_ALIGNMENT = 256
_PIECE = 1 << 20
"""Bytes. One piece of a large input travels while the host stages the next."""


class GroupSizeError(DeviceError):
    """A built kernel allows fewer work-items than its tile has. Compile again within `limit`."""

    def __init__(self, kernel: str, wanted: int, limit: int) -> None:
        super().__init__(f"{kernel} needs {wanted} work-items, and the driver allows it {limit}")
        self.limit = limit


class QueuedDriver(Driver):
    def __init__(self) -> None:
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def refuse_after_fork(self) -> None:
        if self.is_forked:
            raise DeviceError(
                f"the {self.backend} driver was opened before this process forked, and does not "
                'survive a fork. Start workers with the "spawn" method, or use the cpu backend.'
            )

    @abstractmethod
    def session(self) -> AbstractContextManager[None]:
        """Encloses calls of the driver beneath, and turns its failures into DeviceErrors."""

    @abstractmethod
    def staging(self, nbytes: int) -> Array | None:
        """Pinned host bytes, or None where the device reads any host memory as fast."""

    @abstractmethod
    def send(self, source: Array, destination: Address) -> None:
        """Queues a copy to the device."""

    @abstractmethod
    def fetch(self, source: Address, destination: Array) -> None:
        """Queues a copy to the host."""

    @abstractmethod
    def finish(self) -> None:
        """Waits for all that this thread has queued."""


@dataclass(frozen=True)
class _Loop:
    steps: list[int | _Loop]
    count: int | None
    condition: Address | None


def as_bytes(array: Array) -> Array:
    """A C-contiguous array's own memory."""
    return array.reshape(-1).view(np.uint8)


class QueuedReplay(Replay):
    """Subclasses queue the launches, which they know by their numbers in `calls`."""

    def __init__(
        self, driver: QueuedDriver, steps: Sequence[Call | Cycle], ports: Sequence[Port]
    ) -> None:
        self.driver, self.ports = driver, ports
        self.calls: list[Call] = []
        self._steps = self._number(steps)
        self._homes = [Address(driver.allocate(port.nbytes)) for port in ports]
        """Where a port is when its argument is a host array."""
        self._staging = self._allocate_staging()
        self.places = list(self._homes)
        """Where the launches take each port to be."""
        self._play: Callable[[], None] | None = None

    @abstractmethod
    def batch(self, numbers: Sequence[int]) -> Callable[[], None]:
        """A function that queues these calls, in order."""

    @abstractmethod
    def rebind(self, number: int) -> None:
        """Brings a call up to date with `places`."""

    @abstractmethod
    def time(self, numbers: Sequence[int]) -> list[float]:
        """Runs these calls, and gives the seconds of each."""

    def address(self, buffer: Address | Port) -> Address:
        return self.places[buffer.position] if isinstance(buffer, Port) else buffer

    def run(self, arguments: Sequence[Argument]) -> None:
        with self.driver.session():
            if self._play is None:
                self._play = self._player(self._steps, self.batch)
            self._around(self._play, arguments)

    def profile(self, arguments: Sequence[Argument]) -> list[float]:
        seconds = [0.0] * len(self.calls)

        def timed(numbers: Sequence[int]) -> Callable[[], None]:
            def play() -> None:
                for number, spent in zip(numbers, self.time(numbers), strict=True):
                    seconds[number] += spent

            return play

        with self.driver.session():
            self._around(self._player(self._steps, timed), arguments)
        return seconds

    def _allocate_staging(self) -> list[Array | None]:
        sizes = [-(-port.nbytes // _PORT_ALIGNMENT) * _PORT_ALIGNMENT for port in self.ports]
        block = self.driver.staging(max(sum(sizes), 1))
        starts = np.cumsum([0, *sizes])
        return [
            None if block is None else block[start : start + port.nbytes]
            for start, port in zip(starts, self.ports, strict=False)
        ]

    def _number(self, steps: Sequence[Call | Cycle]) -> list[int | _Loop]:
        """Numbers the calls, and unrolls the loops that need no decision."""
        result: list[int | _Loop] = []
        for step in steps:
            if isinstance(step, Call):
                result.append(len(self.calls))
                self.calls.append(step)
                continue
            body, rounds = self._number(step.calls), step.count
            if step.condition is None and rounds and rounds * len(body) <= _LONGEST_BATCH:
                result += body * rounds
            else:
                result.append(_Loop(body, rounds, step.condition))
        return result

    def _player(
        self, steps: Sequence[int | _Loop], batch: Callable[[Sequence[int]], Callable[[], None]]
    ) -> Callable[[], None]:
        parts: list[Callable[[], None]] = []
        for are_calls, run in groupby(steps, lambda step: isinstance(step, int)):
            if are_calls:
                parts.append(batch([step for step in run if isinstance(step, int)]))
            else:
                loops = [step for step in run if isinstance(step, _Loop)]
                parts += [_looper(loop, self._player(loop.steps, batch)) for loop in loops]

        def play() -> None:
            for part in parts:
                part()

        return play

    def _around(self, play: Callable[[], None], arguments: Sequence[Argument]) -> None:
        """Puts the inputs in place, plays, and brings the outputs back."""
        driver = self.driver
        self._move_ports(arguments)
        try:
            for home, staging, data in self._on_host(arguments, outputs=False):
                if staging is None:
                    driver.send(data, home)
                    continue
                for start in range(0, len(data), _PIECE):
                    piece = staging[start : start + _PIECE]
                    piece[:] = data[start : start + _PIECE]
                    driver.send(piece, Address(home.memory, start))
            play()
            outputs = list(self._on_host(arguments, outputs=True))
            for home, staging, data in outputs:
                driver.fetch(home, data if staging is None else staging)
        finally:
            # Also after an interrupt: queued copies still use the caller's arrays.
            driver.finish()
        for _, staging, data in outputs:
            if staging is not None:
                data[:] = staging

    def _on_host(
        self, arguments: Sequence[Argument], *, outputs: bool
    ) -> Iterator[tuple[Address, Array | None, Array]]:
        for port, argument in zip(self.ports, arguments, strict=True):
            if port.is_output == outputs and port.nbytes and not isinstance(argument, Address):
                yield self._homes[port.position], self._staging[port.position], as_bytes(argument)

    def _move_ports(self, arguments: Sequence[Argument]) -> None:
        places = [
            argument if isinstance(argument, Address) else home
            for argument, home in zip(arguments, self._homes, strict=True)
        ]
        if places != self.places:
            moved = {n for n, place in enumerate(places) if place != self.places[n]}
            self.places = places
            for number, call in enumerate(self.calls):
                if any(isinstance(b, Port) and b.position in moved for b in call.buffers):
                    self.rebind(number)


def _looper(loop: _Loop, body: Callable[[], None]) -> Callable[[], None]:
    flag = np.ones(1, np.uint8)

    def play() -> None:
        for _ in count() if loop.count is None else range(loop.count):
            if loop.condition is not None:
                loop.condition.memory.read(loop.condition.offset, flag)
                if not flag[0]:
                    return
            body()

    return play
