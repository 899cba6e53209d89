"""Which arrays and regions share bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.runtime.region import Outline, Region, bounds_of


def overlap(a: Array | Region, b: Array | Region) -> bool:
    """Whether the two share a byte. Parts that only interleave do not."""
    (ours, x), (theirs, y) = _footprint(a), _footprint(b)
    try:
        return ours == theirs and np.shares_memory(x, y, max_work=1 << 16)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _footprint(x: Array | Region) -> tuple[object, Array]:
    if not isinstance(x, Region):
        return None, x
    if x.array is not None:
        return None, x.array
    space, start, _ = x.bounds
    return space, np.asarray(Outline(x, start + 64))  # NumPy refuses a null pointer.


def overlapping(parts: Sequence[Array | Region], written: int) -> Iterator[tuple[int, int]]:
    """The positions, in order, of each two that overlap, where one is among the first `written`."""
    spaces: defaultdict[object, list[tuple[int, int, int]]] = defaultdict(list)
    for n, x in enumerate(parts):
        space, start, end = x.bounds if isinstance(x, Region) else (None, *bounds_of(x))
        spaces[space].append((start, end, n))
    for spans in spaces.values():
        reaching: list[tuple[int, int]] = []
        for start, end, n in sorted(spans):
            reaching = [(reach, m) for reach, m in reaching if reach > start]
            for _, m in reaching:
                if min(m, n) < written and overlap(parts[m], parts[n]):
                    yield min(m, n), max(m, n)
            reaching.append((end, n))
