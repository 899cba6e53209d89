"""Running sums, products and extremes, in which a work-group shares each row.

Before, one work-item walks a whole row:

    for row:                            # work-items
        for n: total += x[row, n]; y[row, n] = total

After, the work-items take a few neighbouring elements each, and tell each other their totals:

    for row, stretch:                   # a work-group for each row
        own = the running sums of my few elements
        y[my elements] = total + the totals of the work-items before me + own
        total += the totals of them all
"""

from __future__ import annotations

import math
from itertools import accumulate

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.operators import with_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.grid import place_group, typical, unrolled
from edgefuse.templates.sweep import shape_text

_EACH = 8
"""Elements that a work-item takes at a time."""
_SHORTEST = 128
_MOST_ITEMS = 256


def suits(context: KernelContext) -> bool:
    """Whether rows may be long, and are too few to fill the device."""
    group, target = context.group, context.target
    assert isinstance(group.op, P.Scan)
    rows = typical(E.volume(with_axis(group.domain, group.op.axis, 1)))
    is_long = E.as_expr(group.domain[group.op.axis]).hi >= _SHORTEST
    return is_long and rows < target.compute_units * target.busy_items // _EACH


def emit_scan(context: KernelContext) -> None:
    (node,), builder = context.group.anchors, context.builder
    op, (x,) = node.op, node.inputs
    assert isinstance(op, P.Scan)
    length, start = E.as_expr(x.shape[op.axis]), E.identity(op.kind, x.dtype)
    most = min(2 * length.hi / _EACH - 1, context.target.max_group_size, _MOST_ITEMS)
    items = 1 << int(most).bit_length() - 1
    row, grid = place_group(context, with_axis(x.shape, op.axis, 1))
    item, total = ir.item_id(0, items), builder.register("total", start)

    def join(a: Expr, b: Expr) -> Expr:
        return builder.let("sum", E.binary(op.kind, a, b))

    def point(at: Expr) -> P.Index:
        inside = builder.let("at", E.minimum(at, length - 1), below=x.shape[op.axis])
        return (*row[: op.axis], inside, *row[op.axis + 1 :])

    with builder.loop("stretch", length, step=items * _EACH, unroll=1) as first:
        places = [first + item * _EACH + n for n in range(_EACH)]
        points = list(map(point, places))
        own = list(accumulate([builder.let("x", context.load(x, at)) for at in points], join))
        before, whole = _across_items(context, op.kind, own[-1], items)
        before = join(total, before)
        for at, index, sums in zip(places, points, own, strict=True):
            with builder.when(at < length):
                context.store(index, join(before, sums))
        builder.assign(total, E.binary(op.kind, total, whole))
    comment = f"scan over {shape_text(x.shape)}, {items} work-items for each row"
    context.launch("scan", comment, grid, [items])


def _across_items(context: KernelContext, kind: str, own: Expr, items: int) -> tuple[Expr, Expr]:
    """What the work-items before this one have together, and what they all have. They are combined
    in runs, and then the runs are."""
    builder, item, start = context.builder, ir.item_id(0, items), E.identity(kind, own.dtype)
    run = 1 << math.ceil(math.log2(items) / 2)
    before, whole = builder.register("before", start), own
    for stride, count in ((1, run), (run, items // run)):
        shared = builder.array("totals", own.dtype, items, "local")
        builder.store(shared, item, whole)
        builder.barrier()
        place = item // stride % count
        earlier, whole = builder.register("earlier", start), builder.register("whole", start)
        with unrolled(context, "other", count) as n:
            builder.assign(earlier, E.select(n.eq(place), whole, earlier))
            other = ir.load(shared, item + (n - place) * stride)
            builder.assign(whole, E.binary(kind, whole, other))
        builder.assign(before, E.binary(kind, earlier, before))
    return before, whole
