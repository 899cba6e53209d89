"""The process's worker threads, and the tables of steps that `walker.ll` runs on them.

A step is five 64-bit words:

| Operation | Then                                                                  |
|-----------|-----------------------------------------------------------------------|
| END       |                                                                       |
| PATCH     | where a port's address is, and the argument to copy it to             |
| CALL      | the kernel, its arguments, its tasks, nanoseconds spent               |
| TEST      | the loop's count, its condition, the step after it, rounds begun      |
| BACK      | nothing, nothing, the loop's TEST, rounds ended                       |
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from functools import cache
from importlib.resources import files

import numpy as np

from edgefuse.errors import DeviceError
from edgefuse.runtime.cpu.jit import Library, generate, host_target
from edgefuse.runtime.quotas import MAX_THREADS
from edgefuse.runtime.turns import once

END, PATCH, CALL, TEST, BACK = range(5)
STEP_WORDS = 5
_MAX_TASKS = 2048
_MUTEX, _CONDITION, _CLAIMS = 32, 48, 64


@cache
def machine_code() -> bytes:
    target = host_target()
    relax = "llvm.x86.sse2.pause()" if target.has_feature("sse2") else "llvm.donothing()"
    source = files(__package__).joinpath("walker.ll").read_text(encoding="utf-8")
    source = source.replace("  RELAX", f"  call void @{relax}")
    source = source.replace("MONOTONIC", str(time.CLOCK_MONOTONIC)) + f"declare void @{relax}"
    return generate(source, target)


class Walker:
    def __init__(self, binary: bytes) -> None:
        self._library = Library(binary)
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self.walk = ctypes.CFUNCTYPE(pointer, pointer, pointer, word, word)(
            self._library.address("walk")
        )
        self._libc = ctypes.CDLL(None)
        self._words = np.zeros(_CLAIMS + 8 * _MAX_TASKS + 8, np.int64)
        self._selves = np.zeros((MAX_THREADS, 2), np.int64)
        self.pool = self._words.ctypes.data + -self._words.ctypes.data % 64
        # Workers run this object's code and watch its memory until the process is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.threads = 1
        """How many can work now, the caller's included."""
        self._lock = threading.Lock()
        self._words[:] = 0
        self._libc.pthread_mutex_init(ctypes.c_void_p(self.pool + 8 * _MUTEX), None)
        self._libc.pthread_cond_init(ctypes.c_void_p(self.pool + 8 * _CONDITION), None)

    def grow(self, threads: int) -> None:
        with self._lock:
            while self.threads < threads:
                self._selves[self.threads] = self.pool, self.threads
                start = ctypes.c_void_p(self._library.address("worker"))
                own = ctypes.c_void_p(self._selves[self.threads].ctypes.data)
                code = self._libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, start, own)
                if code:
                    raise DeviceError(f"cannot start a worker thread: {os.strerror(code)}")
                self.threads += 1


@once
def walker(binary: bytes) -> Walker:
    """`binary` is what `machine_code` gave, in this process or an earlier one."""
    return Walker(binary)
