"""The processor as a device."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.program import Code, Loop, link
from edgefuse.runtime.cpu import walker as steps
from edgefuse.runtime.cpu.jit import Library, generate, host_target
from edgefuse.runtime.driver import Address, Argument, Driver, Memory, Port, Replay, Step
from edgefuse.runtime.host import address_of, as_bytes, host_bytes
from edgefuse.runtime.turns import once
from edgefuse.target import Target

_ALWAYS = np.ones(1, np.uint8)
"""The condition of a loop that has none."""
_LENGTH = struct.Struct("<Q")


class HostMemory(Memory):
    def __init__(self, data: Array) -> None:
        self.data = as_bytes(data)
        self.nbytes, self.pointer = data.nbytes, data.ctypes.data

    def read(self, offset: int, into: Array) -> None:
        as_bytes(into)[:] = self.data[offset : offset + into.nbytes]

    def write(self, offset: int, data: Array) -> None:
        self.data[offset : offset + data.nbytes] = as_bytes(data)


def _pointer(address: Address) -> int:
    assert isinstance(address.memory, HostMemory)
    return address.memory.pointer + address.offset


class _Module:
    """A binary is a length, the walker's object file of that length, and the kernels' object file.

    With the walker in it, a load from the cache compiles nothing.
    """

    def __init__(self, binary: bytes, codes: tuple[Code, ...]) -> None:
        end = _LENGTH.size + _LENGTH.unpack_from(binary)[0]
        self.walker = steps.walker(binary[_LENGTH.size : end])
        self.library = Library(binary[end:])
        self.kernels = [self.library.address(code.name) for code in codes]


class _Table(Replay):
    """Calls as a table of steps, which native code walks with the GIL released."""

    def __init__(self, module: _Module, calls: Sequence[Step], ports: int, threads: int) -> None:
        self._module, self._calls, self._walker = module, calls, module.walker
        self._ports = (ctypes.c_uint64 * ports)()
        self._rows: list[list[int]] = []
        self._arguments: list[int] = []
        self._patches: list[tuple[int, int]] = []
        self._add(calls)
        shared = any(row[0] == steps.CALL and row[3] > 1 for row in self._rows)
        self._threads = threads if shared else 1
        self._pool = self._walker.pool if self._threads > 1 else None

        self._words = np.array(self._arguments, np.uint64)
        words, lead = self._words.ctypes.data, len(self._patches)
        patches = [
            [steps.PATCH, ctypes.addressof(self._ports) + 8 * port, words + 8 * n, 0, 0]
            for port, n in self._patches
        ]
        self._table = np.array([*patches, *self._rows, [steps.END] * steps.STEP_WORDS], np.uint64)
        self._start = self._table.ctypes.data
        kinds = self._table[:, 0]
        self._table[kinds == steps.CALL, 2] += np.uint64(words)
        jumps = (kinds == steps.TEST) | (kinds == steps.BACK)
        self._table[jumps, 3] *= np.uint64(self._table.strides[0])
        self._table[jumps, 3] += np.uint64(self._start + lead * self._table.strides[0])

    def _add(self, calls: Sequence[Step]) -> None:
        rows, arguments = self._rows, self._arguments
        for call in calls:
            if isinstance(call, Loop):
                count = (1 << 64) - 1 if call.count is None else call.count
                flag = _ALWAYS.ctypes.data if call.condition is None else _pointer(call.condition)
                test = len(rows)
                rows.append([steps.TEST, count, flag, 0, 0])
                self._add(call.steps)
                rows.append([steps.BACK, 0, 0, test, 0])
                rows[test][3] = len(rows)
                continue
            rows.append(
                [steps.CALL, self._module.kernels[call.code], 8 * len(arguments), call.grid[0], 0]
            )
            for buffer in call.buffers:
                if isinstance(buffer, Port):
                    self._patches.append((buffer.position, len(arguments)))
                arguments.append(0 if isinstance(buffer, Port) else _pointer(buffer))
            arguments += call.symbols

    def run(self, arguments: Sequence[Argument], timed: bool = False) -> None:
        walker = self._walker
        self._ports[:] = [
            _pointer(x) if isinstance(x, Address) else address_of(x) for x in arguments
        ]
        if walker.threads < self._threads:
            walker.grow(self._threads)
        step = self._start
        try:
            while step:
                step = walker.walk(step, self._pool, self._threads, timed)
        except BaseException:
            self._table[:, 4] = 0  # The loops' counters.
            raise

    def profile(self, arguments: Sequence[Argument]) -> list[float]:
        self._table[:, 4] = 0
        self.run(arguments, timed=True)
        return [int(n) * 1e-9 for n in self._table[self._table[:, 0] == steps.CALL, 4]]


class CpuDriver(Driver):
    backend, kind, alignment = "cpu", "cpu", 1

    def __init__(self, target: Target) -> None:
        """`target` is the host's, or one with fewer features."""
        self.target, self.name = target, target.name

    def allocate(self, nbytes: int) -> HostMemory:
        return HostMemory(host_bytes(nbytes))

    def upload(self, data: Array) -> HostMemory:
        return HostMemory(data)

    def compile(self, codes: tuple[Code, ...]) -> bytes:
        walker = steps.machine_code()
        return _LENGTH.pack(len(walker)) + walker + generate(link(codes), self.target)

    def load(self, binary: bytes, codes: tuple[Code, ...]) -> _Module:
        return _Module(binary, codes)

    def record(
        self, module: _Module, calls: Sequence[Step], ports: Sequence[Port], threads: int
    ) -> Replay:
        return _Table(module, calls, len(ports), threads)


@once
def drivers() -> list[Driver]:
    return [CpuDriver(host_target())]
