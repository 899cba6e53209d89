"""CUDA device memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse.dtypes import Array
from edgefuse.runtime.driver import Address, Memory

if TYPE_CHECKING:
    from edgefuse.runtime.cuda.driver import CudaDriver


class CudaMemory(Memory):
    """`nbytes` at `pointer`. Whoever allocated them frees them."""

    def __init__(self, driver: CudaDriver, pointer: int, nbytes: int) -> None:
        self.driver, self.pointer, self.nbytes = driver, pointer, nbytes

    def read(self, offset: int, into: Array) -> None:
        with self.driver.session():
            self.driver.fetch(Address(self, offset), into)
            self.driver.finish()

    def write(self, offset: int, data: Array) -> None:
        with self.driver.session():
            self.driver.send(data, Address(self, offset))
            self.driver.finish()


def pointer_of(address: Address) -> int:
    assert isinstance(address.memory, CudaMemory)
    return address.memory.pointer + address.offset
