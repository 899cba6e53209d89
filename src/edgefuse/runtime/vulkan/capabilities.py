"""Reads a Vulkan device into a Target."""

from __future__ import annotations

from dataclasses import replace

from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.hardware import COMPUTE_STAGE, DISCRETE, PROCESSOR, Hardware
from edgefuse.runtime.vulkan.native import listed
from edgefuse.target import MatrixShape, Target, gpus
from edgefuse.target.gpus import AMD, APPLE, ARM, INTEL, NVIDIA, QUALCOMM

_LARGEST_GROUP = 256
_BASIC_AND_SHUFFLES = 0x11
_NO_INDEPENDENCE = 2
_SUBGROUP_SCOPE = 3
_MATRIX_TYPES = {gpus.MMA_FLOAT16: (0, 0, 1, 1), gpus.MMA_INT8: (3, 3, 5, 5)}
"""The VkComponentTypeKHR of both operands, of the sums and of the result."""


def target_of(hardware: Hardware) -> Target:
    """It has no matrix shapes. Those of `listed_matrices` must be tried first."""
    facts, features, driver = (
        hardware.properties,
        hardware[S.Features],
        hardware[S.DriverProperties],
    )
    family, size = _family(hardware), fixed_subgroup_size(hardware)
    x, y, z = facts.maxComputeWorkGroupSize
    most = min(hardware[S.Maintenance3Properties].maxMemoryAllocationSize, hardware.memory_bytes)
    has_int64, dots = bool(features.shaderInt64), hardware[S.DotProductProperties]
    has_float64 = has_int64 and bool(features.shaderFloat64)
    has_dots = hardware[S.DotProductFeatures].shaderIntegerDotProduct
    fast_dots = tuple(kind for kind in family.dot_signs if getattr(dots, kind))
    operations = hardware[S.SubgroupProperties].supportedOperations
    target = gpus.vulkan_target(family, _features(hardware, has_float64))
    return replace(
        target,
        name=hardware.name,
        version=f"Vulkan 1.{hardware.minor_version}; {driver.driverName.decode()} "
        f"{driver.driverInfo.decode(errors='replace')}; {facts.driverVersion}",
        compute_units=_compute_units(hardware),
        shares_host_memory=hardware.shares_host_memory,
        max_allocation=most if has_int64 else min(most, 1 << 30),
        has_half_arithmetic=bool(hardware[S.Float16Int8Features].shaderFloat16)
        and facts.vendorID != NVIDIA,
        has_float64=has_float64,
        has_int64=has_int64,
        has_fast_int64=has_int64 and family.has_fast_int64,
        has_fma=facts.vendorID in (NVIDIA, INTEL, ARM),  # Vulkan lets a driver round twice.
        rounds_division=facts.deviceType == PROCESSOR,
        dot4="khr" if has_dots and (fast_dots or facts.deviceType == PROCESSOR) else "",
        dot_signs=fast_dots or family.dot_signs,
        max_group_size=min(facts.maxComputeWorkGroupInvocations, x, _LARGEST_GROUP),
        max_group_shape=(x, y, z),
        longest_grid=0 if facts.maxComputeWorkGroupCount[0] >> 30 else target.longest_grid,
        local_memory_bytes=facts.maxComputeSharedMemorySize,
        subgroup_size=size or family.subgroup_size,
        has_shuffles=size >= 8 and operations & _BASIC_AND_SHUFFLES == _BASIC_AND_SHUFFLES,
    )


def _family(hardware: Hardware) -> Target:
    vendor, kind = hardware.properties.vendorID, hardware.properties.deviceType
    if kind == PROCESSOR:
        # lavapipe cuts a work-item's loops off after 65,535 turns, so long sums are shared out.
        return replace(gpus.CPU_DRIVER, busy_items=64)
    if vendor == INTEL:
        return gpus.INTEL_GRAPHICS
    if vendor in (AMD, NVIDIA, APPLE) or kind == DISCRETE:
        return gpus.DESKTOP
    return gpus.ADRENO if vendor == QUALCOMM else gpus.MOBILE


def _features(hardware: Hardware, has_float64: bool) -> list[str]:
    controls = hardware[S.FloatControlsProperties]
    has_halves = hardware[S.Float16Int8Features].shaderFloat16
    doubles = [2] * has_float64
    present = (
        hardware[S.Storage8Features].storageBuffer8BitAccess,
        hardware[S.Storage16Features].storageBuffer16BitAccess,
        all(controls.shaderSignedZeroInfNanPreserve[n] for n in (1, *doubles)),
        all(controls.shaderDenormPreserve[n] for n in (0, *doubles))
        and controls.denormBehaviorIndependence != _NO_INDEPENDENCE,
        all(controls.shaderRoundingModeRTE[n] for n in (0, 1, *doubles)) and has_halves,
    )
    return [name for name, has in zip(gpus.SPIRV_FEATURES, present, strict=True) if has]


def _compute_units(hardware: Hardware) -> int:
    """Only some vendors' extensions say. For the others, it is that of a small GPU of its kind."""
    amd = hardware[S.AmdCoreProperties]
    stated: int = (
        hardware[S.NvidiaCoreProperties].shaderSMCount
        or hardware[S.ArmCoreProperties].shaderCoreCount
        or amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
    )
    return stated or (16 if hardware.properties.deviceType == DISCRETE else 2)


def can_require_subgroups(hardware: Hardware) -> bool:
    stages = hardware[S.SubgroupSizeControlProperties].requiredSubgroupSizeStages
    return bool(
        hardware[S.SubgroupSizeControlFeatures].subgroupSizeControl and stages & COMPUTE_STAGE
    )


def fixed_subgroup_size(hardware: Hardware) -> int:
    """A size that a kernel can count on; 0 if there is none."""
    sizes = hardware[S.SubgroupSizeControlProperties]
    least, most = int(sizes.minSubgroupSize), int(sizes.maxSubgroupSize)
    if can_require_subgroups(hardware):
        # In subgroups of 32, Intel's work-items have half the registers.
        return max(least, min(most, 16 if hardware.properties.vendorID == INTEL else 32))
    return least if least == most else 0


def listed_matrices(hardware: Hardware) -> list[MatrixShape]:
    """The templates' shapes that the device says it has."""
    small = hardware[S.Float16Int8Features]
    if not (
        hardware[S.CooperativeMatrixFeatures].cooperativeMatrix
        and hardware[S.MemoryModelFeatures].vulkanMemoryModel
        and hardware[S.SubgroupSizeControlFeatures].computeFullSubgroups
        and small.shaderFloat16
        and small.shaderInt8
        and fixed_subgroup_size(hardware) == 32
    ):
        return []
    ask = hardware.calls.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
    found = {
        (x.MSize, x.NSize, x.KSize, x.AType, x.BType, x.CType, x.ResultType)
        for x in listed(ask, S.CooperativeMatrixProperties, hardware.handle)
        if x.scope == _SUBGROUP_SCOPE and not x.saturatingAccumulation
    }
    return [shape for shape, types in _MATRIX_TYPES.items() if (*shape[1:], *types) in found]
