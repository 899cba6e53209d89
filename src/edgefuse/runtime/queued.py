"""What the GPU backends share: the host queues copies and launches, and then waits once."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.program import Loop
from edgefuse.runtime.driver import Address, Argument, Call, Driver, Memory, Port, Replay, Step
from edgefuse.runtime.host import as_bytes
from edgefuse.runtime.launches import Bindings, Launches, Play
from edgefuse.target import Target

_LONGEST_BATCH = 2048
"""Launches. A loop that would make more is counted on the host."""
_PORT_ALIGNMENT = 256
_PIECE = 1 << 20
"""Bytes. One piece of a large input travels while the host stages the next."""
_SMALL_PORT = 1 << 17
"""Bytes. Ports up to this size lie side by side, so that one copy carries them all."""


class GroupSizeError(DeviceError):
    """A built kernel allows fewer work-items than its tile has. Compile again, for `fit`."""

    def __init__(self, kernel: str, wanted: int, limit: int) -> None:
        super().__init__(f"{kernel} needs {wanted} work-items, and the driver allows it {limit}")
        self.limit = limit

    def fit(self, target: Target) -> Target:
        """`target` with smaller work-groups. If they cannot shrink, this error stands."""
        smaller = 1 << max(self.limit.bit_length() - 1, 0)
        if smaller >= target.max_group_size:
            raise self
        return replace(target, max_group_size=smaller)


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

    @abstractmethod
    def launches(self, module: Any, calls: Sequence[Call]) -> Launches:
        """The calls, with no arguments yet. The result keeps the module alive."""

    def record(
        self, module: Any, calls: Sequence[Step], ports: Sequence[Port], threads: int
    ) -> Replay:
        with self.session():
            return QueuedReplay(self, module, calls, ports)


_Numbered = int | Loop[int, int, Address]
"""A step whose calls are known by their numbers."""


@dataclass(frozen=True)
class _Parcel:
    """Inputs, or outputs, that cross between host and device together."""

    home: Memory
    staging: Array | None
    ports: tuple[tuple[int, slice], ...]
    """Each one's position, and where it lies in both."""


