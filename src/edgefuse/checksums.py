"""Checksums of long data, on every core. Most of a large model's cached load is spent here."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from edgefuse import system
from edgefuse.quotas import usable_cpus

Data = bytes | memoryview | int
"""Bytes, or a file's descriptor. A file is read, and not mapped, to keep it out of memory."""
_Summarize = Callable[[Iterable[bytes | memoryview]], bytes]
_PIECE, _CHUNK = 1 << 18, 1 << 23


def _of_chunks(data: Data, start: int, summarize: _Summarize) -> bytes:
    """The summary of the summaries of the chunks from byte `start` on."""
    end = os.fstat(data).st_size if isinstance(data, int) else len(data)

    def piece(at: int) -> bytes | memoryview:
        if isinstance(data, int):
            return system.read_at(data, _PIECE, at)
        return memoryview(data)[at:][:_PIECE]

    def chunk(first: int) -> bytes:
        return summarize(map(piece, range(first, min(first + _CHUNK, end), _PIECE)))

    firsts = range(start, end, _CHUNK)
    if len(firsts) < 2:
        return summarize(map(chunk, firsts))
    with ThreadPoolExecutor(usable_cpus()) as threads:
        return summarize(threads.map(chunk, firsts))


def _sha256(pieces: Iterable[bytes | memoryview]) -> bytes:
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece)
    return state.digest()


def _crc32(pieces: Iterable[bytes | memoryview]) -> bytes:
    state = 0
    for piece in pieces:
        state = zlib.crc32(piece, state)
    return state.to_bytes(4, "little")


def digest(data: Data) -> str:
    """A name for the content, which no other content has."""
    return _of_chunks(data, 0, _sha256).hex()


def checksum(key: str, data: Data, start: int = 0) -> bytes:
    """Four bytes that show damage to the key, or to the data from `start` on."""
    return _crc32([key.encode(), _of_chunks(data, start, _crc32)])
