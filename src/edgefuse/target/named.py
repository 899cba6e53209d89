"""Targets that can be compiled for by name, and which real devices can run the result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from edgefuse.target import gpus
from edgefuse.target.capabilities import Target
from edgefuse.target.processors import enabled, processor_target

# A processor's name lets LLVM use every instruction of that core. The features of a named target
# list all that its code may use, so that a device can be checked against the list alone.
_X86_V2 = "+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+sahf"
_X86_V3 = f"{_X86_V2},+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+movbe"
_X86_V4 = f"{_X86_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
_ARM_V8 = "+neon,+fp-armv8"
_ARM_DOT = f"{_ARM_V8},+lse,+fullfp16,+dotprod"
_ARM_UNCHECKED = "-sve,-rcpc,-rdm,-fp16fml,-bf16,-complxnum,-aes,-sha2,-sha3"
"""What the cores' names imply, and an Arm host's Target does not report."""


def _x86(name: str, cpu: str, features: str) -> Target:
    target = processor_target("x86_64-unknown-linux-gnu", cpu, features)
    return replace(target, name=name, compute_units=4)


def _arm(cpu: str, features: str, l2_bytes: int = 512 << 10) -> Target:
    target = processor_target("aarch64-unknown-linux-gnu", cpu, f"{features},{_ARM_UNCHECKED}")
    return replace(target, compute_units=4, l2_bytes=l2_bytes)


def _phone(name: str, family: Target, **changes: Any) -> Target:
    usual = replace(
        family,
        name=name,
        has_float64=False,
        has_half_arithmetic=True,
        rounds_division=False,
        max_allocation=1 << 30,
        local_memory_bytes=32 << 10,
        max_texels=1 << 16,
    )
    return replace(usual, **changes)


def _vulkan(name: str, family: Target, features: Iterable[str], **changes: Any) -> Target:
    usual = replace(
        gpus.vulkan_target(family, features),
        name=name,
        has_float64=False,
        max_allocation=1 << 30,
        local_memory_bytes=32 << 10,
    )
    return replace(usual, **changes)


_USUAL = ("storage8", "storage16", "special-floats", "rounded-halves")
_PHONE_VULKAN = {"dot4": "khr", "has_half_arithmetic": True, "max_group_shape": (256, 64, 64)}
_BEST_FIRST = (
    _x86("x86-64-v4-vnni", "x86-64-v4", f"{_X86_V4},+avx512vnni"),
    _x86("x86-64-v4", "x86-64-v4", _X86_V4),
    _x86("x86-64-v3-vnni", "x86-64-v3", f"{_X86_V3},+avxvnni"),
    _x86("x86-64-v3", "x86-64-v3", _X86_V3),
    _x86("x86-64-v2", "x86-64-v2", _X86_V2),
    _arm("neoverse-v1", f"{_ARM_DOT},+i8mm", l2_bytes=1 << 20),
    _arm("cortex-a76", _ARM_DOT),
    _arm("cortex-a55", _ARM_DOT),
    _arm("cortex-a72", _ARM_V8, l2_bytes=1 << 20),
    _arm("cortex-a53", _ARM_V8),
    _phone("mali-g610", gpus.MOBILE, dot4="arm", compute_units=4),
    _phone("mali-g52", gpus.MOBILE, dot4="arm", compute_units=2),
    _phone("adreno-6xx", gpus.ADRENO, dot4="qcom", compute_units=2, has_fma=False),
    _phone(
        "rusticl",
        gpus.MOBILE,
        has_half_arithmetic=False,
        has_fma=False,
        max_group_size=64,
        max_group_shape=(64, 64, 64),
        local_memory_bytes=16 << 10,
        max_texels=0,
    ),
    replace(
        gpus.DESKTOP,
        name="opencl-desktop",
        dot4="khr",
        compute_units=32,
        max_allocation=1 << 31,
        local_memory_bytes=64 << 10,
    ),
    replace(
        gpus.cuda_target(90),
        name="h100",
        compute_units=132,
        max_allocation=64 << 30,
        max_group_size=512,
        max_group_shape=(1024, 1024, 64),
        local_memory_bytes=227 << 10,
    ),
    _vulkan("vulkan-desktop", gpus.DESKTOP, _USUAL, dot4="khr", compute_units=16),
    _vulkan("vulkan-mali", gpus.MOBILE, _USUAL, compute_units=4, has_fma=True, **_PHONE_VULKAN),
    _vulkan("vulkan-adreno", gpus.ADRENO, _USUAL[1:], compute_units=2, **_PHONE_VULKAN),
    _vulkan("vulkan-minimal", gpus.MOBILE, (), has_int64=False, local_memory_bytes=16 << 10),
)
NAMED: Mapping[str, Target] = MappingProxyType({target.name: target for target in _BEST_FIRST})

_RELIED_ON = (
    "has_float16", "has_float64", "has_math_library", "has_fma", "rounds_division",
    "has_async_copies", "has_shuffles", "overlaps_launches", "ptx", "has_half_arithmetic",
    "max_group_size", "local_memory_bytes", "max_texels", "has_warpgroups",
)  # fmt: skip
"""Of each of these, a GPU needs at least what its kernels were compiled for."""


def runnable_on(device: Target) -> list[str]:
    """The named targets whose code is right on this real device, best first."""
    runs = _gpu_runs if device.has_work_groups else _processor_runs
    able = [x for x in _BEST_FIRST if x.dialect == device.dialect and runs(device, x)]
    # A chip with large and small cores may give the name of either, and the large ones matter.
    own = "" if device.uneven_cores else device.name.lower().partition(" ")[0]
    able.sort(key=lambda x: (-x.vector_bytes, -len(enabled(x.features)), x.name != own))
    return [x.name for x in able]


def _processor_runs(device: Target, named: Target) -> bool:
    def system(triple: str) -> list[str]:
        architecture, _vendor, *rest = triple.split("-")
        return [architecture, *rest]

    has_features = enabled(named.features) <= enabled(device.features)
    return has_features and system(named.triple) == system(device.triple)


def _gpu_runs(device: Target, named: Target) -> bool:
    in_step = named.has_shuffles or named.has_tensor_cores
    return (
        named.costs.family == device.costs.family
        and all(getattr(named, name) <= getattr(device, name) for name in _RELIED_ON)
        and all(a <= b for a, b in zip(named.max_group_shape, device.max_group_shape, strict=True))
        and named.has_int64 == device.has_int64
        and enabled(named.features) <= enabled(device.features)
        and named.dot4 in ("", device.dot4)
        and set(named.matrix_shapes) <= set(device.matrix_shapes)
        and (named.subgroup_size == device.subgroup_size or not in_step)
    )
