"""A static library in the format of GNU's `ar`, with the index that a linker needs."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

_MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60


class Member(NamedTuple):
    name: str
    """Of at most 15 characters."""
    data: bytes | bytearray
    symbols: Sequence[str]
    """Those that it defines for others."""


def archived(members: Sequence[Member]) -> Iterator[bytes | bytearray]:
    names = b"".join(f"{symbol}\0".encode() for member in members for symbol in member.symbols)
    count = sum(len(member.symbols) for member in members)
    lengths = [4 * (1 + count) + len(names), *(len(member.data) for member in members)]
    ends = accumulate((_HEADER_BYTES + n + n % 2 for n in lengths), initial=len(_MAGIC))
    starts = list(ends)[1:]
    offsets = [
        start for start, member in zip(starts, members, strict=False) for _ in member.symbols
    ]
    index = Member("", struct.pack(f">{1 + count}I", count, *offsets) + names, ())
    yield _MAGIC
    for name, data, _ in (index, *members):
        yield f"{name + '/':16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode()
        yield data
        yield b"\n" * (len(data) % 2)
