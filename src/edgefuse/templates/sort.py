"""Top-k and sorting on a CPU.

Before, by the definition, the whole row is sorted and then cut:

    y = argsort(x)[0:k]

After, a heap holds the best `k` entries so far, with the worst of them on top:

    for n: if x[n] precedes the heap's top: replace the top with (x[n], n)
    for place from k - 1 down to 0: y[place] = pop the top

A sort of a whole row is left to `merge_sort`.
"""

from __future__ import annotations

import math

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, I32
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.merge_sort import MergeSort, is_before
from edgefuse.templates.sweep import sweep

Entry = tuple[Expr, Expr]
"""A key, and its int32 position in the row."""


def _precedes(a: Entry, b: Entry, descending: bool) -> Expr:
    ahead, behind = is_before(a[0], b[0], descending), is_before(b[0], a[0], descending)
    return ahead | (~behind & (a[1] < b[1]))


def emit_sort(context: KernelContext) -> None:
    (node,) = context.group.anchors
    assert isinstance(node.op, P.Sort)
    if E.same(node.inputs[0].shape[-1], node.output.shape[-1]):
        MergeSort(context, node.op.descending).emit()
    else:
        _by_heap(context, node.op.descending)


def _by_heap(context: KernelContext, descending: bool) -> None:
    """Keeps the best entries so far in a heap that has the worst of them on top."""
    (x,), shape = context.group.anchors[0].inputs, context.group.domain
    count, total = shape[-1], E.volume(shape)
    keys, places = context.scratch("keys", x.dtype, total), context.scratch("places", I32, total)
    last = math.nan if x.dtype.is_float else x.dtype.highest
    worst = (E.const(x.dtype.lowest if descending else last, x.dtype), E.const(I32.highest, I32))

    def body(row: P.Index) -> None:
        builder, base = context.builder, E.flatten(row, E.exprs(shape))

        def get(slot: Expr) -> Entry:
            key, place = ir.load(keys, base + slot), ir.load(places, base + slot)
            return builder.let("key", key), builder.let("place", place)

        def put(slot: Expr, entry: Entry) -> None:
            builder.store(keys, base + slot, entry[0])
            builder.store(places, base + slot, entry[1])

        def replace_top(entry: Entry, size: Expr) -> None:
            slot, sinking = (
                builder.register("slot", E.ZERO),
                builder.register("sinking", E.const(1, BOOL)),
            )
            with builder.repeat_while(sinking & (slot * 2 + 1 < size)):
                left = builder.let("left", slot * 2 + 1)
                right = E.minimum(left + 1, size - 1)
                child = builder.let(
                    "child", E.select(_precedes(get(left), get(right), descending), right, left)
                )
                worse = get(child)
                builder.assign(sinking, _precedes(entry, worse, descending))
                with builder.when(sinking):
                    put(slot, worse)
                    builder.assign(slot, child)
            put(slot, entry)

        with builder.loop("slot", count) as slot:
            put(slot, worst)
        with builder.loop("at", x.shape[-1]) as n:
            entry = (builder.let("key", context.load(x, (*row[:-1], n))), n.cast(I32))
            with builder.when(_precedes(entry, get(E.ZERO), descending)):
                replace_top(entry, E.as_expr(count))
        with builder.loop("done", count) as done:
            size = count - 1 - done
            context.store((*row[:-1], size), get(E.ZERO)[1])
            replace_top(get(size), size)

    sweep(context, "heap_sort", (*shape[:-1], 1), body, cost=8 * x.shape[-1])
