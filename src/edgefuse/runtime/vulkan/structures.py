"""Vulkan's structures, with its own names for the fields that are used. The others are gaps."""

from __future__ import annotations

import ctypes
from typing import Any

_TYPES: dict[str, Any] = {
    "char": ctypes.c_char,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "f32": ctypes.c_float,
    "size": ctypes.c_size_t,
    "ptr": ctypes.c_void_p,
}
_POINTED_AT = (ctypes.Structure, ctypes.Array)


class Structure(ctypes.Structure):
    """It is passed by its address, and keeps alive what it was given to point at."""

    kind: int | None
    pointers: frozenset[str]

    def __init__(self, **fields: Any) -> None:
        self._kept = [*fields.values()]
        for name, value in fields.items():
            is_target = name in self.pointers and isinstance(value, _POINTED_AT)
            setattr(self, name, ctypes.addressof(value) if is_target else value)
        if self.kind is not None:
            self.sType = self.kind

    @property
    def _as_parameter_(self) -> Any:
        return ctypes.byref(self)


def declare(kind: int | None, text: str) -> Any:
    """`kind` is the `sType`, if there is one. In `text`, a type holds for the names after it, and
    `name*3` is an array."""
    fields: list[tuple[str, Any]] = []
    for word in ("u32 sType ptr pNext " * (kind is not None) + text).split():
        name, _, count = word.partition("*")
        if name in _TYPES:
            element = _TYPES[name]
        else:
            name = f"gap{len(fields)}" if name == "_" else name
            fields.append((name, element * int(count) if count else element))
    pointers = frozenset(name for name, element in fields if element is ctypes.c_void_p)
    return type("Structure", (Structure,), {"_fields_": fields, "kind": kind, "pointers": pointers})


# Instances and devices
ApplicationInfo = declare(0, "ptr _ u32 _ ptr _ u32 _ apiVersion")
InstanceCreateInfo = declare(1, "u32 _ ptr pApplicationInfo u32 _ ptr _ u32 _ ptr _")
DeviceQueueCreateInfo = declare(2, "u32 _ queueFamilyIndex queueCount ptr pQueuePriorities")
DeviceCreateInfo = declare(
    3,
    "u32 _ queueCreateInfoCount ptr pQueueCreateInfos u32 _ ptr _ "
    "u32 enabledExtensionCount ptr ppEnabledExtensionNames _",
)
ExtensionProperties = declare(None, "char extensionName*256 u32 _")
QueueFamilyProperties = declare(None, "u32 queueFlags queueCount timestampValidBits _*3")
_TYPES["type"] = declare(None, "u32 propertyFlags heapIndex")
_TYPES["heap"] = declare(None, "u64 nbytes u32 flags")
MemoryProperties = declare(
    None, "u32 memoryTypeCount type memoryTypes*32 u32 memoryHeapCount heap memoryHeaps*16"
)

