"""One CUDA device, used through its primary context, which PyTorch and CuPy use too."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.host import address_of
from edgefuse.program import Code, link
from edgefuse.runtime.cuda import versions
from edgefuse.runtime.cuda.compiler import compile_source, nvrtc_version
from edgefuse.runtime.cuda.launches import CudaLaunches, Kernel
from edgefuse.runtime.cuda.memory import CudaMemory, pointer_of
from edgefuse.runtime.cuda.native import STREAM, api, call
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.launches import Launches, Uses
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.queued import QueuedDriver
from edgefuse.target.gpus import NVIDIA, cuda_target

_MOST_LOCAL_BYTES = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def find_drivers() -> list[Driver]:
    try:
        call(api.cuInit, 0)
    except RuntimeError:
        versions.require_recent(versions.driver_version())
        raise DeviceError(
            "there is no CUDA device: NVIDIA's driver (libcuda) is not installed, or not passed "
            "into this container."
        ) from None
    except DeviceError as error:
        raise DeviceError(f"there is no CUDA device: {error}") from None
    versions.require_match(call(api.cuDriverGetVersion), nvrtc_version())
    found = [CudaDriver(ordinal) for ordinal in range(call(api.cuDeviceGetCount))]
    if not found:
        raise DeviceError("there is no CUDA device. Check CUDA_VISIBLE_DEVICES.")
    return sorted(found, key=lambda driver: -driver.target.compute_units)


class _Current:
    """Within it, the context is this thread's."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        call(api.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        api.cuCtxPopCurrent()


class CudaDriver(QueuedDriver):
    backend = "cuda"
    kind = "gpu"
    vendor = NVIDIA

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal, self.device = ordinal, call(api.cuDeviceGet, ordinal)
        self.name = call(api.cuDeviceGetName, 256, self.device).partition(b"\0")[0].decode()
        read = self._attribute
        capability = 10 * read("COMPUTE_CAPABILITY_MAJOR") + read("COMPUTE_CAPABILITY_MINOR")
        major, minor = nvrtc_version()
        self.target = replace(
            cuda_target(capability),
            name=self.name,
            version=f"driver {call(api.cuDriverGetVersion)}; NVRTC {major}.{minor}",
            max_allocation=call(api.cuDeviceTotalMem, self.device),
            compute_units=read("MULTIPROCESSOR_COUNT"),
            max_group_size=min(read("MAX_THREADS_PER_BLOCK"), 512),
            max_group_shape=(
                read("MAX_BLOCK_DIM_X"),
                read("MAX_BLOCK_DIM_Y"),
                read("MAX_BLOCK_DIM_Z"),
            ),
            local_memory_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def _attribute(self, name: str) -> int:
        key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(api.cuDeviceGetAttribute, key, self.device))

    @cached_property
    def context(self) -> Any:
        return call(api.cuDevicePrimaryCtxRetain, self.device)

    def calling(self) -> AbstractContextManager[None]:
        self.refuse_after_fork()
        return self._current

    @cached_property
    def _current(self) -> _Current:
        return _Current(self.context)

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Calls `release(handle)` once the last reference to `owner` has gone."""

        def finalize() -> None:
            # After a fork or the loss of the device there is nothing left to release.
            with suppress(DeviceError), self.calling():
                release(handle)

        weakref.finalize(owner, finalize).atexit = False

    def allocate(self, nbytes: int) -> Memory:
        with self.calling():
            pointer = call(api.cuMemAlloc, max(nbytes, 1))
        memory = CudaMemory(self, int(pointer), nbytes)
        self.release_with(memory, api.cuMemFree, pointer)
        return memory

    def staging(self, nbytes: int) -> Array:
        pointer = call(api.cuMemHostAlloc, nbytes, 0)
        block = (ctypes.c_ubyte * nbytes).from_address(int(pointer))
        self.release_with(block, api.cuMemFreeHost, pointer)
        return np.frombuffer(memoryview(block), np.uint8)

    def send(self, source: Array, destination: Address) -> None:
        if source.nbytes:
            places = (pointer_of(destination), address_of(source))
            call(api.cuMemcpyHtoDAsync, *places, source.nbytes, STREAM)

    def fetch(self, source: Address, destination: Array) -> None:
        if destination.nbytes:
            places = (address_of(destination), pointer_of(source))
            call(api.cuMemcpyDtoHAsync, *places, destination.nbytes, STREAM)

    def flush(self) -> None:
        """CUDA starts each command as it is queued."""

    def finish(self) -> None:
        call(api.cuStreamSynchronize, STREAM)

    def compile(self, codes: tuple[Code, ...]) -> bytes:
        return compile_source(link(codes), self.target.ptx)

    def load(self, binaries: Sequence[bytes], codes: tuple[Code, ...]) -> Sequence[Kernel]:
        kernels = []
        with self.calling():
            for binary, code in zip(binaries, codes, strict=True):
                module = call(api.cuModuleLoadData, bytes(binary))
                function = call(api.cuModuleGetFunction, module, code.name.encode())
                if code.local_bytes:
                    call(api.cuFuncSetAttribute, function, _MOST_LOCAL_BYTES, code.local_bytes)
                needs = function, math.prod(code.block), code.local_bytes
                resident = call(api.cuOccupancyMaxActiveBlocksPerMultiprocessor, *needs)
                kernels.append(Kernel(code, function, self.target.compute_units, max(resident, 1)))
                self.release_with(kernels[-1], api.cuModuleUnload, module)
        return kernels

    def launches(self, kernels: Sequence[Kernel], uses: Uses = ()) -> Launches:
        return CudaLaunches(kernels, self.release_with, self.target.overlaps_launches)
