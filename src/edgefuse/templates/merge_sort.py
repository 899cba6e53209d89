"""Sorts whole rows, each on one thread, by merging runs of twice the length in each pass.

for width in 1, 2, 4, ...:
    for each pair of sorted runs of that width: merge them into the other half of the scratch
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX, signed
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.sweep import sweep


def is_before(a: Expr, b: Expr, descending: bool) -> Expr:
    """Strictly, so that equal keys keep their order. NaN is the greatest."""
    low, high = (b, a) if descending else (a, b)
    return (low < high) | (E.is_nan(high) & ~E.is_nan(low))


def as_whole(x: Expr) -> Expr:
    """For a float, an integer in the same order. The two zeros are equal, and NaN is the greatest.
    No result is the least or the greatest of its type."""
    whole = signed(x.dtype.itemsize)
    bits, highest = E.bitcast(x, whole), int(whole.highest)
    size = bits & highest
    return E.select(E.is_nan(x), highest - 1, E.select(bits < 0, -size, size))


class MergeSort:
    def __init__(self, context: KernelContext, descending: bool) -> None:
        self.context, self.descending = context, descending
        (self.x,) = context.group.anchors[0].inputs
        self.length = E.as_expr(self.x.shape[-1])
        self.keys = context.scratch("keys", self.x.dtype, 2 * self.x.size)
        self.places = context.scratch("places", I32, 2 * self.x.size)

    def emit(self) -> None:
        rows = (*self.x.shape[:-1], 1)
        sweep(self.context, "merge_sort", rows, self._sort, cost=16 * self.x.shape[-1])

    def _sort(self, row: P.Index) -> None:
        context, builder, length = self.context, self.context.builder, self.length
        base = builder.let("base", 2 * E.flatten(row, E.exprs(self.x.shape)))
        with builder.loop("at", length) as n:
            builder.store(self.keys, base + n, context.load(self.x, (*row[:-1], n)))
            builder.store(self.places, base + n, n.cast(I32))
        width, half = builder.register("width", E.ONE), builder.register("half", E.ZERO)
        with builder.repeat_while(width < length):
            source = builder.let("source", base + half)
            destination = builder.let("destination", base + length - half)
            self._merge_pairs(builder.let("run", width), source, destination)
            builder.assign(width, width * 2)
            builder.assign(half, length - half)
        with builder.loop("at", length) as n:
            context.store((*row[:-1], n), ir.load(self.places, base + half + n))

    def _merge_pairs(self, width: Expr, source: Expr, destination: Expr) -> None:
        builder, length = self.context.builder, self.length
        cursor = builder.register("cursor", E.ZERO)

        def key(position: Expr) -> Expr:
            return ir.load(self.keys, source + E.minimum(position, length - 1))

        with builder.repeat_while(cursor < length):
            first = builder.let("first", cursor)
            middle = builder.let("middle", E.minimum(first + width, length))
            end = builder.let("end", E.minimum(middle + width, length))
            left = builder.register("left", first)
            with builder.loop("out", end, start=first) as n:
                right = builder.let("right", middle + n - left)
                a, b = builder.let("key", key(left)), builder.let("key", key(right))
                from_right = (left >= middle) | ((right < end) & is_before(b, a, self.descending))
                from_right = builder.let("from_right", from_right)
                place = ir.load(self.places, source + E.select(from_right, right, left))
                builder.store(self.places, destination + n, place)
                builder.store(self.keys, destination + n, E.select(from_right, b, a))
                builder.assign(left, left + (~from_right).cast(INDEX))
            builder.assign(cursor, end)
