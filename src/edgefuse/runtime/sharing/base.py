"""What a backend provides so that tensors can be made, copied, imported and exported."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.host import CACHE_LINE, PAGE, host_bytes
from edgefuse.quotas import refuse_if_over
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.region import Region, Rows, dense_strides, span


def require_aligned(pointer: int, alignment: int, who: str) -> None:
    if pointer % alignment:
        raise InputError(
            f"it is misaligned: {who} needs an address that is a multiple of {alignment}, and "
            f"this one is {pointer % alignment} past one"
        )


class Sharing(ABC):
    may_copy = False
    """Whether the driver, given host memory that it cannot work in, silently keeps a copy. Only
    the heap is known to be safe then."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.alignment = driver, driver.alignment

    @property
    @abstractmethod
    def is_unified(self) -> bool:
        """Whether the device works in ordinary host memory, at full speed."""

    @property
    @abstractmethod
    def imports(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def exports(self) -> tuple[str, ...]: ...

    @abstractmethod
    def free_bytes(self) -> float:
        """An upper bound on what can still be allocated."""

    @abstractmethod
    def import_host(self, data: Array) -> Memory:
        """These bytes of the heap as device memory, or an InputError that says why they cannot be.

        The caller keeps `data` alive for as long as it uses the result.
        """

    def import_foreign(self, data: Array) -> Memory:
        """Like `import_host`, for memory of any kind: a file's, a device's or another process's."""
        return self.import_host(data)

    def import_fd(self, fd: int, mapped: Array) -> Memory:
        """Like `import_foreign`, for a descriptor whose start the host has mapped."""
        return self.import_foreign(mapped)

    def import_native(self, x: object) -> tuple[Region, bool] | None:
        """The region of an object that lives on this kind of device, and whether it is writable.

        The region's memory keeps the object alive. None means that `x` is of another kind.
        """
        return None

    @abstractmethod
    def native(self, region: Region) -> Any:
        """The backend's own object for the region's memory."""

    def locate(self, address: Address) -> tuple[object, int]:
        """An address space and a position in it, alike for all Memory objects of one buffer."""
        return address.memory, address.offset

    def dlpack_place(self, region: Region) -> tuple[int, int, int, int]:
        """DLPack's device type, device number, data and byte offset, for memory off the host."""
        raise NotImplementedError

    def copy(self, rows: Rows, source: Memory, target: Memory) -> None:
        """Copies within memory that the host cannot reach, and waits for that."""
        raise NotImplementedError

    def start_reading(self, source: Address, into: Array) -> Callable[[], None]:
        """Starts to fill the dense array. The function returned waits for that."""
        source.memory.read(source.offset, into)
        return self.settle

    def settle(self) -> None:  # noqa: B027
        """Waits for work that the caller has queued where this device works."""

    def check_room(self, nbytes: int, what: str) -> None:
        refuse_if_over(nbytes, self.free_bytes, what, self.driver.name)

    def allocate(self, nbytes: int, *, zeroed: bool) -> tuple[Memory, Array | None]:
        """Memory for a tensor, and its bytes if the host sees them too."""
        if self.is_unified and nbytes < self.driver.target.max_allocation:
            host = host_bytes(-(-max(nbytes, 1) // CACHE_LINE) * CACHE_LINE, PAGE, zeroed=zeroed)
            return self.import_host(host), host
        memory = self.driver.allocate(nbytes)
        if zeroed and nbytes:
            self.clear([memory])
        return memory, None

    def clear(self, memories: Sequence[Memory]) -> None:
        """Sets every byte of these allocations to zero, and waits for that."""
        for memory in memories:
            memory.write(0, host_bytes(memory.nbytes, zeroed=True))

    def empty(
        self,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        strides: Sequence[int] | None = None,
        *,
        zeroed: bool = False,
    ) -> Region:
        strides = dense_strides(shape, dtype.itemsize) if strides is None else strides
        nbytes = span(shape, strides, dtype.itemsize)
        self.check_room(nbytes, "the tensor")
        memory, host = self.allocate(nbytes, zeroed=zeroed)
        return Region(self, Address(memory), tuple(shape), dtype, tuple(strides), host)
