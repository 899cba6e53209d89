"""Sorts long rows, each on one thread, by the bytes of their keys.

A merge sort waits for a comparison at every step, and takes a pass for each doubling of the length.
Here each key becomes an unsigned integer in the same order, and there is a pass for each byte:

    for byte, from the lowest:
        count the keys that have each of its 256 values, and sum the counts into first places
        for n: move entry n to the next place of its byte's value
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, I32, INDEX, signed, unsigned
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.merge_sort import MergeSort, as_whole
from edgefuse.templates.sweep import sweep, vector_loop

_SHORTEST = 128
_VALUES = 256


def emit(context: KernelContext) -> bool:
    (node,) = context.group.anchors
    (x,), op = node.inputs, node.op
    assert isinstance(op, P.Sort)
    if x.dtype is BOOL or x.dtype.is_narrow or not E.same(x.shape[-1], node.output.shape[-1]):
        return False
    is_long = E.as_expr(x.shape[-1]) >= _SHORTEST
    for condition, kind in ((is_long, _RadixSort), (~is_long, MergeSort)):
        if condition is not E.FALSE:
            with context.only_when(condition):
                kind(context, op.descending).emit()
    return True


def _ordered(x: Expr, descending: bool) -> Expr:
    """An unsigned key that is least for the first."""
    whole, key = signed(x.dtype.itemsize), unsigned(x.dtype.itemsize)
    x = as_whole(x) if x.dtype.is_float else x
    x = x if x.dtype is key else (x ^ int(whole.lowest)).cast(key)
    return ~x if descending else x


class _RadixSort:
    def __init__(self, context: KernelContext, descending: bool) -> None:
        self.context, self.descending = context, descending
        (self.x,) = context.group.anchors[0].inputs
        self.keys = context.scratch("keys", unsigned(self.x.dtype.itemsize), 2 * self.x.size)
        self.places = context.scratch("places", I32, 2 * self.x.size)
        self.counts = context.builder.array("counts", I32, _VALUES)

    def emit(self) -> None:
        rows = (*self.x.shape[:-1], 1)
        sweep(self.context, "radix_sort", rows, self._sort, cost=32 * self.x.shape[-1])

    def _sort(self, row: P.Index) -> None:
        context, builder, length = self.context, self.context.builder, self.x.shape[-1]
        source = builder.let("base", 2 * E.flatten(row, E.exprs(self.x.shape)))
        destination, lanes = source + length, context.target.lanes

        def fill(n: Expr) -> None:
            key = _ordered(builder.let("x", context.load(self.x, (*row[:-1], n))), self.descending)
            builder.store(self.keys, source + n, key)
            builder.store(self.places, source + n, n.cast(I32))

        def finish(n: Expr) -> None:
            context.store((*row[:-1], n), ir.load(self.places, source + n))

        vector_loop(builder, "at", length, lanes, fill)
        for byte in range(self.keys.dtype.itemsize):
            self._move(8 * byte, source, destination)
            source, destination = destination, source
        vector_loop(builder, "at", length, lanes, finish)

    def _move(self, shift: int, source: Expr, destination: Expr) -> None:
        builder, length, counts = self.context.builder, self.x.shape[-1], self.counts

        def claim(n: Expr) -> tuple[Expr, Expr]:
            """The key of an entry, and its value's count before it."""
            key = builder.let("key", ir.load(self.keys, source + n))
            value = builder.let("value", ((key >> shift) & _VALUES - 1).cast(INDEX))
            count = builder.let("count", ir.load(counts, value))
            builder.store(counts, value, count + 1)
            return key, count.cast(INDEX)

        with builder.loop("value", _VALUES, step=16) as first:
            builder.store(counts, first + E.lane(16), E.const(0, I32))
        with builder.loop("at", length) as n:
            claim(n)
        total = builder.register("total", E.const(0, I32))
        with builder.loop("value", _VALUES) as value:
            count = builder.let("count", ir.load(counts, value))
            builder.store(counts, value, total)
            builder.assign(total, total + count)
        with builder.loop("at", length) as n:
            key, place = claim(n)
            builder.store(self.keys, destination + place, key)
            builder.store(self.places, destination + place, ir.load(self.places, source + n))
