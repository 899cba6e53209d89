"""Which arrays and regions share bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
    space, start = x.space.locate(x.address)
    return space, np.asarray(Outline(x, start + 64))  # NumPy refuses a null pointer.


def overlapping(parts: Sequence[Array | Region], written: int) -> list[tuple[int, int]]:
    """The positions, in order, of each two that overlap, where one is among the first `written`."""
    owners = set()
    for x in parts:
        owner: Any = x if type(x) is Region or x.base is None else x.base  # type: ignore[union-attr]
        if type(owner) is not np.ndarray or not owner.flags.owndata:
            break
        owners.add(id(owner))
    if len(owners) == len(parts):  # Each has an allocation to itself.
        return []
    spans, n = [], 0
    for x in parts:
        start, end = x.bounds if type(x) is Region else bounds_of(x)  # type: ignore[arg-type]
        spans.append((start, end, n))
        n += 1  # noqa: SIM113  (`enumerate` is slower)
    spans.sort()
    found: list[tuple[int, int]] = []
    reaching: list[tuple[int, int]] | None = None
    first, reach = 0, -1
    for start, end, n in spans:
        if start >= reach:
            first, reach, reaching = n, end, None
            continue
        reaching = [(far, m) for far, m in reaching or [(reach, first)] if far > start]
        pairs = [(min(m, n), max(m, n)) for _, m in reaching]
        found += [(a, b) for a, b in pairs if a < written and overlap(parts[a], parts[b])]
        reaching.append((end, n))
        reach = max(reach, end)
    return found
