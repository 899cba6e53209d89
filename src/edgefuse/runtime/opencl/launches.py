"""Launches whose arguments are set beforehand: each call has a kernel object of its own."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from edgefuse.dtypes import F16, F32, I32, DType
from edgefuse.runtime.driver import Address, Call
from edgefuse.runtime.launches import Launches, Play
from edgefuse.runtime.opencl.memory import OpenCLMemory, handle_of
from edgefuse.runtime.opencl.native import check, create_kernel, library
from edgefuse.runtime.queued import QueuedDriver

if TYPE_CHECKING:
    from edgefuse.runtime.opencl.driver import Module, OpenCLDriver

_Extents = ctypes.c_size_t * 3
_CHANNELS = {
    F16: cl.channel_type.HALF_FLOAT,
    F32: cl.channel_type.FLOAT,
    I32: cl.channel_type.SIGNED_INT32,
}


class OpenCLLaunches(Launches):
    def __init__(self, driver: OpenCLDriver, module: Module, calls: Sequence[Call]) -> None:
        self._queue, self._module, self._calls = driver.queue, module, calls
        self._images: dict[Address, cl.Image] = {}
        self._kernels: list[ctypes.c_void_p] = []
        weakref.finalize(self, _release, driver, self._kernels).atexit = False
        for call in calls:
            assert module.program is not None
            self._kernels.append(create_kernel(module.program, module.codes[call.code].name))

    def bind(self, number: int, buffers: Sequence[Address]) -> None:
        call = self._calls[number]
        values: list[Any] = []
        images = dict(self._module.codes[call.code].images)
        for n, address in enumerate(buffers):
            if n in images:
                values.append(ctypes.c_void_p(self._image(address, images[n]).int_ptr))
            else:
                values += [ctypes.c_void_p(handle_of(address)), ctypes.c_uint64(address.offset)]
        values += map(
            ctypes.c_int64 if self._module.codes[call.code].wide else ctypes.c_int32, call.symbols
        )
        for position, value in enumerate(values):
            argument = (position, ctypes.sizeof(value), ctypes.byref(value))
            check(library.clSetKernelArg(self._kernels[number], *argument), "clSetKernelArg")

    def _image(self, address: Address, dtype: DType) -> cl.Image:
        """A constant's own memory, as texels of four elements."""
        memory = address.memory
        assert isinstance(memory, OpenCLMemory) and not address.offset
        if address not in self._images:
            form = cl.ImageFormat(cl.channel_order.RGBA, _CHANNELS[dtype])
            shape = (memory.nbytes // (4 * dtype.itemsize),)
            self._images[address] = cl.create_image(
                self._queue.context, cl.mem_flags.READ_ONLY, form, shape, buffer=memory.buffer
            )
        return self._images[address]

    def _launch(self, queue: cl.CommandQueue, number: int, event: Any = None) -> tuple[Any, ...]:
        """The arguments of `clEnqueueNDRangeKernel`."""
        call = self._calls[number]
        block, grid = (*self._module.codes[call.code].block, 1, 1)[:3], (*call.grid, 1, 1)[:3]
        items = _Extents(*[groups * size for groups, size in zip(grid, block, strict=True)])
        handle = ctypes.c_void_p(queue.int_ptr)
        return handle, self._kernels[number], 3, None, items, _Extents(*block), 0, None, event

    def batch(self, numbers: Sequence[int]) -> Play:
        launches = [self._launch(self._queue, number) for number in numbers]
        enqueue = library.clEnqueueNDRangeKernel

        def play() -> None:
            for launch in launches:
                if status := enqueue(*launch):
                    check(status, "clEnqueueNDRangeKernel")

        return play

    def time(self, numbers: Sequence[int]) -> list[float]:
        self._queue.finish()
        timed = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._queue.context, self._queue.device, timed)
        events = []
        for number in numbers:
            event = ctypes.c_void_p()
            launch = self._launch(queue, number, ctypes.byref(event))
            check(library.clEnqueueNDRangeKernel(*launch), "clEnqueueNDRangeKernel")
            events.append(cl.Event.from_int_ptr(event.value or 0, retain=False))
        queue.finish()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]


def _release(driver: QueuedDriver, kernels: list[ctypes.c_void_p]) -> None:
    if not driver.is_forked:
        for kernel in kernels:
            library.clReleaseKernel(kernel)
