"""Command buffers, and the order in which one thread has them run."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.host import address_of, as_bytes, owner_of
from edgefuse.runtime.memory import Address
from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.device import Device
from edgefuse.runtime.vulkan.hardware import PROCESSOR
from edgefuse.runtime.vulkan.memory import Allocator, VulkanMemory, place_of
from edgefuse.runtime.vulkan.native import created

KERNELS, _COPIES, _HOST = 0x800, 0x1000, 0x4000
"""Stages of the pipeline."""
_WRITES = {KERNELS: 0x40, _COPIES: 0x1000}
_ANY_ACCESS = {KERNELS: 0x60, _COPIES | KERNELS | _HOST: 0x7860}
_POLLING = 2e-3
"""Seconds. A thread that has blocked wakes about 0.1 ms late, and one that polls holds a core."""
_MOST_QUEUED = 32
_COPIES_KEPT = 16
_LARGE_COPY = 1 << 20
"""Bytes that are worth a submission of their own, so that they travel while the host goes on."""
_RELAY = 8 << 20
"""The most bytes at once from memory that the device cannot reach."""
_FOREVER = (1 << 64) - 1


@cache
def _access(before: int, after: int) -> object:
    return S.MemoryBarrier(srcAccessMask=_WRITES[before], dstAccessMask=_ANY_ACCESS[after])


class Commands:
    """A command buffer. It has a pool of its own, since a pool serves one thread at a time."""

    def __init__(self, device: Device) -> None:
        self._device, self._calls = device, device.calls
        info = S.CommandPoolCreateInfo(queueFamilyIndex=device.hardware.family_number)
        self._pool = device.create("CommandPool", info, self)
        info = S.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self.handle = created(self._calls.AllocateCommandBuffers, device.handle, info)

    @contextmanager
    def recording(self, stage: int) -> Iterator[int]:
        """Replaces its commands, which are all of one stage. Whatever follows waits for them."""
        self._calls.ResetCommandPool(self._device.handle, self._pool, 0)
        self._calls.BeginCommandBuffer(self.handle, S.CommandBufferBeginInfo())
        yield self.handle
        self.barrier(stage, _COPIES | KERNELS | _HOST)
        self._calls.EndCommandBuffer(self.handle)

    def barrier(self, before: int = KERNELS, after: int = KERNELS) -> None:
        access = _access(before, after)
        self._calls.CmdPipelineBarrier(self.handle, before, after, 0, 1, access, 0, None, 0, None)


class Stream:
    """Collects a thread's commands, so that a run is one submission."""

    def __init__(self, device: Device, for_host: Allocator) -> None:
        self._device, self._calls, self._for_host = device, device.calls, for_host
        self._queue, self._lock = next(device.queues)
        self._fence = (ctypes.c_uint64 * 1)(device.create("Fence", S.FenceCreateInfo(), self))
        self._polling = _POLLING * (device.hardware.properties.deviceType != PROCESSOR)
        self._handles = (ctypes.c_void_p * _MOST_QUEUED)()
        self._submission = S.SubmitInfo(pCommandBuffers=self._handles)
        self._busy: list[Commands] = []
        """All since the last wait. The submission has those that the device has not got yet."""
        self._copies: dict[object, Commands] = {}
        """By what they copy, from the one that was used longest ago."""
        self._relay, self._relayed = np.empty(0, np.uint8), 0
        self._arriving: list[tuple[Array, Array]] = []

    def add(self, commands: Commands) -> None:
        if commands in self._busy or len(self._busy) == _MOST_QUEUED:
            self._wait()
        self._busy.append(commands)
        self._handles[self._submission.commandBufferCount] = commands.handle
        self._submission.commandBufferCount += 1

    def flush(self) -> None:
        self._submit()

    def finish(self) -> None:
        arriving, self._arriving, self._relayed = self._arriving, [], 0
        self._wait()
        for destination, relayed in arriving:
            destination[:] = relayed

    def _submit(self, fence: int = 0) -> None:
        try:
            with self._lock:
                self._calls.QueueSubmit(self._queue, 1, self._submission, fence)
        finally:
            self._submission.commandBufferCount = 0

    def _wait(self) -> None:
        if not self._busy:
            return
        calls, device, fence = self._calls, self._device.handle, self._fence[0]
        calls.ResetFences(device, 1, self._fence)
        self._submit(fence)
        is_running, deadline = True, time.perf_counter() + self._polling
        try:
            while is_running and time.perf_counter() < deadline:
                is_running = calls.GetFenceStatus(device, fence)
        finally:  # Also after an interrupt: the caller is about to free what the device uses.
            busy, self._busy = self._busy, []
            if is_running:
                calls.WaitForFences(device, 1, self._fence, True, _FOREVER)
            busy.clear()

    def send(self, source: Array, destination: Address) -> None:
        if (staged := self._reachable(source)) is not None:
            self._copy(staged, destination, source.nbytes)
            return
        for start, piece, relayed in self._pieces(source):
            relayed[:] = piece
            self.send(relayed, Address(destination.memory, destination.offset + start))

    def fetch(self, source: Address, destination: Array) -> None:
        if (staged := self._reachable(destination)) is not None:
            self._copy(source, staged, destination.nbytes)
            return
        for start, piece, relayed in self._pieces(destination):
            self.fetch(Address(source.memory, source.offset + start), relayed)
            self._arriving.append((piece, relayed))

    def _reachable(self, array: Array) -> Address | None:
        memory = owner_of(array).base
        if not isinstance(memory, VulkanMemory) or memory.block.device is not self._device:
            return None
        return Address(memory, address_of(array) - memory.block.pointer - memory.start)

    def _pieces(self, array: Array) -> Iterator[tuple[int, Array, Array]]:
        """The offset and the bytes of each piece, and as many free ones that the device reaches."""
        data = as_bytes(array)
        for start in range(0, len(data), _RELAY):
            piece = data[start : start + _RELAY]
            if self._relayed + len(piece) > len(self._relay):
                self.finish()
                if len(self._relay) < _RELAY:
                    self._relay = self._for_host(min(2 * len(piece) + 4096, _RELAY)).on_host()
            self._relayed += len(piece)
            yield start, piece, self._relay[self._relayed - len(piece) : self._relayed]

    def _copy(self, source: Address, destination: Address, nbytes: int) -> None:
        if not nbytes:
            return
        (ours, start), (theirs, to) = place_of(source), place_of(destination)
        key = ours.serial, start, theirs.serial, to, nbytes
        if (commands := self._copies.pop(key, None)) is None:
            commands = self._spare()
            with commands.recording(_COPIES) as handle:
                region = (ctypes.c_uint64 * 3)(start, to, nbytes)
                self._calls.CmdCopyBuffer(handle, ours.buffer, theirs.buffer, 1, region)
        self._copies[key] = commands
        self.add(commands)
        if nbytes >= _LARGE_COPY:
            self._submit()

    def _spare(self) -> Commands:
        if len(self._copies) < _COPIES_KEPT:
            return Commands(self._device)
        commands = self._copies.pop(next(iter(self._copies)))
        if commands in self._busy:
            self._wait()
        return commands

    @contextmanager
    def once(self, stage: int = _COPIES) -> Iterator[Commands]:
        """Runs what is recorded within it, and waits for that."""
        commands = self._spare()
        with commands.recording(stage):
            yield commands
        self._copies[commands] = commands
        self.add(commands)
        self.finish()
