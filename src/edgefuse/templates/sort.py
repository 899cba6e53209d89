"""Top-k and sorting on a CPU.

Before, by the definition, the whole row is sorted and then cut:

    y = argsort(x)[0:k]

After, a heap holds the best `k` entries so far, with the worst of them on top:

    for n: if x[n] precedes the heap's top: replace the top with (x[n], n)
    for place from k - 1 down to 0: y[place] = pop the top

Most stretches of a long row hold nothing better than the top, which one look at a vector shows.
For a small `k` and many rows, each lane takes a row, and holds its best entries in registers.

A sort of a whole row is left to `merge_sort`.
"""

from __future__ import annotations

import math

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F32, F64, I32, DType, signed
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.merge_sort import MergeSort, as_whole, is_before
from edgefuse.templates.sweep import sweep

Entry = tuple[Expr, Expr]
"""A key, and its int32 position in the row."""
_MOST_IN_REGISTERS = 8
_LONGEST_IN_LANES = 2048


def _precedes(a: Entry, b: Entry, descending: bool) -> Expr:
    ahead, behind = is_before(a[0], b[0], descending), is_before(b[0], a[0], descending)
    return ahead | (~behind & (a[1] < b[1]))


def emit_sort(context: KernelContext) -> None:
    (node,) = context.group.anchors
    assert isinstance(node.op, P.Sort)
    if E.same(node.inputs[0].shape[-1], node.output.shape[-1]):
        MergeSort(context, node.op.descending).emit()
    elif _suits_lanes(context):
        _by_insertion(context, node.op.descending)
    else:
        _by_heap(context, node.op.descending)


def _suits_lanes(context: KernelContext) -> bool:
    *rows, count = context.group.domain
    (x,), target = context.group.anchors[0].inputs, context.target
    neighbours = next((n for n in reversed(E.hints(rows)) if n > 1), 1)
    is_few = isinstance(count, int) and count <= _MOST_IN_REGISTERS
    is_short = is_few and E.hint(x.shape[-1]) <= _LONGEST_IN_LANES
    return is_short and neighbours >= target.lanes and not target.has_work_groups


def _worst(dtype: DType, descending: bool) -> Entry:
    """An entry that every real one precedes."""
    last = math.nan if dtype.is_float else dtype.highest
    return E.const(dtype.lowest if descending else last, dtype), E.const(I32.highest, I32)


def _by_insertion(context: KernelContext, descending: bool) -> None:
    """Each new entry goes before the first that it precedes, and those after it move down."""
    (x,), (*rows, count) = context.group.anchors[0].inputs, context.group.domain

    def body(row: P.Index) -> None:
        builder, lanes = context.builder, max(position.lanes for position in row)
        is_float = x.dtype in (F32, F64)
        key, place = _worst(signed(x.dtype.itemsize) if is_float else x.dtype, descending)
        best = [
            (builder.register("key", key, lanes), builder.register("place", place, lanes))
            for _ in range(int(count))
        ]
        with builder.loop("at", x.shape[-1]) as n:
            given = context.load(x, (*row[:-1], n))
            new = builder.let("key", as_whole(given) if is_float else given), n.cast(I32)
            wins = [
                builder.let(
                    "wins", is_before(new[0], key, descending) | ((n <= rank) & (not is_float))
                )
                for rank, (key, _) in enumerate(best)
            ]
            for rank in reversed(range(len(best))):
                for part, register in enumerate(best[rank]):
                    moved = new[part]
                    if rank:
                        moved = E.select(wins[rank - 1], best[rank - 1][part], moved)
                    builder.assign(register, E.select(wins[rank], moved, register))
        for rank, (_, place) in enumerate(best):
            context.store((*row[:-1], rank), place)

    lanes, cost = context.target.lanes, 8 * x.shape[-1] * count
    sweep(context, "top_k", (*rows, 1), body, lanes=lanes, cost=cost)


def _by_heap(context: KernelContext, descending: bool) -> None:
    """Keeps the best entries so far in a heap that has the worst of them on top."""
    (x,), shape = context.group.anchors[0].inputs, context.group.domain
    count, total = shape[-1], E.volume(shape)
    keys, places = context.scratch("keys", x.dtype, total), context.scratch("places", I32, total)
    stretch = 1 if context.target.has_work_groups or x.dtype is BOOL else context.target.lanes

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
            put(slot, _worst(x.dtype, descending))

        def consider(n: Expr) -> None:
            entry = (builder.let("key", context.load(x, (*row[:-1], n))), n.cast(I32))
            with builder.when(_precedes(entry, get(E.ZERO), descending)):
                replace_top(entry, E.as_expr(count))

        length = E.as_expr(x.shape[-1])
        with builder.loop("from", length, step=stretch) as first:
            is_worth_it = builder.register("is_worth_it", E.TRUE)
            with builder.when(
                (first >= count) & (first + stretch <= length) & E.const(stretch > 1, BOOL)
            ):
                found = context.load(x, (*row[:-1], first + E.lane(stretch)))
                wins = is_before(found, get(E.ZERO)[0], descending)
                builder.assign(is_worth_it, ir.fold_lanes("or", builder.let("wins", wins)))
            stop = E.minimum(first + stretch, length)
            with builder.when(is_worth_it), builder.loop("at", stop, start=first) as n:
                consider(n)
        with builder.loop("done", count) as done:
            size = count - 1 - done
            context.store((*row[:-1], size), get(E.ZERO)[1])
            replace_top(get(size), size)

    sweep(context, "heap_sort", (*shape[:-1], 1), body, cost=8 * x.shape[-1])
