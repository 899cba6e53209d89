"""What the GPU backends share: the host queues copies and launches, and then waits once."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, groupby
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.program import Loop
from edgefuse.runtime.driver import (
    Argument,
    Buffers,
    Call,
    Idle,
    Number,
    Port,
    Replay,
    Slice,
    Step,
    Use,
)
from edgefuse.runtime.launches import Bindings, Launches, Play, SizeTable, Uses
from edgefuse.runtime.memory import Address
from edgefuse.runtime.queue import Queue
from edgefuse.runtime.transfers import Transfers
from edgefuse.target import Target

_LONGEST_BATCH = 2048
"""Launches. A loop that would make more is counted on the host."""
_LAUNCHES_AT_ONCE = 64
"""For a loop that the host counts."""
_PLAYS_KEPT = 16

_Numbered = int | Loop[int, Number, Address | Slice]
"""A step whose calls are known by their numbers."""
_Batch = Callable[[Sequence[int]], Play]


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


class QueuedDriver(Queue):
    @abstractmethod
    def launches(self, kernels: Sequence[Any], uses: Uses = ()) -> Launches:
        """One call of each kernel, with no arguments yet. The result keeps the kernels alive."""

    def record(
        self, kernels: Sequence[Any], steps: Sequence[Step], ports: Sequence[Port], threads: int
    ) -> Replay:
        with self.calling():
            return QueuedReplay(self, kernels, steps, ports)


class _Registers:
    """The sizes that a loop reads when it starts. Plays hold this, and not their replay."""

    values: Array
    address: Callable[[int], Address]

    def number(self, x: Number) -> int:
        return x if isinstance(x, int) else int(self.values[x.number])

    def place(self, x: Address | Slice) -> Address:
        return x if isinstance(x, Address) else self.address(self.number(x.offset))


class QueuedReplay(Replay):
    def __init__(
        self,
        driver: QueuedDriver,
        kernels: Sequence[Any],
        steps: Sequence[Step],
        ports: Sequence[Port],
    ) -> None:
        self.driver, self._registers = driver, _Registers()
        self._calls: list[Call] = []
        self._steps = self._number(steps)
        uses = [call.uses or [Use()] * len(call.buffers) for call in self._calls]
        launches = partial(driver.launches, [kernels[call.code] for call in self._calls], uses)
        self._table = SizeTable(driver, self._calls)
        self._bindings = Bindings(self._calls, self._table, launches)
        ports = [port for port in ports if not port.is_updated]
        self._inputs = Transfers(driver, [port for port in ports if not port.is_output])
        self._outputs = Transfers(driver, [port for port in ports if port.is_output])

    def _number(self, steps: Sequence[Step]) -> list[_Numbered]:
        """Numbers the calls, and unrolls the loops that need no decision."""
        result: list[_Numbered] = []
        for step in steps:
            if isinstance(step, Call):
                result.append(len(self._calls))
                self._calls.append(step)
                continue
            body, rounds = self._number(step.steps), step.count
            is_fixed = step.condition is None and isinstance(rounds, int)
            if is_fixed and isinstance(rounds, int) and rounds * len(body) <= _LONGEST_BATCH:
                result += body * rounds
            else:
                result.append(Loop(body, rounds, step.condition))
        return result

    def resize(self, registers: Array, arena: Buffers) -> None:
        self._inputs.resize(registers)
        self._outputs.resize(registers)
        self._table.resize(registers)
        self._bindings.resize(registers, arena)
        self._registers.values, self._registers.address = registers, self._bindings.sizing.address

    def may_resize_early(self, registers: Array) -> bool:
        return not (self._inputs.growth(registers) or self._outputs.growth(registers))

    def run(self, arguments: Sequence[Argument], idle: Idle | None = None) -> None:
        with self.driver.calling():
            binding = self._bindings.at(self._places(arguments))
            plays, skipped = binding.plays, self._bindings.sizing.skipped
            if skipped not in plays:
                if len(plays) == _PLAYS_KEPT:
                    del plays[next(iter(plays))]
                plays[skipped] = self._player(self._steps, binding.launches.batch)
            self._around(plays[skipped], arguments, idle)

    def run_beside(self, arguments: Sequence[Argument], idle: Idle) -> None:
        self.run(arguments, idle)

    def profile(self, arguments: Sequence[Argument]) -> list[float]:
        seconds = [0.0] * len(self._calls)

        def timed(launches: Launches, numbers: Sequence[int]) -> Play:
            def play() -> None:
                for number, spent in zip(numbers, launches.time(numbers), strict=True):
                    seconds[number] += spent

            return play

        with self.driver.calling():
            launches = self._bindings.at(self._places(arguments)).launches
            self._around(self._player(self._steps, partial(timed, launches)), arguments)
        return seconds

    def _places(self, arguments: Sequence[Argument]) -> list[Address]:
        places: list[Any] = list(arguments)
        for n, own in (self._inputs.addresses | self._outputs.addresses).items():
            if type(places[n]) is not Address:
                places[n] = own
        return places

    def _around(self, play: Play, arguments: Sequence[Argument], idle: Idle | None = None) -> None:
        """Puts the inputs in place, plays, and brings the outputs back."""
        try:
            self._table.send()
            self._inputs.send(arguments)
            play()
            arriving = self._outputs.fetch(arguments)
            if idle is not None:
                self.driver.flush()
                idle()
                self._table.send()
            self.driver.finish()
        except BaseException:
            self._table.doubt()
            self.driver.finish()  # Queued copies still use the caller's arrays.
            raise
        for data, staged in arriving:
            data[:] = staged

    def _player(self, steps: Sequence[_Numbered], batch: _Batch) -> Play:
        skipped, parts = self._bindings.sizing.skipped, list[Play]()
        steps = [step for step in steps if isinstance(step, Loop) or step not in skipped]
        for are_calls, run in groupby(steps, lambda step: isinstance(step, int)):
            if are_calls:
                parts.append(batch([step for step in run if isinstance(step, int)]))
            else:
                parts += [self._looper(step, batch) for step in run if isinstance(step, Loop)]

        def play() -> None:
            for part in parts:
                part()

        return play

    def _looper(self, loop: Loop[int, Number, Address | Slice], batch: _Batch) -> Play:
        registers, flag = self._registers, np.ones(1, np.uint8)
        body = several = self._player(loop.steps, batch)
        at_once = 1
        if loop.condition is None and all(isinstance(step, int) for step in loop.steps):
            at_once = max(_LAUNCHES_AT_ONCE // max(len(loop.steps), 1), 1)
            several = self._player([*loop.steps] * at_once, batch) if at_once > 1 else body

        def counted(rounds: Number) -> None:
            whole, rest = divmod(registers.number(rounds), at_once)
            for part, times in ((several, whole), (body, rest)):
                for _ in range(times):
                    part()

        def conditional() -> None:
            place = None if loop.condition is None else registers.place(loop.condition)
            for _ in count() if loop.count is None else range(registers.number(loop.count)):
                if place is not None:
                    place.memory.read(place.offset, flag)
                    if not flag[0]:
                        return
                body()

        if loop.condition is None and loop.count is not None:
            return partial(counted, loop.count)
        return conditional
