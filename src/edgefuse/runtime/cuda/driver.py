"""One CUDA device, used through its primary context, which PyTorch and CuPy use too."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.program import Code, link
from edgefuse.runtime.cuda.compiler import compile_source, nvrtc_version
from edgefuse.runtime.cuda.launches import CudaLaunches
from edgefuse.runtime.cuda.memory import CudaMemory, pointer_of
from edgefuse.runtime.cuda.native import STREAM, api, call
from edgefuse.runtime.driver import Address, Call, Driver, Memory
from edgefuse.runtime.host import address_of
from edgefuse.runtime.launches import Launches
from edgefuse.runtime.queued import QueuedDriver
from edgefuse.target.gpus import cuda_target

_KERNELS_PER_UNIT = 4
"""NVRTC works on one thread, so a program is compiled as several units at once."""


def find_drivers() -> list[Driver]:
    try:
        call(api.cuInit, 0)
    except RuntimeError:
        raise DeviceError(
            "there is no CUDA device: NVIDIA's driver (libcuda) is not installed, or not passed "
            "into this container."
        ) from None
    except DeviceError as error:
        raise DeviceError(f"there is no CUDA device: {error}") from None
    found = [CudaDriver(ordinal) for ordinal in range(call(api.cuDeviceGetCount))]
    if not found:
        raise DeviceError("there is no CUDA device. Check CUDA_VISIBLE_DEVICES.")
    return sorted(found, key=lambda driver: -driver.target.compute_units)


@dataclass(frozen=True, eq=False)
class Module:
    codes: tuple[Code, ...]
    functions: list[Any] = field(default_factory=list)


def _units(codes: tuple[Code, ...]) -> list[tuple[Code, ...]]:
    return [codes[n : n + _KERNELS_PER_UNIT] for n in range(0, len(codes), _KERNELS_PER_UNIT)]


class CudaDriver(QueuedDriver):
    backend = "cuda"
    kind = "gpu"

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal, self.device = ordinal, call(api.cuDeviceGet, ordinal)
        self.name = call(api.cuDeviceGetName, 256, self.device).partition(b"\0")[0].decode()
        read = self._attribute
        capability = 10 * read("COMPUTE_CAPABILITY_MAJOR") + read("COMPUTE_CAPABILITY_MINOR")
        self.target = replace(
            cuda_target(capability),
            name=self.name,
            version=f"driver {call(api.cuDriverGetVersion)}; NVRTC {nvrtc_version()}",
            max_allocation=call(api.cuDeviceTotalMem, self.device),
            compute_units=read("MULTIPROCESSOR_COUNT"),
            max_group_size=min(read("MAX_THREADS_PER_BLOCK"), 512),
            max_group_shape=(
                read("MAX_BLOCK_DIM_X"),
                read("MAX_BLOCK_DIM_Y"),
                read("MAX_BLOCK_DIM_Z"),
            ),
            local_memory_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK"),
        )

    def _attribute(self, name: str) -> int:
        key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(api.cuDeviceGetAttribute, key, self.device))

    @cached_property
    def context(self) -> Any:
        return call(api.cuDevicePrimaryCtxRetain, self.device)

    @contextmanager
    def session(self) -> Iterator[None]:
        self.refuse_after_fork()
        call(api.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            api.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Calls `release(handle)` once the last reference to `owner` has gone."""

        def finalize() -> None:
            # After a fork or the loss of the device there is nothing left to release.
            with suppress(DeviceError), self.session():
                release(handle)

        weakref.finalize(owner, finalize).atexit = False

    def allocate(self, nbytes: int) -> Memory:
        with self.session():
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

    def finish(self) -> None:
        call(api.cuStreamSynchronize, STREAM)

    def compile(self, codes: tuple[Code, ...]) -> bytes:
        """The units' machine code, each after its length."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            sources = map(link, _units(codes))
            images = list(pool.map(lambda text: compile_source(text, self.target.ptx), sources))
        return b"".join(len(image).to_bytes(8, "little") + image for image in images)

    def load(self, binary: bytes, codes: tuple[Code, ...]) -> Module:
        module, start = Module(codes), 0
        with self.session():
            for unit in _units(codes):
                end = start + 8 + int.from_bytes(binary[start : start + 8], "little")
                handle = call(api.cuModuleLoadData, bytes(binary[start + 8 : end]))
                self.release_with(module, api.cuModuleUnload, handle)
                for code in unit:
                    module.functions.append(
                        call(api.cuModuleGetFunction, handle, code.name.encode())
                    )
                start = end
        return module

    def launches(self, module: Module, calls: Sequence[Call]) -> Launches:
        return CudaLaunches(self, module, calls)
