"""Sorts whole rows, by merging runs of twice the length in each pass.

    for width in 1, 2, 4, ...:
        for each pair of sorted runs of that width: merge them into the other half of the scratch

On a CPU one thread sorts a row. On a GPU a work-group does: each work-item writes a short piece of
a merged run, after a binary search for where that piece starts in each of the two runs.
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.sweep import shape_text, sweep

_MOST_ITEMS = 256
_PIECE = 32


class MergeSort:
    def __init__(self, context: KernelContext, descending: bool) -> None:
        self.context, self.descending, target = context, descending, context.target
        (self.x,) = context.group.anchors[0].inputs
        self.length = E.as_expr(self.x.shape[-1])
        self.keys = context.scratch("keys", self.x.dtype, 2 * self.x.size)
        self.places = context.scratch("places", I32, 2 * self.x.size)
        widest = min(target.max_group_size, target.max_group_shape[0], target.busy_items)
        self.items = min(_MOST_ITEMS, widest) if target.has_work_groups else 1
        self.item = ir.item_id(0, self.items)

    def emit(self) -> None:
        context, rows = self.context, (*self.x.shape[:-1], 1)
        if self.items == 1:
            sweep(context, "merge_sort", rows, self._sort, cost=16 * E.hint(self.x.shape[-1]))
            return
        groups = E.as_expr(E.volume(rows))
        self._sort(E.unflatten(ir.group_id(0, groups), E.exprs(rows)))
        comment = f"merge_sort over {shape_text(self.x.shape)}"
        context.launch("merge_sort", comment, [groups], [self.items])

    def _sort(self, row: P.Index) -> None:
        context, builder, length = self.context, self.context.builder, self.length
        base = builder.let("base", 2 * E.flatten(row, E.exprs(self.x.shape)))
        with builder.loop("at", length, start=self.item, step=self.items) as n:
            builder.store(self.keys, base + n, context.load(self.x, (*row[:-1], n)))
            builder.store(self.places, base + n, n.cast(I32))
        self._wait()
        width, half = builder.register("width", E.ONE), builder.register("half", E.ZERO)
        with builder.repeat_while(width < length):
            source = builder.let("source", base + half)
            destination = builder.let("destination", base + length - half)
            self._merge_pairs(builder.let("run", width), source, destination)
            self._wait()
            builder.assign(width, width * 2)
            builder.assign(half, length - half)
        with builder.loop("at", length, start=self.item, step=self.items) as n:
            context.store((*row[:-1], n), ir.load(self.places, base + half + n))

    def _wait(self) -> None:
        if self.items > 1:
            self.context.builder.barrier()

    def _is_before(self, a: Expr, b: Expr) -> Expr:
        """Strictly, so that equal keys keep their order. NaN is the greatest."""
        low, high = (b, a) if self.descending else (a, b)
        return (low < high) | (E.is_nan(high) & ~E.is_nan(low))

    def _merge_pairs(self, width: Expr, source: Expr, destination: Expr) -> None:
        builder, length = self.context.builder, self.length
        piece = builder.let("piece", E.minimum(2 * width, _PIECE) if self.items > 1 else 2 * width)
        cursor = builder.register("cursor", self.item * piece)

        def key(position: Expr) -> Expr:
            return ir.load(self.keys, source + E.minimum(position, length - 1))

        with builder.repeat_while(cursor < length):
            start = builder.let("start", cursor)
            first = (
                builder.let("first", start // (2 * width) * (2 * width))
                if self.items > 1
                else start
            )
            middle = builder.let("middle", E.minimum(first + width, length))
            end = builder.let("end", E.minimum(middle + width, length))
            # The elements before `start` come from `first:left` and `middle:middle + start - left`.
            left = builder.register("left", E.maximum(first, start + middle - end))
            if self.items > 1:
                high = builder.register("high", E.minimum(start, middle))
                with builder.repeat_while(left < high):
                    probe = builder.let("probe", (left + high) // 2)
                    is_late = self._is_before(key(middle + start - probe - 1), key(probe))
                    is_late = builder.let("late", is_late)
                    builder.assign(high, E.select(is_late, probe, high))
                    builder.assign(left, E.select(is_late, left, probe + 1))
            with builder.loop(
                "out", builder.let("stop", E.minimum(start + piece, end)), start=start
            ) as n:
                right = builder.let("right", middle + n - left)
                a, b = builder.let("key", key(left)), builder.let("key", key(right))
                from_right = (left >= middle) | ((right < end) & self._is_before(b, a))
                from_right = builder.let("from_right", from_right)
                place = ir.load(self.places, source + E.select(from_right, right, left))
                builder.store(self.places, destination + n, place)
                builder.store(self.keys, destination + n, E.select(from_right, b, a))
                builder.assign(left, left + (~from_right).cast(INDEX))
            builder.assign(cursor, cursor + self.items * piece)
