"""Linux's dma-bufs: memory that a camera, a decoder or a GPU shares by descriptor."""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SYNC, _READ, _WRITE, _END = 0x40086200, 1, 2, 4
"""From linux/dma-buf.h."""


def is_dma_buf(fd: int) -> bool:
    try:
        return "\nexp_name:" in Path(f"/proc/self/fdinfo/{fd}").read_text(encoding="latin-1")
    except OSError:
        return False


class DmaBuf:
    """The processor's caches agree with such memory only between a `begin` and an `end`."""

    def __init__(self, fd: int) -> None:
        self._fd = os.dup(fd)
        weakref.finalize(self, os.close, self._fd)

    def begin(self, writing: bool) -> None:
        self._synchronize(_READ | _WRITE * writing)

    def end(self, writing: bool) -> None:
        self._synchronize(_READ | _WRITE * writing | _END)

    @contextmanager
    def used(self, writing: bool) -> Iterator[None]:
        self.begin(writing)
        try:
            yield
        finally:
            self.end(writing)

    def _synchronize(self, flags: int) -> None:
        import fcntl

        with suppress(OSError):  # Old kernels lack the call.
            while True:  # It waits for the other device, and a signal may cut that short.
                with suppress(InterruptedError, BlockingIOError):
                    fcntl.ioctl(self._fd, _SYNC, struct.pack("Q", flags))
                    return
