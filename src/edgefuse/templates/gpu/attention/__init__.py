"""A product, a softmax and a product, as one kernel: attention.

Before, three launches pass the scores of every head through global memory:

    s = q @ transpose(k)
    p = softmax(s)
    y = p @ v

After, a work-group takes some queries, and holds their scores for only a few keys at a time:

    for head of keys, tile of its queries:      # work-groups
        for round of the keys that the tile can see:
            s = q[tile] @ transpose(k[round])
            total = total * shrink + exp(s - peak) @ v[round]
        y[tile] = total / weight

A few queries would leave the device idle, so their work-items share out the keys. Many keys are
shared among work-groups too, and a second kernel merges what those leave in scratch. Where the
sizes are symbols, the program holds each of these, and the sizes of a run pick among them.
"""

from __future__ import annotations

import math
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.target import Target
from edgefuse.templates.attention import is_softmax
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.arithmetic import Arithmetic
from edgefuse.templates.gpu.attention import tiles
from edgefuse.templates.gpu.attention.heads import Heads
from edgefuse.templates.gpu.attention.matrix import MatrixWalk
from edgefuse.templates.gpu.attention.plain import BlockWalk, DotWalk
from edgefuse.templates.gpu.attention.softmax import Partial, Records
from edgefuse.templates.gpu.attention.tiles import Problem, Sizes, Tile
from edgefuse.templates.gpu.grid import chosen, place_group, typical
from edgefuse.templates.layer import Layer
from edgefuse.templates.links import is_attention
from edgefuse.templates.sweep import shape_text

_WALKS: dict[str, type[MatrixWalk | BlockWalk | DotWalk]] = {
    "matrix": MatrixWalk,
    "blocks": BlockWalk,
    "dots": DotWalk,
}
_FEW_QUERIES = 4
_SHORT = 384
"""Keys that one work-group walks in less time than a second launch takes."""
_MOST_PARTS, _MERGERS = 32, 8
_LONG = 2048
"""Queries and keys that the second tile of a program for every size is chosen for."""


def accepts_attention(first: Group, second: Group, tensor: Value, target: Target) -> bool:
    if not is_attention(first, second, tensor):
        return False
    if isinstance(second.op, P.Reduce):
        return True
    depth, columns = Layer(first.chain()[0]).depth, second.domain[-1]
    return (
        isinstance(depth, int)
        and isinstance(columns, int)
        and depth * columns > 0
        and is_softmax(first, tensor)
        and tiles.has_tiles(Sizes(target, Arithmetic("fma", F32, F32), depth, columns))
    )


def emit_attention(context: KernelContext) -> None:
    heads = Heads(context)
    queries = E.as_expr(heads.chain.queries)
    few = queries <= _FEW_QUERIES
    if context.target.busy_items == 1:
        few = few if few.is_const else E.FALSE
    if few is not E.TRUE:
        with context.only_when(~few):
            _for_many_queries(heads)
    if few is not E.FALSE:
        with context.only_when(few):
            _for_few_queries(heads)


def _for_many_queries(heads: Heads) -> None:
    context, chain = heads.context, heads.chain
    rows = max(typical(chain.queries), _FEW_QUERIES + 1) * chain.shared
    usual = Problem(heads.sizes, typical(heads.count), rows, typical(chain.keys), heads.is_causal)
    tile, large = chosen(context, tiles.ranked(usual)), E.FALSE
    if not isinstance(heads.count * heads.rows, int) and context.target.busy_items > 1:
        keys = chain.keys if isinstance(chain.keys, int) else _LONG
        long = replace(usual, rows=max(rows, _LONG * chain.shared), keys=keys)
        other = tiles.ranked(long)[0]
        if tiles.cycles(long, tile) > 1.2 * tiles.cycles(long, other):
            while tiles.cycles(at := replace(long, rows=rows), tile) < tiles.cycles(at, other):
                rows = min(2 * rows, long.rows)
            large = E.as_expr(heads.count * heads.rows) > usual.heads * max(
                rows * 3 // 4, usual.rows
            )
            large &= E.as_expr(heads.rows) > other.rows // 2
            _whole(heads, other, large)
    _whole(heads, tile, ~large)


