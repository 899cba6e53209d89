"""Gives each auxiliary tensor an offset, so that tensors alive together never overlap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgefuse import expr as E
from edgefuse.errors import DeviceError
from edgefuse.program import Program

_CLOSE_ENOUGH = 1.01
_WORK_LIMIT = 12_000
"""How many placements of a tensor the search may try beyond its first order."""


class Interval(NamedTuple):
    nbytes: int
    first: int
    last: int


@dataclass(frozen=True)
class Layout:
    buffers: tuple[int, ...]
    """The length of each allocation."""
    places: dict[int, tuple[int, int]]
    """Buffer and offset, by tensor."""
    peak: int
    """The most bytes that are alive at once: no arena can be smaller."""


def live_bytes(tensors: Sequence[Interval]) -> list[int]:
    """The bytes alive at each step."""
    change = np.zeros(max((t.last for t in tensors), default=0) + 2, np.int64)
    for tensor in tensors:
        change[tensor.first] += tensor.nbytes
        change[tensor.last + 1] -= tensor.nbytes
    return change.cumsum().tolist()  # type: ignore[no-any-return]


def _alignment(nbytes: int, peak: int) -> int:
    """A cache line, unless the padding would be a noticeable share of a tiny arena."""
    if peak >= 1 << 14 and nbytes >= 64:
        return 64
    return min(16, 1 << max(nbytes - 1, 0).bit_length())


def _place(tensors: Sequence[Interval], order: Sequence[int], cap: int, peak: int) -> list[int]:
    """First fit. Buffers lie end to end, `cap` bytes apart, and no tensor crosses from one on."""
    firsts, lasts, starts, ends = np.zeros((4, len(tensors)), np.int64)
    offsets = [0] * len(tensors)
    for count, n in enumerate(order):
        nbytes, first, last = tensors[n]
        align = _alignment(nbytes, peak)
        met = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first))
        met = met[np.argsort(starts[met])]
        gaps = np.zeros(len(met) + 1, np.int64)
        np.maximum.accumulate(ends[met], out=gaps[1:])
        gaps = -(-gaps // align) * align
        if gaps[-1] + nbytes > cap:
            gaps = np.where(gaps % cap + nbytes > cap, (gaps // cap + 1) * cap, gaps)
        fits = np.flatnonzero(gaps[:-1] + nbytes <= starts[met])
        offsets[n] = offset = int(gaps[fits[0] if len(fits) else -1])
        firsts[count], lasts[count], starts[count], ends[count] = (
            first,
            last,
            offset,
            offset + nbytes,
        )
    return offsets


def assign_offsets(tensors: Sequence[Interval], cap: int = 1 << 62) -> list[int]:
    """Tries a few orders, then keeps moving the tensors that stick out to the front of the best."""
    live = live_bytes(tensors)
    peak = max(live)

    def pressure(t: Interval) -> int:
        return max(live[t.first : t.last + 1])

    def height(offsets: Sequence[int]) -> int:
        return max((at + t.nbytes for at, t in zip(offsets, tensors, strict=True)), default=0)

    keys: list[Callable[[Interval], tuple[int, ...]]] = [
        lambda t: (-t.nbytes, t.first),
        lambda t: (-pressure(t), -t.nbytes, t.first),
        lambda t: (-pressure(t), t.first - t.last, -t.nbytes),
        lambda t: (t.first, -t.nbytes),
    ]
    best: list[int] = []
    order: list[int] = []
    offsets: list[int] = []
    for attempt in range(1 + min(60, _WORK_LIMIT // max(len(tensors), 1))):
        if attempt < len(keys):
            order = sorted(range(len(tensors)), key=lambda n, key=keys[attempt]: key(tensors[n]))  # type: ignore[misc]
        else:
            if attempt == len(keys):
                order, offsets = sorted(order, key=best.__getitem__), best
            top = height(offsets)
            order.sort(key=lambda n: offsets[n] + tensors[n].nbytes < top)
        offsets = _place(tensors, order, cap, peak)
        if not best or height(offsets) < height(best):
            best = offsets
        if height(best) <= peak * _CLOSE_ENOUGH:
            break
    return best


def plan_arena(program: Program, sizes: dict[E.Expr, int], cap: int) -> Layout:
    """The arena of `program` for these sizes, as buffers of at most `cap` bytes."""
    tensors = {
        n: Interval(E.evaluate_size(tensor.nbytes, sizes), *tensor.lifetime)
        for n, tensor in enumerate(program.tensors)
        if tensor.role == "auxiliary" and tensor.parent is None and tensor.lifetime
    }
    cap -= cap % 64
    for n, tensor in tensors.items():
        if tensor.nbytes > cap:
            raise DeviceError(
                f'tensor "{program.tensors[n].name}" needs {tensor.nbytes:,} bytes, and the device '
                f"allocates at most {cap:,} at once"
            )
    intervals = list(tensors.values())
    places = dict(
        zip(tensors, (divmod(at, cap) for at in assign_offsets(intervals, cap)), strict=True)
    )
    buffers = [0] * (max((buffer for buffer, _ in places.values()), default=-1) + 1)
    for n, (buffer, offset) in places.items():
        buffers[buffer] = max(buffers[buffer], offset + tensors[n].nbytes)
    return Layout(tuple(buffers), places, max(live_bytes(intervals)))
