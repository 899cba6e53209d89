"""The process's worker threads, which `native/walker.ll` shares a kernel's tasks among."""

from __future__ import annotations

import ctypes
import threading

import numpy as np

from edgefuse import system
from edgefuse.errors import DeviceError
from edgefuse.locks import once
from edgefuse.native.support import POOL_WORDS, library
from edgefuse.quotas import MAX_THREADS, usable_cpus

_NEXT, _RUNS, _CORES = 1, 2, 3


class _Pool:
    """The workers that help one run at a time."""

    def __init__(self) -> None:
        words = np.zeros(POOL_WORDS + 8, np.int64)
        self.words = words[-words.ctypes.data % 64 // 8 :]
        self.address: int = self.words.ctypes.data
        self._selves = np.zeros((MAX_THREADS, 2), np.int64)
        self._library = library()
        # Workers watch this object's memory until the process is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.reset()

    def reset(self) -> None:
        self.threads = 1
        """How many can work now, the caller's included."""
        self.words[:] = 0
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self._library.address("open_pool"))(self.address)

    def grow(self, threads: int) -> None:
        while self.threads < threads:
            self._selves[self.threads] = self.address, self.threads
            own = self._selves[self.threads].ctypes.data
            if not system.start_thread(self._library.address("worker"), own):
                raise DeviceError("cannot start a worker thread: the system allows no more")
            self.threads += 1


class Walker:
    def __init__(self) -> None:
        self.walk = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(library().address("walk"))
        self._pools = [_Pool()]
        self.pool = self._pools[0].address
        self._runs = ctypes.c_int64.from_address(self.pool + 8 * _RUNS)
        self._reset()
        system.on_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._threads = threading.Lock(), 1
        del self._pools[1:]
        self._pools[0].reset()

    def provide(self, threads: int) -> None:
        """Sees to it that one more run finds a pool for this many threads."""
        if threads > self._threads or self._runs.value >= len(self._pools):
            with self._lock:
                self._grow(max(threads, self._threads))

    def _grow(self, threads: int) -> None:
        pools, cores = self._pools, usable_cpus()
        pools[0].words[_CORES] = cores
        if self._runs.value >= len(pools):
            pools.append(_Pool())
        for n, pool in enumerate(pools):
            # A run takes pool n only when n others are in progress, so it seldom gets every core.
            pool.grow(min(threads, cores // n) if n else threads)
            if n:
                pools[n - 1].words[_NEXT] = pool.address
        self._threads = threads


@once
def walker() -> Walker:
    return Walker()
