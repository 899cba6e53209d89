"""Gives each auxiliary tensor an offset, so that tensors alive together never overlap."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from edgefuse.errors import DeviceError
from edgefuse.program import TensorRecord

Lifetime = tuple[int, int]
"""The first and the last step."""

_CLOSE_ENOUGH = 1.01
_MOST_ATTEMPTS = 300
_EFFORT = 600_000
"""Comparisons of two tensors that a search may make."""
_FEW_RIVALS = 48
"""Up to this many for the average tensor, lists are quicker than NumPy."""


def live_bytes(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> list[int]:
    """The bytes alive at each step."""
    change = [0] * (max((last for _, last in lifetimes), default=0) + 2)
    for (first, last), nbytes in zip(lifetimes, sizes, strict=True):
        change[first] += nbytes
        change[last + 1] -= nbytes
    return list(accumulate(change))


def _alignment(nbytes: int, peak: int) -> int:
    """A cache line, unless the padding would be a noticeable share of a tiny arena."""
    if peak >= 1 << 14 and nbytes >= 64:
        return 64
    return min(16, 1 << max(nbytes - 1, 0).bit_length())


class Packer:
    """Places tensors of fixed lifetimes, first fit, in the best order that a short search finds.

    Buffers lie end to end, `cap` bytes apart, and no tensor crosses from one into the next.
    """

    def __init__(self, lifetimes: Sequence[Lifetime], cap: int = 1 << 62) -> None:
        self._lifetimes, self._cap = lifetimes, cap
        self._pairs = sum(self._alive_before_each())

    def _alive_before_each(self) -> list[int]:
        counts, lasts = [], list[int]()
        for first, last in sorted(self._lifetimes):
            while lasts and lasts[0] < first:
                heapq.heappop(lasts)
            counts.append(len(lasts))
            heapq.heappush(lasts, last)
        return counts

    @cached_property
    def _rivals(self) -> list[list[int]]:
        """For each tensor, those that are alive with it."""
        lifetimes, alive = self._lifetimes, list[int]()
        rivals: list[list[int]] = [[] for _ in lifetimes]
        for n in sorted(range(len(lifetimes)), key=lifetimes.__getitem__):
            alive = [other for other in alive if lifetimes[other][1] >= lifetimes[n][0]]
            rivals[n] += alive
            for other in alive:
                rivals[other].append(n)
            alive.append(n)
        return rivals

    def offsets(self, sizes: Sequence[int]) -> list[int]:
        """Tries a few orders, then keeps moving the tensors that stick out towards the front."""
        live = np.array(live_bytes(self._lifetimes, sizes))
        peak, count = int(live.max()), len(sizes)
        aligns = [_alignment(nbytes, peak) for nbytes in sizes]
        place = self._place_few if self._pairs <= _FEW_RIVALS * count else self._place_many
        starts = self._first_orders(sizes, live)
        attempts = 1 + min(_MOST_ATTEMPTS, _EFFORT // (self._pairs + 8 * count + 1))
        best: tuple[int, list[int], list[int]] | None = None
        for attempt in range(attempts):
            if attempt < len(starts):
                order = starts[attempt]()
            offsets = place(order, sizes, aligns)
            height = max(map(int.__add__, offsets, sizes), default=0)
            if best is None or height < best[0]:
                best = (height, order, offsets)
            if best[0] <= peak * _CLOSE_ENOUGH:
                break
            if attempt + 1 == len(starts):
                height, order, offsets = best
            order = sorted(order, key=lambda n: offsets[n] + sizes[n] < height)
        assert best is not None
        return best[2]

    def _first_orders(
        self, sizes: Sequence[int], live: np.typing.NDArray[np.int64]
    ) -> list[Callable[[], list[int]]]:
        lifetimes = self._lifetimes

        def pressure(n: int) -> int:
            return int(live[lifetimes[n][0] : lifetimes[n][1] + 1].max())

        def by(key: Callable[[int], tuple[int, ...]]) -> Callable[[], list[int]]:
            return lambda: sorted(range(len(sizes)), key=key)

        return [
            by(lambda n: (-sizes[n], lifetimes[n][0])),
            by(lambda n: (-pressure(n), -sizes[n], lifetimes[n][0])),
            by(lambda n: (-pressure(n), lifetimes[n][0] - lifetimes[n][1], -sizes[n])),
            by(lambda n: (lifetimes[n][0], -sizes[n])),
        ]

    def _place_few(
        self, order: Sequence[int], sizes: Sequence[int], aligns: Sequence[int]
    ) -> list[int]:
        offsets, cap = [-1] * len(sizes), self._cap
        for n in order:
            at, nbytes, align = 0, sizes[n], aligns[n]
            taken = sorted([(offsets[m], sizes[m]) for m in self._rivals[n] if offsets[m] >= 0])
            for start, length in taken:
                if at + nbytes <= start:
                    break
                at = max(at, -(-(start + length) // align) * align)
                if at % cap + nbytes > cap:
                    at += cap - at % cap
            offsets[n] = at
        return offsets

    def _place_many(
        self, order: Sequence[int], sizes: Sequence[int], aligns: Sequence[int]
    ) -> list[int]:
        placed = np.zeros((4, len(sizes)), np.int64)
        """Kept in the order of their offsets."""
        firsts, lasts, starts, ends = placed
        offsets, cap = [0] * len(sizes), self._cap
        for count, n in enumerate(order):
            (first, last), nbytes, align = self._lifetimes[n], sizes[n], aligns[n]
            met = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first))
            gaps = np.zeros(len(met) + 1, np.int64)
            np.maximum.accumulate(ends[met], out=gaps[1:])
            gaps = (gaps + (align - 1)) & -align
            if gaps[-1] + nbytes > cap:
                gaps = np.where(gaps % cap + nbytes > cap, (gaps // cap + 1) * cap, gaps)
            fits = np.flatnonzero(gaps[:-1] + nbytes <= starts[met])
            offsets[n] = at = int(gaps[fits[0] if len(fits) else -1])
            row = int(starts[:count].searchsorted(at))
            for column, value in zip(placed, (first, last, at, at + nbytes), strict=True):
                column[row + 1 : count + 1] = column[row:count]
                column[row] = value
        return offsets


def usable(cap: int) -> int:
    """The most of one allocation that an arena uses, so that each buffer starts aligned."""
    return cap - cap % 64


def within_cap(tensor: TensorRecord, nbytes: int, cap: int) -> None:
    if nbytes > cap:
        raise DeviceError(
            f'tensor "{tensor.name}" needs {nbytes:,} bytes, and the device allocates at '
            f"most {cap:,} at once"
        )


def plan_arena(
    tensors: Sequence[TensorRecord], lengths: Sequence[int], max_allocation: int
) -> dict[int, int]:
    """The offset of each tensor of the arena, given every tensor's typical length."""
    cap, lifetimes = usable(max_allocation), {}
    for n, tensor in enumerate(tensors):
        if tensor.role == "auxiliary" and tensor.parent is None and tensor.lifetime:
            within_cap(tensor, lengths[n] * tensor.nbytes.is_const, cap)
            lifetimes[n] = tensor.lifetime
    offsets = Packer([*lifetimes.values()], cap).offsets([min(lengths[n], cap) for n in lifetimes])
    return dict(zip(lifetimes, offsets, strict=True))
