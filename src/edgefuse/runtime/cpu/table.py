"""A program's calls as a table of steps, which `native/walker.ll` walks with the GIL released.

A step is five 64-bit words. The kernels' arguments follow the last step.

| Operation | Then                                                                  |
|-----------|-----------------------------------------------------------------------|
| END       |                                                                       |
| PATCH     | where a port's address is, and the argument to copy it to             |
| CALL      | the kernel, its arguments, its tasks, nanoseconds spent               |
| TEST      | the loop's count, its condition, the step after it, rounds begun      |
| BACK      | nothing, nothing, the loop's TEST, rounds ended                       |
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.host import address_of
from edgefuse.native.jit import Library
from edgefuse.program import Loop, leaves
from edgefuse.runtime.cpu.walker import walker
from edgefuse.runtime.driver import Argument, Buffers, Number, Numbers, Port, Replay, Slice, Step
from edgefuse.runtime.memory import Address

_END, _PATCH, _CALL, _TEST, _BACK = range(5)
_STEP_WORDS, _TASKS, _TALLY = 5, 3, 4
_FOR_EVER = -1
_ALWAYS = np.ones(1, np.uint8)
"""The condition of a loop that has none."""


class Kernel(NamedTuple):
    address: int
    library: Library


class _Walk(ctypes.Structure):
    """The walker's one argument: a call through ctypes pays for each."""

    _fields_ = [(name, ctypes.c_uint64) for name in ("first", "resume", "pool", "threads", "timed")]


class _Link(NamedTuple):
    """The address of one of the table's own words."""

    word: int


_Word = Number | Slice | _Link


def _pointer(address: Any) -> int:
    return address.memory.pointer + address.offset  # type: ignore[no-any-return]


def _word(buffer: Address | Slice) -> _Word:
    return buffer if isinstance(buffer, Slice) else _pointer(buffer)


def _count(steps: Sequence[Step]) -> int:
    return sum(2 + _count(step.steps) if isinstance(step, Loop) else 1 for step in steps)


class Table(Replay):
    def __init__(
        self, kernels: Sequence[Kernel], steps: Sequence[Step], ports: int, threads: int
    ) -> None:
        self._kernels, self._kept, self._walker = kernels, steps, walker()
        self._most_threads = threads
        self._ports = (ctypes.c_uint64 * ports)()
        patches = sum(isinstance(x, Port) for call in leaves(steps) for x in call.buffers)
        self._first_step = _STEP_WORDS * patches
        self._first_argument = self._first_step + _STEP_WORDS * (_count(steps) + 1)
        self._patches: list[_Word] = []
        self._steps: list[_Word] = []
        self._arguments: list[_Word] = []
        self._add(steps)
        words = [*self._patches, *self._steps, *[_END] * _STEP_WORDS, *self._arguments]
        del self._patches, self._steps, self._arguments

        self._numbers = Numbers(
            [x.offset if isinstance(x, Slice) else 0 if isinstance(x, _Link) else x for x in words]
        )
        values = self._numbers.values
        self._walk = _Walk(first=values.ctypes.data)
        self._walk_at = ctypes.c_void_p(ctypes.addressof(self._walk))
        for n, x in enumerate(words):
            if isinstance(x, _Link):
                values[n] = self._walk.first + 8 * x.word
        self._slices = np.flatnonzero([isinstance(x, Slice) for x in words])
        self._table = values[: self._first_argument].reshape(-1, _STEP_WORDS)
        self._calls = np.flatnonzero(self._table[:, 0] == _CALL)
        self._choose_threads()

    def _add(self, steps: Sequence[Step]) -> None:
        words, arguments = self._steps, self._arguments
        for step in steps:
            if isinstance(step, Loop):
                count = _FOR_EVER if step.count is None else step.count
                flag = _ALWAYS.ctypes.data if step.condition is None else _word(step.condition)
                test = self._first_step + len(words)
                after = test + _STEP_WORDS * _count([step])
                words += (_TEST, count, flag, _Link(after), 0)
                self._add(step.steps)
                words += (_BACK, 0, 0, _Link(test), 0)
                continue
            first = _Link(self._first_argument + len(arguments))
            words += (_CALL, self._kernels[step.code].address, first, step.grid[0], 0)
            for buffer in step.buffers:
                if isinstance(buffer, Port):
                    source = ctypes.addressof(self._ports) + 8 * buffer.position
                    place = _Link(self._first_argument + len(arguments))
                    self._patches += (_PATCH, source, place, 0, 0)
                arguments.append(0 if isinstance(buffer, Port) else _word(buffer))
            arguments += step.symbols

    def _choose_threads(self) -> None:
        """A model whose kernels each have one task starts no worker."""
        most = self._most_threads
        shared = most > 1 and self._table[self._calls, _TASKS].max(initial=0) > 1
        self._walk.threads = self._threads = most if shared else 1
        self._walk.pool = self._walker.pool if shared else 0

    def resize(self, registers: Array, arena: Buffers) -> None:
        self._numbers.update(registers)
        if len(self._slices):
            bases = np.array([_pointer(Address(memory)) for memory in arena.memories])
            buffers, offsets = np.divmod(self._numbers.values[self._slices], arena.cap)
            self._numbers.values[self._slices] = bases[buffers] + offsets
        self._choose_threads()

    def run(self, arguments: Sequence[Argument]) -> None:
        walker, ports, n = self._walker, self._ports, 0
        for x in arguments:
            ports[n] = _pointer(x) if type(x) is Address else address_of(x)  # type: ignore[arg-type]
            n += 1  # noqa: SIM113  (`enumerate` is slower)
        if self._threads > 1:
            walker.provide(self._threads)
        try:
            while walker.walk(self._walk_at):
                pass
        except BaseException:
            self._walk.resume = self._table[:, _TALLY] = 0  # The tallies count the loops' rounds.
            raise

    def profile(self, arguments: Sequence[Argument]) -> list[float]:
        self._table[:, _TALLY] = 0
        try:
            self._walk.timed = True
            self.run(arguments)
        finally:
            self._walk.timed = False
        return [n * 1e-9 for n in self._table[self._calls, _TALLY].tolist()]
