"""An OpenCL buffer."""

from __future__ import annotations

import pyopencl as cl

from edgefuse.runtime.memory import Address
from edgefuse.runtime.queue import Queue, QueuedMemory


class OpenCLMemory(QueuedMemory):
    def __init__(self, queue: Queue, buffer: cl.Buffer, nbytes: int) -> None:
        super().__init__(queue, nbytes)
        self.buffer = buffer


def handle_of(address: Address) -> int:
    """The `cl_mem` that the address lies in."""
    assert isinstance(address.memory, OpenCLMemory)
    return address.memory.buffer.int_ptr
