"""Vulkan's memory: blocks that each have one buffer, and the allocations within them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.runtime.memory import Address
from edgefuse.runtime.queue import Queue, QueuedMemory
from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.device import Device
from edgefuse.runtime.vulkan.hardware import DEVICE_LOCAL
from edgefuse.runtime.vulkan.native import created

_COHERENT, _CACHED = 2 | 4, 8
_ORDINARY = DEVICE_LOCAL | _COHERENT | _CACHED
"""Other flags mark memory that is protected, or that the device does not cache."""
FOR_HOST = (_COHERENT | _CACHED, _COHERENT)
_USAGE = 0x20023
"""For copies in both directions, and for kernels by its address."""
_WITH_ADDRESS = 2
_ALIGNMENT = 256
_SHARED_BLOCK, _SMALL = 4 << 20, 512 << 10
"""A driver may allow only 4,096 blocks, so small allocations share them."""
_serials = count()


class Block:
    def __init__(
        self,
        device: Device,
        nbytes: int,
        wanted: Sequence[int],
        imported: Any = None,
        types: int = -1,
    ) -> None:
        """`wanted` lists the flags that will do, best first. `imported` describes memory that
        exists already, and `types` has a bit for each type that it can have."""
        calls, handle, made = device.calls, device.handle, [0, 0]

        def release() -> None:
            device.destroy("Buffer", made[0])
            calls.FreeMemory(handle, made[1], None)

        self.device = device
        self.release, self.serial = device.release_with(self, release), next(_serials)
        external = imported and S.ExternalMemoryBufferCreateInfo(handleTypes=imported.handleType)
        info = S.BufferCreateInfo(pNext=external, nbytes=nbytes, usage=_USAGE)
        self.buffer = made[0] = device.create("Buffer", info)
        needs = S.MemoryRequirements()
        calls.GetBufferMemoryRequirements(handle, self.buffer, needs)
        flags = S.MemoryAllocateFlagsInfo(pNext=imported, flags=_WITH_ADDRESS)
        able = [
            n
            for least in wanted
            for n, has in enumerate(device.hardware.memory_flags)
            if has & least == least and has <= _ORDINARY and (needs.memoryTypeBits & types) >> n & 1
        ]
        cause = "the device has no memory of a suitable type"
        for n in dict.fromkeys(able):
            info = S.MemoryAllocateInfo(pNext=flags, allocationSize=needs.nbytes, memoryTypeIndex=n)
            try:
                made[1] = created(calls.AllocateMemory, handle, info, None)
                break
            except DeviceError as error:
                cause = str(error)
        else:
            raise DeviceError(
                f"cannot allocate {nbytes:,} bytes on {device.hardware.name}: {cause}"
            )
        calls.BindBufferMemory(handle, self.buffer, made[1], 0)
        info = S.BufferDeviceAddressInfo(buffer=self.buffer)
        self.address: int = calls.GetBufferDeviceAddress(handle, info)
        self.pointer = 0
        """Where the host sees it."""
        if wanted is FOR_HOST and not imported:
            self.pointer = created(calls.MapMemory, handle, made[1], 0, nbytes, 0)


class VulkanMemory(QueuedMemory):
    """`nbytes` from `start` in the block."""

    def __init__(self, queue: Queue, block: Block, start: int, nbytes: int) -> None:
        super().__init__(queue, nbytes)
        self.block, self.start = block, start

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = self.block.pointer + self.start, False
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}

    def on_host(self) -> Array:
        """The bytes of memory that is `FOR_HOST`. They keep it alive."""
        return np.asarray(self)


def place_of(address: Address) -> tuple[Block, int]:
    assert isinstance(address.memory, VulkanMemory)
    return address.memory.block, address.memory.start + address.offset


def pointer_of(address: Address) -> int:
    """As a kernel takes it."""
    block, start = place_of(address)
    return block.address + start


class Allocator:
    """Gives out one kind of memory. A block is freed with the last allocation in it."""

    def __init__(self, queue: Queue, device: Device, wanted: Sequence[int]) -> None:
        self._queue, self._device, self._wanted = queue, device, wanted
        self._open: weakref.ref[Block] | None = None
        self._used, self._lock = 0, threading.Lock()

    def __call__(self, nbytes: int) -> VulkanMemory:
        padded = -(-max(nbytes, 1) // _ALIGNMENT) * _ALIGNMENT
        if padded > _SMALL:
            return VulkanMemory(self._queue, Block(self._device, padded, self._wanted), 0, nbytes)
        with self._lock:
            block = self._open() if self._open else None
            if block is None or self._used + padded > _SHARED_BLOCK:
                block = Block(self._device, _SHARED_BLOCK, self._wanted)
                self._open, self._used = weakref.ref(block), 0
            self._used += padded
            return VulkanMemory(self._queue, block, self._used - padded, nbytes)
