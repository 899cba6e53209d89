"""Top-k and sorting.

Before, by the definition, the whole row is sorted and then cut:

    y = argsort(x)[0:k]

After, on a CPU, a heap holds the best `k` entries so far, with the worst of them on top:

    for n: if x[n] precedes the heap's top: replace the top with (x[n], n)
    for place from k - 1 down to 0: y[place] = pop the top

On a GPU, unless the row is very long, each work-item finds the rank of one entry by counting:

    for n:                              # work-items
        rank = the number of entries that precede x[n]
        if rank < k: y[rank] = n

Any other sort of a whole row is left to `merge_sort`.
"""

from __future__ import annotations

import math

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, I32, INDEX
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.merge_sort import MergeSort
from edgefuse.templates.sweep import sweep

Entry = tuple[Expr, Expr]
"""A key, and its int32 position in the row."""
_LONGEST_RANKED = 1 << 15


def _precedes(a: Entry, b: Entry, descending: bool) -> Expr:
    def above(x: Expr, y: Expr) -> Expr:
        return (x > y) | (E.is_nan(x) & ~E.is_nan(y))

    first, second = (a[0], b[0]) if descending else (b[0], a[0])
    return above(first, second) | (~above(second, first) & (a[1] < b[1]))


def emit_sort(context: KernelContext) -> None:
    (node,) = context.group.anchors
    assert isinstance(node.op, P.Sort)
    extent = node.inputs[0].shape[-1]
    is_short = context.target.has_work_groups and E.as_expr(extent).hi <= _LONGEST_RANKED
    if E.same(extent, node.output.shape[-1]) and not is_short:
        MergeSort(context, node.op.descending).emit()
        return
    length = E.hint(node.inputs[0].shape[-1])
    ranked = context.target.has_work_groups and length <= _LONGEST_RANKED
    (_by_rank if ranked else _by_heap)(context, node.op.descending)


def _by_rank(context: KernelContext, descending: bool) -> None:
    (x,), count = context.group.anchors[0].inputs, context.group.domain[-1]

    def body(point: P.Index) -> None:
        builder = context.builder
        own = (builder.let("key", context.load(x, point)), point[-1].cast(I32))
        rank = builder.register("rank", E.ZERO)
        with builder.loop("other", x.shape[-1]) as n:
            other = (context.load(x, (*point[:-1], n)), n.cast(I32))
            builder.assign(rank, rank + _precedes(other, own, descending).cast(INDEX))
        with builder.when(rank < count):
            context.store((*point[:-1], builder.let("place", rank, below=count)), own[1])

    sweep(context, "rank_sort", x.shape, body)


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

    sweep(context, "heap_sort", (*shape[:-1], 1), body, cost=8 * E.hint(x.shape[-1]))
