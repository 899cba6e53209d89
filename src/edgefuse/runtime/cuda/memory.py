"""CUDA device memory."""

from __future__ import annotations

from edgefuse.runtime.memory import Address
from edgefuse.runtime.queue import Queue, QueuedMemory


class CudaMemory(QueuedMemory):
    """`nbytes` at `pointer`. Whoever allocated them frees them."""

    def __init__(self, queue: Queue, pointer: int, nbytes: int) -> None:
        super().__init__(queue, nbytes)
        self.pointer = pointer


def pointer_of(address: Address) -> int:
    assert isinstance(address.memory, CudaMemory)
    return address.memory.pointer + address.offset
