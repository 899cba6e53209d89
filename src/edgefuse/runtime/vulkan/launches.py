"""Launches as command buffers. A run with no loop that depends on data or on a size is one."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.errors import DeviceError
from edgefuse.host import address_of
from edgefuse.printers.spirv import PUSHED
from edgefuse.runtime import hazards
from edgefuse.runtime.driver import Use
from edgefuse.runtime.launches import Launches, Play, Uses
from edgefuse.runtime.memory import Address
from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.hardware import COMPUTE_STAGE
from edgefuse.runtime.vulkan.memory import VulkanMemory, pointer_of
from edgefuse.runtime.vulkan.pipelines import Pipeline
from edgefuse.runtime.vulkan.stream import KERNELS, Commands

if TYPE_CHECKING:
    from edgefuse.runtime.vulkan.driver import VulkanDriver

_COMPUTE = 1
"""Where a pipeline is bound."""
_TIMESTAMPS, _AWAITED_64_BITS = 2, 3


@dataclass
class _Dispatch:
    pipeline: Pipeline
    uses: Sequence[Use | None]
    pushed: bytes = b""
    table: VulkanMemory | None = None
    """The addresses that do not fit."""
    touches: Sequence[hazards.Touch] = ()
    grid: Sequence[int] = ()


class VulkanLaunches(Launches):
    def __init__(self, driver: VulkanDriver, kernels: Sequence[Pipeline], uses: Uses) -> None:
        self._driver, self._changes = driver, 0
        self._dispatches = [_Dispatch(*pair) for pair in zip(kernels, uses, strict=True)]

    def bind(self, number: int, buffers: Sequence[Address]) -> None:
        self._changes += 1
        dispatch, pointers = self._dispatches[number], list(map(pointer_of, buffers))
        dispatch.touches = [
            hazards.Touch(at, at + (use.nbytes or x.memory.nbytes - x.offset), use)
            for at, x, use in zip(pointers, buffers, dispatch.uses, strict=False)
            if use
        ]
        if len(pointers) > PUSHED:
            rest = pointers[PUSHED - 1 :]
            dispatch.table = dispatch.table or self._driver.allocate(8 * len(rest))
            dispatch.table.write(0, np.array(rest, np.uint64))
            pointers[PUSHED - 1 :] = [pointer_of(Address(dispatch.table))]
        dispatch.pushed = struct.pack(f"{len(pointers)}Q", *pointers)

    def set_grid(self, number: int, grid: Sequence[int]) -> None:
        self._changes += 1
        self._dispatches[number].grid = grid

    def _record(
        self, commands: Commands, dispatches: Sequence[_Dispatch], before: Callable[[int], None]
    ) -> None:
        device, handle, bound = self._driver.device, commands.handle, None
        calls = device.calls
        for n, dispatch in enumerate(dispatches):
            before(n)
            if dispatch.pipeline is not bound:
                calls.CmdBindPipeline(handle, _COMPUTE, (bound := dispatch.pipeline).handle)
            if pushed := dispatch.pushed:
                calls.CmdPushConstants(handle, device.layout, COMPUTE_STAGE, 0, len(pushed), pushed)
            calls.CmdDispatch(handle, *dispatch.grid)

    def batch(self, numbers: Sequence[int]) -> Play:
        commands, recorded = Commands(self._driver.device), -1
        dispatches = [self._dispatches[number] for number in numbers]

        def play() -> None:
            nonlocal recorded
            if recorded != self._changes:
                waits = list(hazards.waits(x.touches for x in dispatches))
                with commands.recording(KERNELS):
                    self._record(
                        commands, dispatches, lambda n: commands.barrier() if waits[n] else None
                    )
                recorded = self._changes
            self._driver.stream.add(commands)

        return play

    def time(self, numbers: Sequence[int]) -> list[float]:
        device, count = self._driver.device, len(numbers) + 1
        calls, bits = device.calls, device.hardware.family.timestampValidBits
        if not bits:
            raise DeviceError(f"{self._driver.name} has no clock that could time its kernels")
        ticks = np.zeros(count, np.uint64)
        info = S.QueryPoolCreateInfo(queryType=_TIMESTAMPS, queryCount=count)
        pool = device.create("QueryPool", info, ticks)
        with self._driver.stream.once(KERNELS) as commands:

            def stamp(n: int) -> None:
                commands.barrier()
                calls.CmdWriteTimestamp(commands.handle, KERNELS, pool, n)

            calls.CmdResetQueryPool(commands.handle, pool, 0, count)
            self._record(commands, [self._dispatches[number] for number in numbers], stamp)
            stamp(count - 1)
        answer = (ticks.nbytes, address_of(ticks), ticks.itemsize, _AWAITED_64_BITS)
        calls.GetQueryPoolResults(device.handle, pool, 0, count, *answer)
        spent = np.diff(ticks) & np.uint64((1 << bits) - 1)
        return [int(n) * device.hardware.properties.timestampPeriod * 1e-9 for n in spent]
