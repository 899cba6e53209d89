"""Non-maximum suppression, with a work-group for each class.

Each work-item holds a list of candidates. In a round, the group agrees on the best of them all and
keeps it. Each item then drops from its list the candidates that overlap that box.
"""

from __future__ import annotations

import math

from edgefuse import expr as E
from edgefuse.dtypes import I32, I64, INDEX
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.candidates import NO_KEY, box_at, key_of, limit_of, position_of, too_close
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.grid import place_group
from edgefuse.templates.sweep import shape_text

_MOST_ITEMS = 256


def emit_suppression(context: KernelContext) -> None:
    builder, target, scores = context.builder, context.target, context.group.anchors[0].inputs[1]
    boxes, length = scores.shape[2], context.group.domain[2]
    widest = min(_MOST_ITEMS, target.max_group_size, target.max_group_shape[0], target.busy_items)
    side = math.isqrt(widest)
    items = side * side
    row, grid = place_group(context, scores.shape[:2])
    item, lists = ir.item_id(0, items), context.scratch("candidates", I32, scores.size)
    own = builder.let("own", E.flatten((*row, E.ZERO), E.exprs(scores.shape)) + item)
    listed, best = builder.register("listed", E.ZERO), builder.register("best", NO_KEY)
    of_items, of_runs = (builder.array("keys", I64, count, "local") for count in (items, side))

    def append(position: Expr, score: Expr) -> None:
        builder.store(lists, own + listed * items, position.cast(I32))
        builder.assign(listed, listed + 1)
        builder.assign(best, E.maximum(best, key_of(score, position)))

    def greatest(keys: ir.Buffer, first: Expr) -> None:
        with builder.loop("other", side) as n:
            builder.assign(best, E.maximum(best, ir.load(keys, first + n)))

    def agree() -> None:
        """Makes `best` the greatest key of the whole group."""
        builder.store(of_items, item, best)
        builder.barrier()
        with builder.when(item < side):
            greatest(of_items, item * side)
            builder.store(of_runs, item, best)
        builder.barrier()
        greatest(of_runs, E.ZERO)

    with builder.loop("at", boxes, start=item, step=items) as n:
        score = builder.let("score", context.load(scores, (*row, n)))
        with builder.when(score.eq(score)):
            append(n, score)
    agree()
    limit, count = limit_of(context), builder.register("kept", E.ZERO)
    with builder.repeat_while((best > NO_KEY) & (count < limit)):
        chosen = builder.let("chosen", position_of(best))
        kept, before = box_at(context, row[0], chosen), builder.let("before", listed)
        with builder.when(item.eq(0)):
            context.store((*row, count), chosen.cast(I32))
        builder.assign(count, count + 1)
        builder.assign(listed, E.ZERO)
        builder.assign(best, NO_KEY)
        with builder.loop("entry", before) as n:
            position = builder.let("position", ir.load(lists, own + n * items).cast(INDEX))
            close = too_close(context, kept, box_at(context, row[0], position))
            with builder.when(position.ne(chosen) & ~close):
                append(position, context.load(scores, (*row, position)))
        agree()
    with builder.loop("slot", length, start=builder.let("end", count) + item, step=items) as n:
        context.store((*row, n), E.const(-1, I32))
    context.launch("suppress", f"suppress over {shape_text(scores.shape)}", grid, [items])
