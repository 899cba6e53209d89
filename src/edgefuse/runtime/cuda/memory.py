"""CUDA device memory."""

from __future__ import annotations

from edgefuse.runtime.driver import Address
from edgefuse.runtime.queued import QueuedDriver
from edgefuse.runtime.queued_memory import QueuedMemory


class CudaMemory(QueuedMemory):
    """`nbytes` at `pointer`. Whoever allocated them frees them."""

    def __init__(self, driver: QueuedDriver, pointer: int, nbytes: int) -> None:
        super().__init__(driver, nbytes)
        self.pointer = pointer


def pointer_of(address: Address) -> int:
    assert isinstance(address.memory, CudaMemory)
    return address.memory.pointer + address.offset
