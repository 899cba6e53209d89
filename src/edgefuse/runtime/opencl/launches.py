"""Launches whose arguments are set beforehand: each call has a kernel object of its own."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from edgefuse.dtypes import F16, F32, I32, DType
from edgefuse.program import Code
from edgefuse.runtime.launches import Launches, Play
from edgefuse.runtime.memory import Address
from edgefuse.runtime.opencl.memory import OpenCLMemory, handle_of
from edgefuse.runtime.opencl.native import check, create_kernel, library

if TYPE_CHECKING:
    from edgefuse.runtime.opencl.driver import OpenCLDriver

_Extents = ctypes.c_size_t * 3
_CHANNELS = {
    F16: cl.channel_type.HALF_FLOAT,
    F32: cl.channel_type.FLOAT,
    I32: cl.channel_type.SIGNED_INT32,
}


@dataclass(frozen=True)
class Kernel:
    code: Code
    program: cl.Program


class OpenCLLaunches(Launches):
    def __init__(self, driver: OpenCLDriver, kernels: Sequence[Kernel]) -> None:
        self._driver, self._kernels = driver, kernels
        self._offset = ctypes.c_uint64 if driver.target.has_int64 else ctypes.c_uint32
        self._images: dict[Address, cl.Image] = {}
        self._items = [_Extents() for _ in kernels]
        """The global size of each call."""
        self._handles: list[ctypes.c_void_p] = []
        weakref.finalize(self, _release, driver, self._handles).atexit = False
        for kernel in kernels:
            self._handles.append(create_kernel(kernel.program, kernel.code.name))

    def bind(self, number: int, buffers: Sequence[Address]) -> None:
        values: list[Any] = []
        images = dict(self._kernels[number].code.images)
        for n, address in enumerate(buffers):
            if n in images:
                values.append(ctypes.c_void_p(self._image(address, images[n]).int_ptr))
            else:
                values += [ctypes.c_void_p(handle_of(address)), self._offset(address.offset)]
        for position, value in enumerate(values):
            argument = (position, ctypes.sizeof(value), ctypes.byref(value))
            check(library.clSetKernelArg(self._handles[number], *argument), "clSetKernelArg")

    def set_grid(self, number: int, grid: Sequence[int]) -> None:
        sizes = zip(grid, (*self._kernels[number].code.block, 1, 1), strict=False)
        self._items[number][:] = [groups * items for groups, items in sizes]

    def _image(self, address: Address, dtype: DType) -> cl.Image:
        """A constant's own memory, as texels of four elements."""
        memory = address.memory
        assert isinstance(memory, OpenCLMemory) and not address.offset
        if address not in self._images:
            form = cl.ImageFormat(cl.channel_order.RGBA, _CHANNELS[dtype])
            shape = (memory.nbytes // (4 * dtype.itemsize),)
            self._images[address] = cl.create_image(
                memory.buffer.context, cl.mem_flags.READ_ONLY, form, shape, buffer=memory.buffer
            )
        return self._images[address]

    def _launch(self, queue: ctypes.c_void_p, number: int, event: Any = None) -> tuple[Any, ...]:
        """The arguments of `clEnqueueNDRangeKernel`."""
        block = _Extents(*(*self._kernels[number].code.block, 1, 1)[:3])
        return queue, self._handles[number], 3, None, self._items[number], block, 0, None, event

    def batch(self, numbers: Sequence[int]) -> Play:
        driver, queue = self._driver, ctypes.c_void_p()
        launches = [self._launch(queue, number) for number in numbers]
        enqueue = library.clEnqueueNDRangeKernel

        def play() -> None:
            queue.value = driver.queue.int_ptr
            for launch in launches:
                if status := enqueue(*launch):
                    check(status, "clEnqueueNDRangeKernel")

        return play

    def time(self, numbers: Sequence[int]) -> list[float]:
        self._driver.finish()
        timed = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._driver.queue.context, self._driver.device, timed)
        events = []
        for number in numbers:
            event = ctypes.c_void_p()
            launch = self._launch(ctypes.c_void_p(queue.int_ptr), number, ctypes.byref(event))
            check(library.clEnqueueNDRangeKernel(*launch), "clEnqueueNDRangeKernel")
            events.append(cl.Event.from_int_ptr(event.value or 0, retain=False))
        queue.finish()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]


def _release(driver: OpenCLDriver, kernels: list[ctypes.c_void_p]) -> None:
    if not driver.is_forked:
        for kernel in kernels:
            library.clReleaseKernel(kernel)
