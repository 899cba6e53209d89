"""An OpenCL buffer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyopencl as cl

from edgefuse.dtypes import Array
from edgefuse.runtime.driver import Address, Memory

if TYPE_CHECKING:
    from edgefuse.runtime.opencl.driver import OpenCLDriver


class OpenCLMemory(Memory):
    def __init__(self, driver: OpenCLDriver, buffer: cl.Buffer, nbytes: int) -> None:
        self.driver, self.buffer, self.nbytes = driver, buffer, nbytes

    def read(self, offset: int, into: Array) -> None:
        with self.driver.session():
            self.driver.fetch(Address(self, offset), into)
            self.driver.finish()

    def write(self, offset: int, data: Array) -> None:
        with self.driver.session():
            self.driver.send(data, Address(self, offset))
            self.driver.finish()


def handle_of(address: Address) -> int:
    """The `cl_mem` that the address lies in."""
    assert isinstance(address.memory, OpenCLMemory)
    return address.memory.buffer.int_ptr
