"""Builds each OpenCL C file that it is given, and prints a line after each.

It runs on the Python of an unpacked Mesa, so it uses only the standard library.
"""

import ctypes
import sys
from pathlib import Path

OPTIONS = "-cl-std=CL1.2 -w"
END_OF_KERNEL = "== built =="
_ALL_DEVICES, _BUILD_LOG = 0xFFFFFFFF, 0x1183


def main(paths):
    opencl, handle = ctypes.CDLL("libOpenCL.so.1"), ctypes.c_void_p
    for name in ("clCreateContext", "clCreateProgramWithSource"):
        getattr(opencl, name).restype = handle
    platforms, devices = (handle * 1)(), (handle * 1)()
    opencl.clGetPlatformIDs(1, platforms, None)
    if opencl.clGetDeviceIDs(handle(platforms[0]), ctypes.c_uint64(_ALL_DEVICES), 1, devices, None):
        sys.exit("Mesa offers no device")
    context = handle(opencl.clCreateContext(None, 1, devices, None, None, None))
    for path in paths:
        sources = (ctypes.c_char_p * 1)(Path(path).read_bytes())
        program = handle(opencl.clCreateProgramWithSource(context, 1, sources, None, None))
        failed = opencl.clBuildProgram(program, 1, devices, OPTIONS.encode(), None, None)
        log = ctypes.create_string_buffer(1 << 16)
        room = ctypes.c_size_t(len(log))
        opencl.clGetProgramBuildInfo(program, handle(devices[0]), _BUILD_LOG, room, log, None)
        ctypes.CDLL(None).fflush(None)
        verdict = f"\nbuild failed: {log.value.decode()}" if failed else ""
        print(f"{verdict}\n{END_OF_KERNEL}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
