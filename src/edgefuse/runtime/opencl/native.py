"""The few OpenCL calls that each run makes.

pyopencl gives every command an event, which costs a fifth of a launch, and generates Python code
for each kernel object. These go straight to the loader that pyopencl is linked with.
"""

from __future__ import annotations

import ctypes
import os

import pyopencl as cl

from edgefuse.errors import DeviceError

_LOADER = "OpenCL" if os.name == "nt" else cl._cl.__file__
library = ctypes.CDLL(_LOADER)
# A launch keeps the GIL. Beside a busy thread, getting that back would take 5 ms for each kernel.
vars(library)["clEnqueueNDRangeKernel"] = ctypes.PyDLL(_LOADER).clEnqueueNDRangeKernel
library.clCreateKernel.restype = ctypes.c_void_p
_pointer, _size, _uint = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint
for _copy in (library.clEnqueueReadBuffer, library.clEnqueueWriteBuffer):
    _copy.argtypes = [_pointer, _pointer, _uint, _size, _size, _pointer, _uint, _pointer, _pointer]
library.clSetKernelArg.argtypes = [_pointer, _uint, _size, _pointer]


def check(status: int, call: str) -> None:
    if status:
        names = [name for name, code in vars(cl.status_code).items() if code == status]
        raise DeviceError(f"{call} failed: {names[0] if names else status}")


def create_kernel(program: cl.Program, name: str) -> ctypes.c_void_p:
    status = ctypes.c_int()
    kernel = library.clCreateKernel(_pointer(program.int_ptr), name.encode(), ctypes.byref(status))
    check(status.value, "clCreateKernel")
    return _pointer(kernel)


def group_limit(program: cl.Program, name: str, device: cl.Device) -> int:
    """The most work-items that a group of this kernel may have."""
    kernel, limit = create_kernel(program, name), _size()
    query = (_pointer(device.int_ptr), int(cl.kernel_work_group_info.WORK_GROUP_SIZE))
    answer = (_size(ctypes.sizeof(limit)), ctypes.byref(limit), None)
    status = library.clGetKernelWorkGroupInfo(kernel, *query, *answer)
    library.clReleaseKernel(kernel)
    check(status, "clGetKernelWorkGroupInfo")
    return limit.value
