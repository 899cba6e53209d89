"""What a Vulkan device says of itself, before it is opened."""

from __future__ import annotations

from typing import Any

from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.native import Calls, listed

INTEGRATED, DISCRETE, PROCESSOR = 1, 2, 4
COMPUTE_STAGE = 32
DEVICE_LOCAL = 1
_GRAPHICS, _COMPUTE = 1, 2
NEVER = 99
EXTENSIONS = {
    "VK_KHR_buffer_device_address": (2, S.DeviceAddressFeatures, None),
    "VK_KHR_8bit_storage": (2, S.Storage8Features, None),
    "VK_KHR_shader_float16_int8": (2, S.Float16Int8Features, None),
    "VK_KHR_shader_float_controls": (2, None, S.FloatControlsProperties),
    "VK_KHR_driver_properties": (2, None, S.DriverProperties),
    "VK_KHR_vulkan_memory_model": (2, S.MemoryModelFeatures, None),
    "VK_KHR_shader_integer_dot_product": (3, S.DotProductFeatures, S.DotProductProperties),
    "VK_EXT_subgroup_size_control": (
        3,
        S.SubgroupSizeControlFeatures,
        S.SubgroupSizeControlProperties,
    ),
    "VK_KHR_cooperative_matrix": (NEVER, S.CooperativeMatrixFeatures, None),
    "VK_EXT_external_memory_host": (NEVER, None, S.ExternalMemoryHostProperties),
    "VK_KHR_external_memory_fd": (NEVER, None, None),
    "VK_EXT_external_memory_dma_buf": (NEVER, None, None),
    "VK_NV_shader_sm_builtins": (NEVER, None, S.NvidiaCoreProperties),
    "VK_AMD_shader_core_properties": (NEVER, None, S.AmdCoreProperties),
    "VK_ARM_shader_core_builtins": (NEVER, None, S.ArmCoreProperties),
}
"""For each: the minor version of Vulkan that includes it, its features, and its properties."""


def _chain(kinds: list[Any], fields: Any = lambda kind: {}) -> dict[Any, Any]:
    """A structure of each kind, linked from the first."""
    made: dict[Any, Any] = {}
    following = None
    for kind in reversed(kinds):
        following = made[kind] = kind(pNext=following, **fields(kind))
    return made


class Hardware:
    def __init__(self, calls: Calls, handle: int) -> None:
        self.calls, self.handle = calls, handle
        self.properties = S.Properties()
        calls.GetPhysicalDeviceProperties2(handle, self.properties)
        self.name: str = self.properties.deviceName.decode(errors="replace")
        self.minor_version: int = self.properties.apiVersion >> 12 & 1023
        found = listed(
            calls.EnumerateDeviceExtensionProperties, S.ExtensionProperties, handle, None
        )
        names = {x.extensionName.decode() for x in found}
        self.extensions = [name for name in EXTENSIONS if name in names]
        features = [S.Features, S.Storage16Features]
        properties = [S.Properties, S.SubgroupProperties, S.Maintenance3Properties]
        for name, (version, feature, facts) in EXTENSIONS.items():
            if name in names or self.minor_version >= version:
                features += [feature] * bool(feature)
                properties += [facts] * bool(facts)
        self._features, self._facts = features, _chain(features) | _chain(properties)
        calls.GetPhysicalDeviceFeatures2(handle, self[S.Features])
        calls.GetPhysicalDeviceProperties2(handle, self[S.Properties])
        memory = S.MemoryProperties()
        calls.GetPhysicalDeviceMemoryProperties(handle, memory)
        self.memory_flags: list[int] = [
            x.propertyFlags for x in memory.memoryTypes[: memory.memoryTypeCount]
        ]
        """For each type of memory."""
        heaps = memory.memoryHeaps[: memory.memoryHeapCount]
        usable = [x.nbytes for x in heaps if x.flags & DEVICE_LOCAL or self.shares_host_memory]
        self.memory_bytes: int = sum(usable) if self.shares_host_memory else max(usable)
        families = listed(
            calls.GetPhysicalDeviceQueueFamilyProperties, S.QueueFamilyProperties, handle
        )
        # One that does nothing but compute starts its kernels sooner.
        ranked = [
            (x.queueFlags & _GRAPHICS, n) for n, x in enumerate(families) if x.queueFlags & _COMPUTE
        ]
        self.family_number: int = min(ranked)[1]
        self.family = families[self.family_number]

    def __getitem__(self, kind: Any) -> Any:
        """The device's structure of this kind. If it has none, one of zeros."""
        return self._facts[kind] if kind in self._facts else kind()

    @property
    def shares_host_memory(self) -> bool:
        return self.properties.deviceType in (INTEGRATED, PROCESSOR)

    @property
    def shortcoming(self) -> str:
        """Why the backend cannot use it; empty if it can."""
        if self.minor_version < 1:
            return f"the driver of {self.name} has only Vulkan 1.0"
        if not self[S.DeviceAddressFeatures].bufferDeviceAddress:
            return f"the driver of {self.name} lacks bufferDeviceAddress"
        return ""

    def used_features(self) -> Any:
        """A chain of those that it has and that have names here. Others would cost time."""

        def named(kind: Any) -> dict[str, int]:
            names = (name for name, _ in kind._fields_[2:] if not name.startswith("gap"))
            return {name: getattr(self[kind], name) for name in names}

        return _chain(self._features, named)[S.Features]