def _for_few_queries(heads: Heads) -> None:
    target, chain = heads.context.target, heads.chain
    sharing = tiles.for_few_rows(heads.sizes, chain.shared)
    groups = typical(heads.count) * chain.shared // sharing.rows
    wanted = target.compute_units * target.busy_items // (groups * sharing.items)
    if (parts := min(wanted, _MOST_PARTS)) < 2:
        _whole(heads, sharing, E.TRUE)
        return
    parts -= parts % _MERGERS * (parts > _MERGERS)
    short = E.as_expr(chain.keys) <= _SHORT
    # While there are compute units to spare, each head is quicker on its own.
    alone = typical(chain.heads) <= target.compute_units
    _whole(heads, tiles.for_few_rows(heads.sizes, 1, 512) if alone else sharing, short)
    if short is not E.TRUE:
        with heads.context.only_when(~short):
            _in_parts(heads, sharing, parts)


def _launch(heads: Heads, tile: Tile, grid: list[Expr], detail: str = "") -> None:
    name = heads.sizes.arithmetic.name if tile.form == "matrix" else tile.form
    comment = f"attention of {shape_text(heads.chain.scoring.y.shape)}\n{name}, {tile}{detail}"
    heads.context.launch("attention", comment, grid, [tile.items])


def _whole(heads: Heads, tile: Tile, when: Expr) -> None:
    if when is E.FALSE:
        return
    count = E.ceil_div(heads.rows, tile.rows)
    (number, head), grid = place_group(heads.context, (count, heads.count))
    # Under a causal mask the last rows take longest, so they start first.
    top = heads.context.builder.let("tile", count - 1 - number, below=count) * tile.rows

    def deliver(row: Expr, columns: Expr, whole: Partial) -> None:
        heads.within(row, lambda row: heads.store(head, row, columns, whole))

    walk = _WALKS[tile.form](heads, tile, head, top)
    if isinstance(walk, DotWalk) and heads.context.target.overlaps_launches:
        walk.prefetch(E.ZERO, E.as_expr(heads.chain.keys))
    walk.compute(*heads.visible(head, top, tile.rows), deliver)
    with heads.context.only_when(when):
        _launch(heads, tile, grid)


def _in_parts(heads: Heads, tile: Tile, parts: int) -> None:
    """The grids do not depend on the number of keys."""
    context, columns = heads.context, heads.sizes.columns
    rows = heads.count * E.smaller(heads.rows, _FEW_QUERIES * heads.chain.shared)
    scratch = context.scratch("parts", F32, rows * parts * tiles.record_words(columns))
    records = Records(scratch, columns)

    shape = (heads.count, E.ceil_div(heads.rows, tile.rows), parts)
    (head, number, part), grid = place_group(context, shape)

    def share_of(start: Expr, stop: Expr) -> tuple[Expr, Expr]:
        share = (E.maximum(stop - start, 0) + (parts - 1)) // parts
        start = context.builder.let("start", start + part * share)
        return start, context.builder.let("stop", E.minimum(start + share, stop))

    walk = _WALKS[tile.form](heads, tile, head, number * tile.rows)
    if isinstance(walk, DotWalk) and context.target.overlaps_launches:
        walk.prefetch(*share_of(E.ZERO, E.as_expr(heads.chain.keys)))
    start, stop = share_of(*heads.visible(head, number * tile.rows, tile.rows))

    def keep(row: Expr, at: Expr, partial: Partial) -> None:
        def write(row: Expr) -> None:
            records.write(context, (head * heads.rows + row) * parts + part, at, partial)

        heads.within(row, write)

    walk.compute(start, stop, keep)
    _launch(heads, tile, grid, f", {parts} parts")
    _merge(heads, records, parts, math.gcd(tile.items, 128))


def _merge(heads: Heads, records: Records, parts: int, items: int) -> None:
    """Where there are shuffles, a few work-items share the parts of each run of columns."""
    context, columns = heads.context, heads.sizes.columns
    sharers = math.gcd(parts, _MERGERS) if context.target.has_shuffles else 1
    width = math.gcd(columns, sharers, 4)
    runs, item = columns // width, ir.item_id(0, items)
    counts = heads.count, heads.rows, -(-runs * sharers // items)
    (head, row, number), grid = place_group(context, counts)
    run, first = (number * items + item) // sharers, (head * heads.rows + row) * parts
    at = context.builder.let("run", E.minimum(run, runs - 1), below=runs) * width + E.lane(width)
    own = heads.softmax.merge(
        parts // sharers, lambda n: records.read(first + n * sharers + item % sharers, at)
    )
    whole = heads.softmax.merge_lanes(own, 1, sharers)
    with context.builder.when((run < runs) & (item % sharers).eq(0)):
        heads.store(head, row, at, whole)
    context.launch("attention_merge", f"{parts} parts of {columns} columns", grid, [items])
