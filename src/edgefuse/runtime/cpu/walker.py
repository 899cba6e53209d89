"""The process's worker threads, which `native/walker.ll` shares a kernel's tasks among."""

from __future__ import annotations

import ctypes
import os
import threading

import numpy as np

from edgefuse.errors import DeviceError
from edgefuse.locks import once
from edgefuse.native.support import POOL_WORDS, library
from edgefuse.quotas import MAX_THREADS


class Walker:
    def __init__(self) -> None:
        self._library = library()
        self.walk = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._library.address("walk"))
        self._libc = ctypes.CDLL(None)
        self._words = np.zeros(POOL_WORDS + 8, np.int64)
        self._selves = np.zeros((MAX_THREADS, 2), np.int64)
        self.pool = self._words.ctypes.data + -self._words.ctypes.data % 64
        # Workers watch this object's memory until the process is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.threads = 1
        """How many can work now, the caller's included."""
        self._lock = threading.Lock()
        self._words[:] = 0
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self._library.address("open_pool"))(self.pool)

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
def walker() -> Walker:
    return Walker()
