"""Vulkan's memory, host memory and dma-bufs as tensors."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError, InputError
from edgefuse.host import address_of, owner_of
from edgefuse.runtime import dlpack
from edgefuse.runtime.dma_buf import is_dma_buf
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.region import Region, Rows
from edgefuse.runtime.sharing.base import Sharing, require_aligned
from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.driver import VulkanDriver
from edgefuse.runtime.vulkan.memory import FOR_HOST, Block, VulkanMemory, place_of, pointer_of

_HOST_ALLOCATION, _DMA_BUF = 0x80, 0x200
_MOST_REGIONS = 1 << 16


class VulkanSharing(Sharing):
    driver: VulkanDriver
    # An import pins pages and has the commands recorded again, so a run copies its arrays.
    is_unified = False

    def __init__(self, driver: VulkanDriver) -> None:
        super().__init__(driver)
        self._page: int = driver.hardware[
            S.ExternalMemoryHostProperties
        ].minImportedHostPointerAlignment
        """What imported host memory is a multiple of; 0 if there can be none."""

    @property
    def imports(self) -> tuple[str, ...]:
        dma_buf = "VK_EXT_external_memory_dma_buf" in self.driver.hardware.extensions
        return (*("dlpack", "host", "fd") * bool(self._page), *("dma_buf",) * dma_buf)

    @property
    def exports(self) -> tuple[str, ...]:
        return ("dlpack", "host") * self.driver.target.shares_host_memory

    def free_bytes(self) -> float:
        return self.driver.hardware.memory_bytes

    def allocate(self, nbytes: int, *, zeroed: bool) -> tuple[Memory, Array | None]:
        driver, is_seen = self.driver, self.driver.target.shares_host_memory
        memory = driver.allocate(nbytes, is_seen)
        if zeroed and nbytes:
            self.clear([memory])
        return memory, memory.on_host() if is_seen else None

    def clear(self, memories: Sequence[Memory]) -> None:
        with self.driver.stream.once() as commands:
            for memory in memories:
                block, start = place_of(Address(memory))
                place = block.buffer, start, -(-memory.nbytes // 4) * 4
                self.driver.device.calls.CmdFillBuffer(commands.handle, *place, 0)

    def import_host(self, data: Array) -> Memory:
        driver, pointer = self.driver, address_of(data)
        if not self._page:
            raise InputError(f"{driver.name} lacks VK_EXT_external_memory_host")
        require_aligned(pointer, self.alignment, driver.name)
        start = pointer % self._page
        nbytes = -(-(start + data.nbytes) // self._page) * self._page
        info = S.ImportMemoryHostPointerInfo(
            handleType=_HOST_ALLOCATION, pHostPointer=pointer - start
        )
        facts = S.MemoryHostPointerProperties()
        block = self._imported(nbytes, info, "HostPointerPropertiesEXT", pointer - start, facts)
        # A recording may outlive the array, and a driver fails all work once it has lost pages.
        link = weakref.finalize(owner_of(data), block.release)
        link.atexit = weakref.finalize(block, link.detach).atexit = False
        return VulkanMemory(driver, block, start, data.nbytes)

    def import_fd(self, fd: int, mapped: Array) -> Memory:
        if not is_dma_buf(fd):
            return self.import_host(mapped)
        if "dma_buf" not in self.imports:
            raise InputError(f"{self.driver.name} lacks VK_EXT_external_memory_dma_buf")
        own = os.dup(fd)  # The driver closes it, if it takes it.
        info = S.ImportMemoryFdInfo(handleType=_DMA_BUF, fd=own)
        try:
            nbytes = os.lseek(own, 0, os.SEEK_END)
            block = self._imported(nbytes, info, "FdPropertiesKHR", own, S.MemoryFdProperties())
        except (InputError, OSError):
            os.close(own)
            raise
        return VulkanMemory(self.driver, block, 0, mapped.nbytes)

    def _imported(self, nbytes: int, info: Any, query: str, what: int, facts: Any) -> Block:
        """The `query` fills `facts` with the types that `what` can have."""
        with self.driver.calling():
            device = self.driver.device
            try:
                self.driver.refuse_if_too_long(nbytes)
                ask = getattr(device.calls, f"GetMemory{query}")
                ask(device.handle, info.handleType, what, facts)
                # Whoever maps a dma-buf keeps the caches right.
                wanted = (*FOR_HOST, 0) if info.handleType == _DMA_BUF else FOR_HOST
                return Block(device, nbytes, wanted, info, facts.memoryTypeBits)
            except DeviceError as error:
                raise InputError(str(error)) from None

    def native(self, region: Region) -> int:
        return pointer_of(region.address)

    def locate(self, address: Address) -> tuple[object, int]:
        return self, pointer_of(address)

    def dlpack_place(self, region: Region) -> tuple[int, int, int, int]:
        block, start = place_of(region.address)
        return dlpack.VULKAN, 0, block.buffer, start

    def copy(self, rows: Rows, source: Memory, target: Memory) -> None:
        (ours, start), (theirs, to) = place_of(Address(source)), place_of(Address(target))
        firsts = np.array([(start + a, to + b, rows.width) for a, b in rows.starts])
        regions = (firsts[:, None] + np.outer(range(rows.count), (*rows.pitches, 0))).reshape(-1, 3)
        with self.driver.calling(), self.driver.stream.once() as commands:
            for part in np.split(regions, range(_MOST_REGIONS, len(regions), _MOST_REGIONS)):
                self.driver.device.calls.CmdCopyBuffer(
                    commands.handle, ours.buffer, theirs.buffer, len(part), address_of(part)
                )


def open_sharing(driver: VulkanDriver) -> Sharing:
    return VulkanSharing(driver)
