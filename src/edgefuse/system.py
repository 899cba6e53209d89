"""What Linux, macOS and Windows do differently: forks, threads, files, mappings and processes.

The locks and the clock of native code are in `native/posix.ll` and `native/windows.ll`. This module
imports no other of edgefuse's, so that a child process can use it alone.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO, NoReturn

_NO_THREAD = ctypes.c_ulong(-1).value


def start_thread(function: int, argument: int) -> bool:
    """Runs a native function on a thread that Python knows nothing of. False if it cannot."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
    start = prototype(("PyThread_start_new_thread", ctypes.pythonapi))
    return bool(start(function, argument) != _NO_THREAD)


def allowed_cpus() -> int:
    """The processors that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


if sys.platform == "win32":
    import _winapi
    import msvcrt
    import shutil
    import subprocess

    CUDA_DRIVER = "nvcuda.dll"
    VULKAN_LOADER = "vulkan-1.dll"
    PIPE_CLOSED = errno.EINVAL
    """What a write to a pipe with no reader fails with."""
    _SHARE_ALL = 7
    _FIRST_FAULT = 0xC0000000
    _EXTENDED_LIMITS, _LIMIT_TIME, _LIMIT_MEMORY = 9, 0x2, 0x100
    _seeking = threading.Lock()

    def on_fork(**handlers: Callable[[], object]) -> None:
        """Windows has no fork."""

    def open_to_keep(path: str | os.PathLike[str]) -> BinaryIO:
        """Opens a file for reading, and lets others change, rename or remove it meanwhile."""
        try:
            handle = _winapi.CreateFile(
                os.fsdecode(path), _winapi.GENERIC_READ, _SHARE_ALL, 0, _winapi.OPEN_EXISTING, 0, 0
            )
        except PermissionError:
            if os.path.isdir(path):
                raise IsADirectoryError(0, "Is a directory") from None
            raise
        return open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")

    def read_at(fd: int, nbytes: int, offset: int) -> bytes:
        with _seeking:
            before = os.lseek(fd, 0, os.SEEK_CUR)
            try:
                os.lseek(fd, offset, os.SEEK_SET)
                return os.read(fd, nbytes)
            finally:
                os.lseek(fd, before, os.SEEK_SET)

    def is_private(status: os.stat_result) -> bool:
        """Access is by lists that a file inherits from its folder, and a status has none of it."""
        return True

    def can_write(fd: int) -> bool:
        raise OSError("Windows has no dma-buf, and shares no memory by file descriptors")

    def drop_pages(mapped: mmap.mmap) -> None:
        """Windows takes a file's pages back when it needs them."""

    def trim_heap() -> None:
        """Its heap gives large blocks back as they are freed."""

    def crash_of(status: int) -> str | None:
        return f"exception {status:#x}" if status >= _FIRST_FAULT else None

    def limit_process(seconds: int, nbytes: int) -> None:
        kernel32, size = ctypes.WinDLL("kernel32"), ctypes.c_size_t
        kernel32.CreateJobObjectW.restype = size
        job, this_process = size(kernel32.CreateJobObjectW(None, None)), size(-1)
        words = (ctypes.c_int64 * 18)()  # A JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
        words[0], words[2], words[14] = seconds * 10**7, _LIMIT_TIME | _LIMIT_MEMORY, nbytes
        kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, words, ctypes.sizeof(words))
        kernel32.AssignProcessToJobObject(job, this_process)

    def become(words: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        """A process cannot be replaced, so it waits. Ctrl-C reaches the command by itself."""
        program = shutil.which(words[0]) or words[0]
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(ctypes.c_int32(subprocess.call([program, *words[1:]], env=environment)).value)

else:
    import fcntl
    import resource

    CUDA_DRIVER = "libcuda.so.1"
    VULKAN_LOADER = "libvulkan.1.dylib" if sys.platform == "darwin" else "libvulkan.so.1"
    PIPE_CLOSED = errno.EPIPE
    _CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)

    on_fork = os.register_at_fork
    read_at = os.pread

    def open_to_keep(path: str | os.PathLike[str]) -> BinaryIO:
        """Opens a file for reading, and lets others change, rename or remove it meanwhile."""
        return open(path, "rb")

    def is_private(status: os.stat_result) -> bool:
        """Whether no other user can have written the file."""
        is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return status.st_uid in (0, os.geteuid()) and not is_shared

    def can_write(fd: int) -> bool:
        return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR

    def drop_pages(mapped: mmap.mmap) -> None:
        """Stops counting what has been read of a file as this process's memory."""
        mapped.madvise(mmap.MADV_DONTNEED)

    def trim_heap() -> None:
        """Has glibc give the system what it would keep for later."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def crash_of(status: int) -> str | None:
        """The fault that ended a child with this status. None for any other end, such as a kill."""
        return signal.Signals(-status).name if -status in _CRASHES else None

    def limit_process(seconds: int, nbytes: int) -> None:
        """Of processor time and of memory, for this process."""
        for kind, limit in ((resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, nbytes)):
            with suppress(ValueError):  # The limit is lower already, or macOS refuses it.
                resource.setrlimit(kind, (limit, limit))

    def become(words: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        """This process turns into a command, which so has its streams, signals and exit status."""
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(words[0], list(words), environment)
