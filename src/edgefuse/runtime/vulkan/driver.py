"""One Vulkan device."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError
from edgefuse.locks import once
from edgefuse.program import Code
from edgefuse.quotas import usable_cpus
from edgefuse.runtime.launches import Launches, Uses
from edgefuse.runtime.memory import Address
from edgefuse.runtime.queued import QueuedDriver
from edgefuse.runtime.vulkan import pipelines
from edgefuse.runtime.vulkan.capabilities import listed_matrices, target_of
from edgefuse.runtime.vulkan.device import Device
from edgefuse.runtime.vulkan.hardware import DEVICE_LOCAL, PROCESSOR, Hardware
from edgefuse.runtime.vulkan.launches import VulkanLaunches
from edgefuse.runtime.vulkan.matrices import multiplies_as_expected
from edgefuse.runtime.vulkan.memory import FOR_HOST, Allocator, VulkanMemory
from edgefuse.runtime.vulkan.stream import Stream
from edgefuse.target import Target


class _Opened(NamedTuple):
    device: Device
    for_kernels: Allocator
    for_host: Allocator


class VulkanDriver(QueuedDriver):
    backend = "vulkan"

    def __init__(self, hardware: Hardware) -> None:
        """The device is opened at first use."""
        super().__init__()
        self.hardware, self.name = hardware, hardware.name
        self.vendor = hardware.properties.vendorID
        self.kind = "cpu" if hardware.properties.deviceType == PROCESSOR else "gpu"
        self._open_once, self._threads = once(self._open), threading.local()

    @cached_property
    def target(self) -> Target:  # type: ignore[override]
        """To try a device's matrix instructions opens it."""
        plain, trier = target_of(self.hardware), copy(self)
        trier.target = plain
        shapes = [x for x in listed_matrices(self.hardware) if multiplies_as_expected(trier, x)]
        return replace(plain, matrix_shapes=tuple(shapes))

    def _open(self) -> _Opened:
        device = Device(self.hardware)
        # An integrated GPU may call only a small part of the memory its own.
        wanted = (DEVICE_LOCAL, *[0] * self.hardware.shares_host_memory)
        return _Opened(device, Allocator(self, device, wanted), Allocator(self, device, FOR_HOST))

    @cached_property
    def _opened(self) -> _Opened:
        return self._open_once()

    @property
    def device(self) -> Device:
        return self._opened.device

    @property
    def stream(self) -> Stream:
        """This thread's. Memory passes between threads only once a stream has finished with it."""
        stream: Stream | None = getattr(self._threads, "stream", None)
        if stream is None:
            stream = self._threads.stream = Stream(self.device, self._opened.for_host)
        return stream

    def calling(self) -> AbstractContextManager[None]:
        self.refuse_after_fork()
        return nullcontext()

    def allocate(self, nbytes: int, for_host: bool = False) -> VulkanMemory:
        self.refuse_if_too_long(nbytes)
        with self.calling():
            return (self._opened.for_host if for_host else self._opened.for_kernels)(nbytes)

    def staging(self, nbytes: int) -> Array:
        return self.allocate(nbytes, for_host=True).on_host()

    def send(self, source: Array, destination: Address) -> None:
        self.stream.send(source, destination)

    def fetch(self, source: Address, destination: Array) -> None:
        self.stream.fetch(source, destination)

    def flush(self) -> None:
        self.stream.flush()

    def finish(self) -> None:
        self.stream.finish()

    def compile(self, codes: tuple[Code, ...]) -> bytes:
        (code,) = codes
        with self.calling():
            try:
                return pipelines.build(self.device, code)
            except DeviceError as error:
                raise DeviceError(f"{self.name} cannot build {code.name}: {error}") from None

    def load(self, binaries: Sequence[bytes], codes: tuple[Code, ...]) -> list[pipelines.Pipeline]:
        with self.calling(), ThreadPoolExecutor(usable_cpus(), "edgefuse-build") as threads:
            return list(threads.map(partial(pipelines.load, self.device), binaries, codes))

    def launches(self, kernels: Sequence[pipelines.Pipeline], uses: Uses = ()) -> Launches:
        return VulkanLaunches(self, kernels, uses)
