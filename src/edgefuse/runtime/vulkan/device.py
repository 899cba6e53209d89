"""An opened Vulkan device, and the objects that all its work shares."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from itertools import cycle
from typing import Any

from edgefuse.printers.spirv import PUSHED
from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.hardware import COMPUTE_STAGE, Hardware
from edgefuse.runtime.vulkan.native import Calls, created

_MOST_QUEUES = 2
"""With a second, one thread's copies overlap another's kernels. Each takes time to open."""


class Device:
    """It stays open until the process ends."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self._process = hardware, os.getpid()
        family, count = hardware.family_number, min(hardware.family.queueCount, _MOST_QUEUES)
        priorities = (ctypes.c_float * count)(*[0.5] * count)
        names = [name.encode() for name in hardware.extensions]
        info = S.DeviceCreateInfo(
            pNext=hardware.used_features(),
            queueCreateInfoCount=1,
            pQueueCreateInfos=S.DeviceQueueCreateInfo(
                queueFamilyIndex=family, queueCount=count, pQueuePriorities=priorities
            ),
            enabledExtensionCount=len(names),
            ppEnabledExtensionNames=(ctypes.c_char_p * len(names))(*names),
        )
        self.handle = handle = created(hardware.calls.CreateDevice, hardware.handle, info, None)
        self.calls = Calls(lambda name: hardware.calls.GetDeviceProcAddr(handle, name))
        queues = [created(self.calls.GetDeviceQueue, handle, family, n) for n in range(count)]
        self.queues = cycle([(queue, threading.Lock()) for queue in queues])
        """Each with the lock that a submission must hold."""
        pushed = S.PushConstantRange(stageFlags=COMPUTE_STAGE, nbytes=8 * PUSHED)
        info = S.PipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=pushed)
        self.layout = self.create("PipelineLayout", info)

    def create(self, kind: str, info: Any, owner: object = None) -> int:
        """An object that is destroyed once its `owner`, if it has one, has gone."""
        handle = created(getattr(self.calls, f"Create{kind}"), self.handle, info, None)
        if owner is not None:
            self.release_with(owner, lambda: self.destroy(kind, handle))
        return handle

    def destroy(self, kind: str, handle: int) -> None:
        getattr(self.calls, f"Destroy{kind}")(self.handle, handle, None)

    def release_with(self, owner: object, release: Callable[[], object]) -> Callable[[], object]:
        """The result releases sooner. After a fork there is nothing left to release."""
        finalizer = weakref.finalize(owner, lambda: os.getpid() == self._process and release())
        finalizer.atexit = False
        return finalizer
