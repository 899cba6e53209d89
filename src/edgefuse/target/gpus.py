"""What each family of GPUs has in common. A driver adds the limits that its device reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from edgefuse.target import costs
from edgefuse.target.capabilities import MatrixShape, Target

AMD, APPLE, ARM, INTEL, NVIDIA, QUALCOMM = 0x1002, 0x106B, 0x13B5, 0x8086, 0x10DE, 0x5143
"""The numbers by which drivers name a GPU's vendor."""

MMA_FLOAT16 = MatrixShape("float16", 16, 8, 16)
MMA_INT8 = MatrixShape("int8", 16, 8, 32)
MMA_TF32 = MatrixShape("tf32", 16, 8, 8)

MOBILE = Target(
    "mobile",
    "opencl",
    has_work_groups=True,
    costs=costs.MOBILE,
    index_bits=32,
    has_float16=True,
    has_fast_int64=False,
    has_math_library=True,
    dot_signs=("s8s8", "u8u8"),
    subgroup_size=16,
)
ADRENO = replace(MOBILE, costs=costs.ADRENO, dot_signs=("u8s8",), subgroup_size=64)
_WIDE = replace(MOBILE, has_fast_int64=True, dot_signs=("s8s8",))
DESKTOP = replace(
    _WIDE,
    name="desktop",
    costs=costs.DESKTOP,
    shares_host_memory=False,
    busy_items=512,
    fast_local_memory=True,
    subgroup_size=32,
)
INTEL_GRAPHICS = replace(DESKTOP, costs=costs.INTEL)
CPU_DRIVER = replace(
    _WIDE, name="cpu driver", costs=costs.CPU_DRIVER, busy_items=1, subgroup_size=32
)


def with_ptx(target: Target, capability: int) -> Target:
    """`target` with the instructions of this NVIDIA compute capability, given as 86 for 8.6."""
    return replace(
        target,
        ptx=capability,
        dot4="ptx" if capability >= 61 else target.dot4,
        has_shuffles=True,
        has_async_copies=capability >= 80,
        matrix_shapes=(MMA_FLOAT16, MMA_INT8, MMA_TF32) if capability >= 80 else (),
    )


def cuda_target(capability: int) -> Target:
    return replace(
        with_ptx(DESKTOP, capability),
        dialect="cuda",
        costs=costs.launched_together(costs.DESKTOP),
        records_grids=True,
        overlaps_launches=capability >= 90,
        has_warpgroups=capability == 90,
    )


SPIRV_FEATURES = (
    "storage8",  # A buffer can be loaded and stored by single bytes,
    "storage16",  # and by pairs of them.
    "special-floats",  # The compiler can be told to keep NaN, infinities and the sign of zero,
    "subnormal-halves",  # to keep the smallest float16 numbers,
    "rounded-halves",  # and to round a float32 to the nearest float16.
)


def vulkan_target(family: Target, features: Iterable[str] = SPIRV_FEATURES) -> Target:
    """What every Vulkan driver of the family can do, if it has these features."""
    return replace(
        family,
        dialect="spirv",
        features=",".join(f"+{name}" for name in features),
        costs=costs.for_vulkan(family.costs) if family.fast_local_memory else family.costs,
        records_grids=True,
        longest_grid=1 << 15,
        has_float64_functions=False,
        has_math_library=False,
        has_fma=False,
        rounds_division=False,
        max_texels=0,
    )
