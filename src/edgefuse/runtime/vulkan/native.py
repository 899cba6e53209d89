"""The calls of Vulkan that are used. One that fails raises a DeviceError."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from edgefuse import system
from edgefuse.errors import DeviceError

_CALLS = {
    "CreateInstance": "ppp:r",
    "EnumeratePhysicalDevices": "ppp:r",
    "EnumerateDeviceExtensionProperties": "pppp:r",
    "GetPhysicalDeviceProperties2": "pp:",
    "GetPhysicalDeviceFeatures2": "pp:",
    "GetPhysicalDeviceMemoryProperties": "pp:",
    "GetPhysicalDeviceQueueFamilyProperties": "ppp:",
    "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "ppp:r",
    "CreateDevice": "pppp:r",
    "GetDeviceProcAddr": "pp:p",
    "GetDeviceQueue": "piip:",
    "CreateBuffer": "pppp:r",
    "DestroyBuffer": "php:",
    "GetBufferMemoryRequirements": "php:",
    "AllocateMemory": "pppp:r",
    "FreeMemory": "php:",
    "BindBufferMemory": "phhh:r",
    "MapMemory": "phhhip:r",
    "GetBufferDeviceAddress": "pp:h",
    "GetMemoryHostPointerPropertiesEXT": "pipp:r",
    "GetMemoryFdPropertiesKHR": "piip:r",
    "CreateShaderModule": "pppp:r",
    "DestroyShaderModule": "php:",
    "CreatePipelineCache": "pppp:r",
    "GetPipelineCacheData": "phpp:r",
    "DestroyPipelineCache": "php:",
    "CreatePipelineLayout": "pppp:r",
    "CreateComputePipelines": "phippp:r",
    "DestroyPipeline": "php:",
    "CreateCommandPool": "pppp:r",
    "DestroyCommandPool": "php:",
    "AllocateCommandBuffers": "ppp:r",
    "BeginCommandBuffer": "pp:r",
    "EndCommandBuffer": "p:r",
    "ResetCommandPool": "phi:r",
    "CmdBindPipeline": "pih:",
    "CmdPushConstants": "phiiip:",
    "CmdDispatch": "piii:",
    "CmdPipelineBarrier": "piiiipipip:",
    "CmdCopyBuffer": "phhip:",
    "CmdFillBuffer": "phhhi:",
    "CmdResetQueryPool": "phii:",
    "CmdWriteTimestamp": "pihi:",
    "CreateQueryPool": "pppp:r",
    "GetQueryPoolResults": "phiipphi:r",
    "DestroyQueryPool": "php:",
    "CreateFence": "pppp:r",
    "GetFenceStatus": "ph:r",
    "WaitForFences": "pipih:r",
    "ResetFences": "pip:r",
    "DestroyFence": "php:",
    "QueueSubmit": "piph:r",
}
"""A letter for each argument, and after the colon for the result."""
_LETTERS: dict[str, Any] = {
    "p": ctypes.c_void_p,  # Or an integer of that width.
    "h": ctypes.c_uint64,  # A handle, or a size on the device.
    "i": ctypes.c_uint32,
    "r": ctypes.c_int32,  # A VkResult.
    "": None,
}
_FAILURES = {
    -1: "the host is out of memory",
    -2: "the device is out of memory",
    -3: "the driver could not start",
    -4: "the device was lost, as happens when its driver resets it. Start the program again",
    -5: "the memory cannot be mapped",
    -9: "no driver is compatible",
    -10: "the driver allows no more such objects",
    -1000072003: "the driver does not take this memory",
}


def check(status: int, name: str) -> int:
    if status < 0:
        raise DeviceError(f"vk{name} failed: {_FAILURES.get(status, f'error {status}')}")
    return status


class Calls:
    """Its attributes are the functions, without their `vk`. `find` gives the address of one."""

    def __init__(self, find: Callable[[bytes], int | None]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Any:
        if name not in _CALLS:
            raise AttributeError(name)
        # Before Vulkan 1.2, a function may still have the name that its extension gave it.
        address = self._find(f"vk{name}".encode()) or self._find(f"vk{name}KHR".encode())
        if not address:
            raise DeviceError(f"the Vulkan driver lacks vk{name}")
        arguments, _, result = _CALLS[name].partition(":")
        # Recording keeps the GIL. Beside a busy thread, getting that back takes 5 ms each time.
        prototype = ctypes.PYFUNCTYPE if name.startswith("Cmd") else ctypes.CFUNCTYPE
        function: Any = prototype(_LETTERS[result], *map(_LETTERS.__getitem__, arguments))(address)
        if result == "r":
            function.errcheck = lambda status, *_: check(status, name)
        setattr(self, name, function)
        return function


def instance_calls(instance: int | None) -> Calls:
    """An OSError means that there is no loader."""
    find = ctypes.CDLL(system.VULKAN_LOADER).vkGetInstanceProcAddr
    find.argtypes, find.restype = [ctypes.c_void_p, ctypes.c_char_p], ctypes.c_void_p
    return Calls(lambda name: find(instance, name))


def created(function: Callable[..., Any], *arguments: Any) -> int:
    """The handle or pointer that the function writes through one more argument."""
    made = ctypes.c_uint64()
    function(*arguments, ctypes.byref(made))
    return made.value


def listed(function: Callable[..., Any], kind: Any, *arguments: Any) -> list[Any]:
    """What the function gives through two more arguments: a count, and an array of `kind`."""
    count = ctypes.c_uint32()
    function(*arguments, ctypes.byref(count), None)
    found = (kind * count.value)(*(kind() for _ in range(count.value)))
    function(*arguments, ctypes.byref(count), found)
    return list(found[: count.value])
