"""Devices and kinds of memory, as ONNX Runtime names them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import edgefuse as ef
from edgefuse.compat._errors import RunError


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtDeviceVendorId(IntEnum):
    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


def device_for(device_type: str, device_id: int = 0) -> ef.Device | None:
    """None for the host. "opencl" and "vulkan" are types that only edgefuse has."""
    backend = "cuda" if device_type == "gpu" else device_type
    if backend == "cpu":
        return None
    if backend not in ("cuda", "opencl", "vulkan"):
        raise RunError(f'there is no device type "{backend}", only cpu, cuda, opencl and vulkan')
    try:
        return ef.device(f"{backend}:{device_id or 0}")
    except ef.Error as error:
        raise RunError(str(error)) from error


@dataclass(frozen=True)
class OrtDevice:
    _type: str
    _id: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(ort_device_name, device_id)

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return int(self._type != "cpu")

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NVIDIA if self._type == "cuda" else OrtDeviceVendorId.NONE

    def device_mem_type(self) -> OrtDeviceMemoryType:
        return OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = OrtDeviceVendorId.NONE


class OrtArenaCfg:
    """Kept, with no effect: edgefuse plans its arena when it compiles."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        in_order = (
            "max_mem", "arena_extend_strategy", "initial_chunk_size_bytes",
            "max_dead_bytes_per_chunk",
        )  # fmt: skip
        first = settings[0] if settings else {}
        given = first if isinstance(first, Mapping) else dict(zip(in_order, settings, strict=True))
        for name, value in given.items():
            if not hasattr(self, name):
                raise RunError(f'OrtArenaCfg has no option "{name}"')
            setattr(self, name, value)