# What a device has
Properties = declare(
    1000059001,
    "u32 apiVersion driverVersion vendorID _ deviceType char deviceName*256 _*236 "
    "u32 maxComputeSharedMemorySize maxComputeWorkGroupCount*3 maxComputeWorkGroupInvocations "
    "maxComputeWorkGroupSize*3 char _*176 f32 timestampPeriod char _*100",
)
SubgroupProperties = declare(1000094000, "u32 subgroupSize _ supportedOperations _")
Maintenance3Properties = declare(1000168000, "u32 _ u64 maxMemoryAllocationSize")
DriverProperties = declare(1000196000, "u32 _ char driverName*256 driverInfo*256 _*4")
FloatControlsProperties = declare(
    1000197000,
    "u32 denormBehaviorIndependence _ shaderSignedZeroInfNanPreserve*3 shaderDenormPreserve*3 _*3 "
    "shaderRoundingModeRTE*3 _*3",
)
"""Each array is for 16, 32 and 64 bits."""
SubgroupSizeControlProperties = declare(
    1000225000, "u32 minSubgroupSize maxSubgroupSize _ requiredSubgroupSizeStages"
)
DotProductProperties = declare(1000280001, "u32 _*3 u8u8 s8s8 u8s8 _*24")
"""Whether each kind of packed bytes is accelerated."""
ExternalMemoryHostProperties = declare(1000178002, "u64 minImportedHostPointerAlignment")
NvidiaCoreProperties = declare(1000154001, "u32 shaderSMCount _")
AmdCoreProperties = declare(
    1000185000, "u32 shaderEngineCount shaderArraysPerEngineCount computeUnitsPerShaderArray _*11"
)
ArmCoreProperties = declare(1000497001, "u64 _ u32 shaderCoreCount _")
CooperativeMatrixProperties = declare(
    1000506001, "u32 MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope"
)
Features = declare(1000059000, "u32 _*39 shaderFloat64 shaderInt64 _*14")
Storage8Features = declare(1000177000, "u32 storageBuffer8BitAccess _*2")
Storage16Features = declare(1000083000, "u32 storageBuffer16BitAccess _*3")
Float16Int8Features = declare(1000082000, "u32 shaderFloat16 shaderInt8")
DeviceAddressFeatures = declare(1000257000, "u32 bufferDeviceAddress _*2")
SubgroupSizeControlFeatures = declare(1000225002, "u32 subgroupSizeControl computeFullSubgroups")
DotProductFeatures = declare(1000280000, "u32 shaderIntegerDotProduct")
MemoryModelFeatures = declare(1000211000, "u32 vulkanMemoryModel vulkanMemoryModelDeviceScope _")
CooperativeMatrixFeatures = declare(1000506000, "u32 cooperativeMatrix _")

# Memory
BufferCreateInfo = declare(12, "u32 _ u64 nbytes u32 usage _*2 ptr _")
ExternalMemoryBufferCreateInfo = declare(1000072000, "u32 handleTypes")
MemoryRequirements = declare(None, "u64 nbytes _ u32 memoryTypeBits")
MemoryAllocateInfo = declare(5, "u64 allocationSize u32 memoryTypeIndex")
MemoryAllocateFlagsInfo = declare(1000060000, "u32 flags _")
BufferDeviceAddressInfo = declare(1000244001, "u64 buffer")
ImportMemoryHostPointerInfo = declare(1000178000, "u32 handleType ptr pHostPointer")
MemoryHostPointerProperties = declare(1000178001, "u32 memoryTypeBits")
ImportMemoryFdInfo = declare(1000074000, "u32 handleType fd")
MemoryFdProperties = declare(1000074001, "u32 memoryTypeBits")

# Pipelines
ShaderModuleCreateInfo = declare(16, "u32 _ size codeSize ptr pCode")
PipelineCacheCreateInfo = declare(17, "u32 _ size initialDataSize ptr pInitialData")
RequiredSubgroupSizeCreateInfo = declare(1000225001, "u32 requiredSubgroupSize")
ShaderStageCreateInfo = _TYPES["shader"] = declare(18, "u32 flags stage u64 module ptr pName _")
ComputePipelineCreateInfo = declare(29, "u32 flags shader stage u64 layout _ u32 _")
PushConstantRange = declare(None, "u32 stageFlags _ nbytes")
PipelineLayoutCreateInfo = declare(
    30, "u32 _*2 ptr _ u32 pushConstantRangeCount ptr pPushConstantRanges"
)

# Commands
SubmitInfo = declare(4, "u32 _ ptr _*2 u32 commandBufferCount ptr pCommandBuffers u32 _ ptr _")
FenceCreateInfo = declare(8, "u32 _")
QueryPoolCreateInfo = declare(11, "u32 _ queryType queryCount _")
CommandPoolCreateInfo = declare(39, "u32 flags queueFamilyIndex")
CommandBufferAllocateInfo = declare(40, "u64 commandPool u32 _ commandBufferCount")
CommandBufferBeginInfo = declare(42, "u32 _ ptr _")
MemoryBarrier = declare(46, "u32 srcAccessMask dstAccessMask")
