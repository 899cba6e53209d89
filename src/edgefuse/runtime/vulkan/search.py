"""Finds Vulkan devices, or the reason why there are none."""

from __future__ import annotations

import ctypes
from pathlib import Path

from edgefuse import system
from edgefuse.errors import DeviceError
from edgefuse.locks import once
from edgefuse.runtime.discovery import forbidden_node, may_have_gpu
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.driver import VulkanDriver
from edgefuse.runtime.vulkan.hardware import Hardware
from edgefuse.runtime.vulkan.native import created, instance_calls, listed

_NEWEST_USED = 1 << 22 | 3 << 12
"""Vulkan 1.3."""


@once
def hardware() -> list[Hardware]:
    try:
        create = instance_calls(None).CreateInstance
    except OSError:
        raise DeviceError(
            f"there is no Vulkan device: its loader ({system.VULKAN_LOADER}) is not installed. It "
            "comes with the GPU's driver, and is libvulkan1 on Debian and Ubuntu."
        ) from None
    info = S.InstanceCreateInfo(pApplicationInfo=S.ApplicationInfo(apiVersion=_NEWEST_USED))
    try:
        instance = created(create, info, None)
        calls = instance_calls(instance)
        handles = listed(calls.EnumeratePhysicalDevices, ctypes.c_void_p, instance)
    except DeviceError:  # The loader fails so when it finds no driver, or they find no device.
        return []
    return [Hardware(calls, handle) for handle in handles]


@once
def drivers() -> list[Driver]:
    """GPUs before software drivers, and discrete GPUs before those that share the host's memory."""
    found = [VulkanDriver(x) for x in hardware() if not x.shortcoming]
    if not found:
        raise DeviceError(f"there is no Vulkan device: {diagnose(Path('/dev'))}")
    found.sort(key=lambda driver: (driver.kind != "gpu", driver.hardware.shares_host_memory))
    return [*found]


def diagnose(device_folder: Path) -> str:
    """The likely cause, and its cure, when no GPU can be used."""
    if refused := [x.shortcoming for x in hardware() if x.shortcoming]:
        return f"{'; '.join(refused)}. Update it, or use the opencl backend."
    if forbidden := forbidden_node(device_folder):
        return forbidden
    if not may_have_gpu(device_folder):
        return (
            "this system has no GPU device node. Check that the GPU's kernel driver is loaded and, "
            "in a container, that its device node is passed in."
        )
    return (
        "no driver (ICD) knows this GPU. Install its vendor's, or Mesa's (mesa-vulkan-drivers on "
        "Debian). An NVIDIA container needs `graphics` in NVIDIA_DRIVER_CAPABILITIES."
    )
