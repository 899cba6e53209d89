"""A GPU's command queue, and the memory that the host reads and writes through it."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager
from weakref import WeakValueDictionary

from edgefuse import system
from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.memory import Address, Memory

_queues: WeakValueDictionary[int, Queue] = WeakValueDictionary()


def _after_fork() -> None:
    for queue in _queues.values():
        queue.is_forked = True


system.on_fork(after_in_child=_after_fork)


class Queue(Driver):
    """The part of a GPU's driver that moves data."""

    def __init__(self) -> None:
        self.is_forked = False
        _queues[id(self)] = self

    def refuse_after_fork(self) -> None:
        if self.is_forked:
            raise DeviceError(
                f"the {self.backend} driver was opened before this process forked, and does not "
                'survive a fork. Start workers with the "spawn" method, or use the cpu backend.'
            )

    def refuse_if_too_long(self, nbytes: int) -> None:
        if nbytes > self.target.max_allocation:
            raise DeviceError(
                f"{self.name} allocates at most {self.target.max_allocation:,} bytes at once, "
                f"and a tensor needs {nbytes:,}"
            )

    @abstractmethod
    def calling(self) -> AbstractContextManager[None]:
        """Encloses calls of the driver beneath, and turns its failures into DeviceErrors."""

    @abstractmethod
    def staging(self, nbytes: int) -> Array | None:
        """Pinned host bytes, or None where the device reads any host memory as fast."""

    @abstractmethod
    def send(self, source: Array, destination: Address) -> None:
        """Queues a copy to the device."""

    @abstractmethod
    def fetch(self, source: Address, destination: Array) -> None:
        """Queues a copy to the host."""

    @abstractmethod
    def flush(self) -> None:
        """Has the device start on all that this thread has queued."""

    @abstractmethod
    def finish(self) -> None:
        """Waits for all that this thread has queued."""


class QueuedMemory(Memory):
    def __init__(self, queue: Queue, nbytes: int) -> None:
        self.queue, self.nbytes = queue, nbytes

    def read(self, offset: int, into: Array) -> None:
        with self.queue.calling():
            self.queue.fetch(Address(self, offset), into)
            self.queue.finish()

    def write(self, offset: int, data: Array) -> None:
        with self.queue.calling():
            self.queue.send(data, Address(self, offset))
            self.queue.finish()
