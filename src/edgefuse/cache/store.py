"""A folder of checksummed entries, each written whole or not at all."""

from __future__ import annotations

import mmap
import os
import re
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, get_args

import numpy as np

from edgefuse import checksums, system
from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.host import host_bytes

Kind = Literal["programs", "code", "weights", "tuning", "checks"]

DEFAULT_LIMIT = 4 << 30
_HEADER = struct.Struct("<8sQ4s44x")
"""A mark, the payload's length, and the checksum of key and payload. It fills a cache line."""
_MARK = b"edgefuse"
_PIECE = 1 << 20
_OURS = re.compile(r"[0-9a-f]{40}(\.[0-9a-f]{16}\.tmp)?")
_LEAST_SIZE = 4096
"""What an entry takes of the disk, however short it is."""
_ABANDONED_SECONDS = 3600

_written_since_trim: dict[Path, int] = {}


def open_store(choice: object) -> Store | None:
    """For the `cache` argument of `load`."""
    if choice is False or choice is None:
        return None
    if choice is True:
        choice = os.environ.get("EDGEFUSE_CACHE")
        if not choice:
            from platformdirs import user_cache_dir

            choice = user_cache_dir("edgefuse")
    folder = os.fsdecode(choice) if isinstance(choice, str | os.PathLike) else ""
    if not folder or "\0" in folder:
        raise InputError(f"cache must be True, False or a folder, not {choice!r}")
    limit = os.environ.get("EDGEFUSE_CACHE_BYTES") or str(DEFAULT_LIMIT)
    if not (limit.isascii() and limit.isdigit()):
        raise InputError(f"EDGEFUSE_CACHE_BYTES must be a whole number, not {limit!r}")
    return Store(Path(os.path.abspath(os.path.expanduser(folder))), int(limit))


class Store:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self._limit = folder, limit
        self.trouble: str | None = None
        """Why the latest write that failed did."""

    def _open(self, kind: Kind, key: str) -> tuple[BinaryIO, int, bytes]:
        """The file at its payload, with the payload's length and checksum. Else an OSError."""
        file = system.open_to_keep(path := self.folder / kind / key)
        status, header = os.fstat(file.fileno()), file.read(_HEADER.size)
        mark, length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
        # Entries are machine code: one that another user could have written is never run.
        private = system.is_private(status)
        if not private or mark != _MARK or length != status.st_size - _HEADER.size:
            file.close()
            raise OSError
        with suppress(OSError):
            os.utime(path)
        return file, length, checksum

    def read(self, kind: Kind, key: str) -> bytes | None:
        with suppress(OSError):
            file, _, checksum = self._open(kind, key)
            with file:
                payload = file.read()
            if checksums.checksum(key, payload) == checksum:
                return payload
        return None

    def map(self, kind: Kind, key: str) -> Array | None:
        """The payload, on a cache line. A long one is mapped, so that processes share it."""
        with suppress(OSError):
            file, length, checksum = self._open(kind, key)
            with file:
                if checksums.checksum(key, file.fileno(), _HEADER.size) != checksum:
                    return None
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            payload = np.frombuffer(mapped, np.uint8)[_HEADER.size :]
            if length > _PIECE:
                return payload
            copy = host_bytes(length)  # A mapping would hold a file descriptor.
            copy[:] = payload
            return copy
        return None

    def write(self, kind: Kind, key: str, pieces: Sequence[bytes | memoryview]) -> bool:
        """False if the entry could not be stored, which costs only time."""
        length = sum(map(len, pieces))
        if length + _HEADER.size > self._limit:
            self.trouble = f"an entry of {length:,} bytes is over its limit of {self._limit:,}"
            return False
        path = self.folder / kind / key
        temporary = path.with_name(f"{key}.{os.urandom(8).hex()}.tmp")
        try:
            for folder in (self.folder, path.parent):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(temporary, "x+b", opener=lambda at, how: os.open(at, how, 0o600)) as file:
                file.writelines([bytes(_HEADER.size), *pieces])
                file.flush()
                file.seek(0)
                checksum = checksums.checksum(key, file.fileno(), _HEADER.size)
                file.write(_HEADER.pack(_MARK, length, checksum))
            os.replace(temporary, path)
        except OSError as error:
            self.trouble = error.strerror
            return False
        finally:
            with suppress(OSError):
                temporary.unlink()
        # A look at every entry is slow, so small writes share one.
        written = _written_since_trim.get(self.folder, self._limit) + max(length, _LEAST_SIZE)
        if written > self._limit // 64:
            self._trim()
            written = 0
        _written_since_trim[self.folder] = written
        return True

    def _entries(self) -> Iterator[tuple[float, int, str]]:
        for kind in get_args(Kind):
            with suppress(OSError), os.scandir(self.folder / kind) as listing:
                for entry in listing:
                    with suppress(OSError):
                        if _OURS.fullmatch(entry.name):
                            status = entry.stat()
                            yield status.st_mtime, max(status.st_size, _LEAST_SIZE), entry.path

    def _trim(self) -> None:
        """Removes what was used longest ago, and what a killed writer left."""
        room, now = self._limit - self._limit // 64, time.time()
        for used, size, path in sorted(self._entries(), reverse=True):
            room -= size
            if room < 0 or (path.endswith(".tmp") and now - used > _ABANDONED_SECONDS):
                with suppress(OSError):
                    os.unlink(path)