def _parcels(driver: QueuedDriver, ports: Sequence[Port]) -> list[_Parcel]:
    small = [port for port in ports if port.nbytes <= _SMALL_PORT]
    parcels = []
    for together in filter(None, [small, *([port] for port in ports if port.nbytes > _SMALL_PORT)]):
        end, places = 0, []
        for port in together:
            start = -(-end // _PORT_ALIGNMENT) * _PORT_ALIGNMENT
            places.append((port.position, slice(start, end := start + port.nbytes)))
        parcels.append(_Parcel(driver.allocate(end), driver.staging(max(end, 1)), tuple(places)))
    return parcels


class QueuedReplay(Replay):
    def __init__(
        self,
        driver: QueuedDriver,
        module: Any,
        steps: Sequence[Step],
        ports: Sequence[Port],
    ) -> None:
        self.driver = driver
        self._calls: list[Call] = []
        self._steps = self._number(steps)
        self._inputs = _parcels(driver, [port for port in ports if not port.is_output])
        self._outputs = _parcels(driver, [port for port in ports if port.is_output])
        homes = {
            position: Address(parcel.home, place.start)
            for parcel in (*self._inputs, *self._outputs)
            for position, place in parcel.ports
        }
        self._homes = [homes[port.position] for port in ports]
        """Where a port is when its argument is a host array."""
        self._bindings = Bindings(self._calls, partial(driver.launches, module, self._calls))

    def run(self, arguments: Sequence[Argument]) -> None:
        with self.driver.session():
            binding = self._bindings.at(self._places(arguments))
            if binding.play is None:
                binding.play = _player(self._steps, binding.launches.batch)
            self._around(binding.play, arguments)

    def profile(self, arguments: Sequence[Argument]) -> list[float]:
        seconds = [0.0] * len(self._calls)

        def timed(launches: Launches, numbers: Sequence[int]) -> Play:
            def play() -> None:
                for number, spent in zip(numbers, launches.time(numbers), strict=True):
                    seconds[number] += spent

            return play

        with self.driver.session():
            launches = self._bindings.at(self._places(arguments)).launches
            self._around(_player(self._steps, partial(timed, launches)), arguments)
        return seconds

    def _places(self, arguments: Sequence[Argument]) -> list[Address]:
        return [
            argument if isinstance(argument, Address) else home
            for argument, home in zip(arguments, self._homes, strict=True)
        ]

    def _number(self, steps: Sequence[Step]) -> list[_Numbered]:
        """Numbers the calls, and unrolls the loops that need no decision."""
        result: list[_Numbered] = []
        for step in steps:
            if isinstance(step, Call):
                result.append(len(self._calls))
                self._calls.append(step)
                continue
            body, rounds = self._number(step.steps), step.count
            if step.condition is None and rounds and rounds * len(body) <= _LONGEST_BATCH:
                result += body * rounds
            else:
                result.append(Loop(body, rounds, step.condition))
        return result

    def _around(self, play: Play, arguments: Sequence[Argument]) -> None:
        """Puts the inputs in place, plays, and brings the outputs back."""
        try:
            for parcel in self._inputs:
                self._send(parcel, arguments)
            play()
            arriving = [pair for parcel in self._outputs for pair in self._fetch(parcel, arguments)]
        finally:
            # Also after an interrupt: queued copies still use the caller's arrays.
            self.driver.finish()
        for data, staged in arriving:
            data[:] = staged

    def _send(self, parcel: _Parcel, arguments: Sequence[Argument]) -> None:
        driver, staging, parts = self.driver, parcel.staging, _on_host(parcel, arguments)
        if staging is None:
            for place, data in parts:
                driver.send(data, Address(parcel.home, place.start))
        elif len(parcel.ports) > 1 and parts:
            for place, data in parts:
                staging[place] = data
            driver.send(staging, Address(parcel.home))
        else:
            for _, data in parts:
                for start in range(0, len(data), _PIECE):
                    piece = staging[start : start + _PIECE]
                    piece[:] = data[start : start + _PIECE]
                    driver.send(piece, Address(parcel.home, start))

    def _fetch(self, parcel: _Parcel, arguments: Sequence[Argument]) -> list[tuple[Array, Array]]:
        """Gives the arrays that are still to be filled, each with where its data will be."""
        staging, parts = parcel.staging, _on_host(parcel, arguments)
        if staging is None or not parts:
            for place, data in parts:
                self.driver.fetch(Address(parcel.home, place.start), data)
            return []
        self.driver.fetch(Address(parcel.home), staging)
        return [(data, staging[place]) for place, data in parts]


def _on_host(parcel: _Parcel, arguments: Sequence[Argument]) -> list[tuple[slice, Array]]:
    return [
        (place, as_bytes(argument))
        for position, place in parcel.ports
        if not isinstance(argument := arguments[position], Address) and argument.size
    ]


def _player(steps: Sequence[_Numbered], batch: Callable[[Sequence[int]], Play]) -> Play:
    parts: list[Play] = []
    for are_calls, run in groupby(steps, lambda step: isinstance(step, int)):
        if are_calls:
            parts.append(batch([step for step in run if isinstance(step, int)]))
        else:
            loops = [step for step in run if isinstance(step, Loop)]
            parts += [_looper(loop, _player(loop.steps, batch)) for loop in loops]

    def play() -> None:
        for part in parts:
            part()

    return play


def _looper(loop: Loop[int, int, Address], body: Play) -> Play:
    flag = np.ones(1, np.uint8)

    def play() -> None:
        for _ in count() if loop.count is None else range(loop.count):
            if loop.condition is not None:
                loop.condition.memory.read(loop.condition.offset, flag)
                if not flag[0]:
                    return
            body()

    return play
