"""Memory that the host reads and writes through a GPU's queue."""

from __future__ import annotations

from edgefuse.dtypes import Array
from edgefuse.runtime.driver import Address, Memory
from edgefuse.runtime.queued import QueuedDriver


class QueuedMemory(Memory):
    def __init__(self, driver: QueuedDriver, nbytes: int) -> None:
        self.driver, self.nbytes = driver, nbytes

    def read(self, offset: int, into: Array) -> None:
        with self.driver.session():
            self.driver.fetch(Address(self, offset), into)
            self.driver.finish()

    def write(self, offset: int, data: Array) -> None:
        with self.driver.session():
            self.driver.send(data, Address(self, offset))
            self.driver.finish()
