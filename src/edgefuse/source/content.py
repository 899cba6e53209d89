"""The bytes of a model: from a file, from memory or from the Hub."""

from __future__ import annotations

import mmap
import os
import stat
import weakref
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from edgefuse import checksums, system
from edgefuse.errors import InputError, ModelError
from edgefuse.importers import ModelFile

HELD_IN_MEMORY = 1 << 20
"""Bytes up to which a file is read once. A larger one is mapped, and only while it is compiled."""


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return checksums.digest(file.fileno())


class Content:
    """The bytes of a model as they were when it was loaded, even if its path is reused."""

    def __init__(self, source: Source) -> None:
        self.path: Path | None = None
        self.address = source if isinstance(source, str) and source.startswith("hf://") else None
        self._data: bytes | None = None
        self._mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        if isinstance(source, bytes | bytearray | memoryview):
            self._data = bytes(source)
        elif self.address:
            from edgefuse.source.hub import download

            self._open(download(self.address))
        elif isinstance(source, str | os.PathLike):
            self._open(Path(source))
        else:
            raise InputError(
                "a model is a path, bytes, an hf:// address or a Builder's graph(), not "
                f"{type(source).__name__}"
            )

    def _open(self, path: Path) -> None:
        try:
            self.path = path.absolute()
            with system.open_to_keep(path) as file:
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and status.st_size > HELD_IN_MEMORY:
                    self._fd, self._stamp = os.dup(file.fileno()), stamp_of(status)
                    weakref.finalize(self, os.close, self._fd)
                elif stat.S_ISCHR(status.st_mode):
                    raise ModelError(f"cannot read {path}: it is a device")
                else:
                    self._data = file.read()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ModelError(f"cannot read {path}: {reason}") from error

    @property
    def nbytes(self) -> int:
        return self._stamp[0] if self._data is None else len(self._data)

    def check_unchanged(self) -> None:
        if self._data is None and stamp_of(os.fstat(self._fd)) != self._stamp:
            raise ModelError(f"{self.path} was overwritten after it was loaded; load it again")

    def view(self) -> memoryview:
        if self._data is not None:
            return memoryview(self._data)
        self.check_unchanged()
        try:
            mapped = mmap.mmap(self._fd, 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"cannot map {self.path}: {error.strerror}") from error
        self._mapped.add(mapped)
        return memoryview(mapped)

    def hold(self) -> None:
        """Reads the file into memory."""
        if self._data is None:
            self._data = bytes(self.view())

    def drop_pages(self) -> None:
        """Stops counting what has been read of the file as this process's memory."""
        for mapped in self._mapped:
            system.drop_pages(mapped)

    @cached_property
    def digest(self) -> str:
        return checksums.digest(self._fd if self._data is None else self._data)


Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelFile | Content
