"""Operators that choose elements by their data: filters, distinct values, and detectors' boxes.

Where the result's length depends on the data, it is counted first and read as an extent. The next
stage then writes exactly that many elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F32, I32, I64
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply, as_value, emit
from edgefuse.graph import primitives as P
from edgefuse.operators.elementwise import cast, equal, full, iota, minimum, unary, where, widened
from edgefuse.operators.indexing import gather, scatter, take
from edgefuse.operators.loops import loop
from edgefuse.operators.movement import reshape, unstack
from edgefuse.operators.reduction import argsort, reduce, scan
from edgefuse.operators.sizes import read_extent

_SCAN_BLOCK = 1024


def true_positions(x: Value) -> Value:
    """The int32 row-major positions of the elements of `x` that are not zero, as a vector."""
    if not E.at_most(x.size, int(I32.highest)):
        raise ModelError(f"cannot select among the elements of {x}: the limit is 2**31 - 1")
    mask = reshape(cast(x, BOOL), [x.size])
    count = read_extent(reduce("add", cast(mask, I32), keepdims=False), mask.size)
    return emit(P.Compact(), [mask], [count], I32)


def coordinates(positions: Value, shape: Sequence[Dim], axis: int) -> Value:
    """A vector of row-major positions in `shape` as int64 coordinates, which run along `axis`."""
    rank, (count,) = len(shape), positions.shape
    if not rank:
        return full((count, 0) if axis else (0, count), 0, I64)

    def coordinate(position: Expr, which: Expr) -> Expr:
        result = E.const(0, I32)
        for n in reversed(range(rank)):
            extent = E.as_expr(E.larger(shape[n], 1), I32)
            outer = position / extent if n else E.const(0, I32)
            result, position = E.select(which.eq(n), position - outer * extent, result), outer
        return result.cast(I64)

    line = reshape(positions, (count, 1) if axis else (1, count))
    return apply(coordinate, line, iota((rank, rank), axis, I32))


@dataclass(frozen=True)
class Occurrences:
    """The distinct rows of a matrix. Each field is an int32 vector."""

    first: Value
    """For each distinct row, the first row that equals it."""
    inverse: Value
    """For each row, which distinct row it equals."""
    counts: Value


def unique(rows: Value, *, ascending: bool) -> Occurrences:
    """Distinct rows come in `ascending` order, or else as they first appear. All NaNs are equal."""
    rows = cast(rows, I32) if rows.dtype is BOOL else widened(rows)
    length, order = rows.shape[0], _sorted_rows(rows)
    ranked = take(rows, order, 0, negative="clamp")
    previous = gather(ranked, ranked.shape, [], lambda at, _: (at[0] - 1, at[1]))
    differs = apply(lambda a, b: a.ne(b) & ~(E.is_nan(a) & E.is_nan(b)), ranked, previous)
    starts = reduce("max", differs, [1], keepdims=False) | (iota([length], 0, I32) < 1)
    heads = true_positions(starts)
    following = gather(heads, heads.shape, [], lambda at, _: [at[0] + 1])
    is_last = iota(heads.shape, 0, I32) >= heads.shape[0] - 1
    counts = where(is_last, as_value(length, I32), following) - heads
    first, inverse = _at(order, heads), _put(_running_count(starts) - 1, order)
    if ascending:
        return Occurrences(first, inverse, counts)
    appearance = argsort(first, 0, descending=False)
    inverse = _at(_put(iota(heads.shape, 0, I32), appearance), inverse)
    return Occurrences(_at(first, appearance), inverse, _at(counts, appearance))


def _at(x: Value, positions: Value) -> Value:
    return take(x, positions, 0, negative="clamp")


def _put(x: Value, permutation: Value) -> Value:
    """The vector that has `x[n]` at `permutation[n]`."""
    return scatter(full(x.shape, 0, x.dtype), x, [permutation], lambda _, n: n, unique=True)


def _sorted_rows(rows: Value) -> Value:
    """The positions of a matrix's rows in dictionary order, by a stable sort of each column."""
    length, width = rows.shape
    if E.as_expr(width) is E.ONE:
        return argsort(reshape(rows, [length]), 0, descending=False)

    def by_column(step: Value, carried: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        (order,) = carried
        keys = gather(rows, [length], [order, step], lambda _, n: (n[0], width - 1 - n[1]))
        return [_at(order, argsort(keys, 0, descending=False))], []

    return loop(by_column, [iota([length], 0, I32)], count=width)[0][0]


def _running_count(flags: Value) -> Value:
    """Summed in blocks, because a GPU gives each row of a scan to one work-item."""
    (length,) = flags.shape
    shape = (E.ceil_div(length, _SCAN_BLOCK), _SCAN_BLOCK)
    blocks = gather(cast(flags, I32), shape, [], lambda at, _: [at[0] * _SCAN_BLOCK + at[1]])
    totals = reduce("add", blocks, [1])
    sums = scan("add", blocks, 1) + (scan("add", totals, 0) - totals)
    return gather(sums, [length], [], lambda at, _: (at[0] // _SCAN_BLOCK, at[0] % _SCAN_BLOCK))


def ordered_corners(boxes: Value) -> Value:
    """Boxes that are given by any two opposite corners, with the lower corner first."""
    last = boxes.ndim - 1
    opposite = gather(boxes, boxes.shape, [], lambda at, _: (*at[:last], (at[last] + 2) % 4))
    return apply(
        lambda a, b, n: E.select((b < a).eq(n < 2), b, a),
        *(boxes, opposite, iota(boxes.shape, last, I32)),
    )


def overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """The intersection over union of two boxes, each a lower and an upper corner.

    It is zero if either box is empty or holds a NaN.
    """

    def shared_side(n: int) -> Expr:
        low = E.select(a[n] < b[n], b[n], a[n])
        side = E.select(b[n + 2] < a[n + 2], b[n + 2], a[n + 2]) - low
        return E.select(side > 0, side, 0)

    shared = shared_side(0) * shared_side(1)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return E.select(union > 0, shared / union, 0)


def candidates(scores: Value, eligible: Value) -> Value:
    """`scores` for `suppress`, which then considers only the `eligible` boxes."""
    return where(eligible, scores, math.nan)


def suppress(
    boxes: Value,
    scores: Value,
    most_overlap: Value,
    length: Dim,
    *,
    most: Value | None = None,
    inclusive: bool = False,
) -> Value:
    """Non-maximum suppression, as `P.Suppress` defines it. It keeps `length` boxes of each class,
    or `most` if that is fewer."""
    limit = as_value(length, I64)
    limit = cast(limit if most is None else minimum(where(most < 0, 0, most), limit), I32)
    inputs = [boxes, scores, limit, most_overlap]
    return emit(P.Suppress(inclusive), inputs, (*scores.shape[:2], length), I32)


def suppress_softly(
    boxes: Value, scores: Value, most_overlap: Value, least: Value, sigma: Value, length: Dim
) -> tuple[Value, Value]:
    """The positions of `length` boxes, padded with -1, and their scores when they were chosen.

    Each step chooses the best box that scores above `least`. It drops the boxes that overlap it by
    `most_overlap` or more, and lowers the others' scores by a Gaussian of their overlap. A `sigma`
    of zero lowers nothing.
    """
    (count,), sides = scores.shape, unstack(boxes, 1)
    numbers, slots = iota([count], 0, I32), iota([length], 0, I32)
    steepness = where(sigma > 0, -0.5 / sigma, 0)

    def choose(step: Value, carried: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        _, waiting, places, chosen = carried
        best = reduce("max", waiting, keepdims=False)
        place = reduce("min", where(equal(waiting, best), numbers, count), keepdims=False)
        corners = [_at(side, place) for side in sides]
        shared = apply(lambda *parts: overlap(parts[:4], parts[4:]), *corners, *sides)
        lowered = waiting * unary("exp", steepness * shared * shared)
        stays = (shared < most_overlap) & (lowered > least) & ~equal(numbers, place)
        here = equal(slots, step)
        waiting, goes_on = where(stays, lowered, -math.inf), reduce("max", stays, keepdims=False)
        return [goes_on, waiting, where(here, place, places), where(here, best, chosen)], []

    eligible = scores > least
    first = [reduce("max", eligible, keepdims=False), where(eligible, scores, -math.inf)]
    first += [full([length], -1, I32), full([length], 0, F32)]
    (_, _, places, chosen), _ = loop(choose, first, count=length, conditional=True)
    return places, chosen
