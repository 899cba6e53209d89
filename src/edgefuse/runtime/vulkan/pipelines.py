"""Builds kernels. A binary is a kernel's SPIR-V, with what the driver cached when it built that."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from edgefuse.printers.spirv import assemble
from edgefuse.program import Code
from edgefuse.runtime.vulkan import structures as S
from edgefuse.runtime.vulkan.capabilities import can_require_subgroups, fixed_subgroup_size
from edgefuse.runtime.vulkan.device import Device
from edgefuse.runtime.vulkan.hardware import COMPUTE_STAGE
from edgefuse.runtime.vulkan.native import created

_LENGTH = struct.Struct("<Q")
_FULL_SUBGROUPS = 2


class Pipeline:
    def __init__(
        self, device: Device, code: Code, words: bytes, cache: int, flags: int = 0
    ) -> None:
        self.code = code
        info = S.ShaderModuleCreateInfo(codeSize=len(words), pCode=_buffer(words))
        module = device.create("ShaderModule", info)
        try:
            stage = _stage(device, code, module)
            info = S.ComputePipelineCreateInfo(flags=flags, stage=stage, layout=device.layout)
            handle = created(
                device.calls.CreateComputePipelines, device.handle, cache, 1, info, None
            )
        finally:
            device.destroy("ShaderModule", module)
        self.handle = handle
        device.release_with(self, lambda: device.destroy("Pipeline", handle))


def _buffer(data: bytes) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(data)


def _stage(device: Device, code: Code, module: int) -> S.Structure:
    hardware, required, flags = device.hardware, None, 0
    if any(f"OpCapability {x}" in code.source for x in ("GroupNonUniform", "CooperativeMatrix")):
        size = fixed_subgroup_size(hardware)
        if can_require_subgroups(hardware):
            required = S.RequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size)
        if hardware[S.SubgroupSizeControlFeatures].computeFullSubgroups:
            flags = _FULL_SUBGROUPS * (math.prod(code.block) % size == 0)
    name = _buffer(code.name.encode())
    stage: S.Structure = S.ShaderStageCreateInfo(
        pNext=required, flags=flags, stage=COMPUTE_STAGE, module=module, pName=name
    )
    return stage


@contextmanager
def _cache(device: Device, data: bytes) -> Iterator[int]:
    """A driver ignores data that another has made."""
    info = S.PipelineCacheCreateInfo(initialDataSize=len(data), pInitialData=_buffer(data))
    cache = device.create("PipelineCache", info)
    try:
        yield cache
    finally:
        device.destroy("PipelineCache", cache)


def build(device: Device, code: Code) -> bytes:
    words, size = assemble(code.source), ctypes.c_size_t()
    with _cache(device, b"") as cache:
        kept = Pipeline(device, code, words, cache)  # A driver may forget one that is destroyed.
        device.calls.GetPipelineCacheData(device.handle, cache, ctypes.byref(size), None)
        data = ctypes.create_string_buffer(size.value)
        device.calls.GetPipelineCacheData(device.handle, cache, ctypes.byref(size), data)
        del kept
    return _LENGTH.pack(len(words)) + words + data.raw[: size.value]


def load(device: Device, binary: bytes, code: Code) -> Pipeline:
    end = _LENGTH.size + _LENGTH.unpack_from(binary)[0]
    with _cache(device, bytes(binary[end:])) as cache:
        return Pipeline(device, code, bytes(binary[_LENGTH.size : end]), cache)
