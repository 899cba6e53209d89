"""An OpenCL buffer."""

from __future__ import annotations

import pyopencl as cl

from edgefuse.runtime.driver import Address
from edgefuse.runtime.queued import QueuedDriver
from edgefuse.runtime.queued_memory import QueuedMemory


class OpenCLMemory(QueuedMemory):
    def __init__(self, driver: QueuedDriver, buffer: cl.Buffer, nbytes: int) -> None:
        super().__init__(driver, nbytes)
        self.buffer = buffer


def handle_of(address: Address) -> int:
    """The `cl_mem` that the address lies in."""
    assert isinstance(address.memory, OpenCLMemory)
    return address.memory.buffer.int_ptr
