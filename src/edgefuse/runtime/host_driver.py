"""What the drivers that work in the host's own memory have in common."""

from __future__ import annotations

from edgefuse.dtypes import Array
from edgefuse.host import as_bytes, host_bytes
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.memory import Memory
from edgefuse.target import Target


class HostMemory(Memory):
    def __init__(self, data: Array) -> None:
        self.data = as_bytes(data)
        self.nbytes, self.pointer = data.nbytes, data.ctypes.data

    def read(self, offset: int, into: Array) -> None:
        as_bytes(into)[:] = self.data[offset : offset + into.nbytes]

    def write(self, offset: int, data: Array) -> None:
        self.data[offset : offset + data.nbytes] = as_bytes(data)


class HostDriver(Driver):
    kind, alignment, is_host = "cpu", 1, True

    def __init__(self, target: Target) -> None:
        self.target, self.name = target, target.name

    def allocate(self, nbytes: int) -> HostMemory:
        return HostMemory(host_bytes(nbytes))

    def upload(self, data: Array) -> HostMemory:
        return HostMemory(data)
