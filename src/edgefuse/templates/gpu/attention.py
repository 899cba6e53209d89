"""A product, reductions over its rows, and a second product, as one kernel: attention.

Before, three launches pass the scores of every head through global memory:

    s = q @ transpose(k)
    p = softmax(s)
    y = p @ v

After, a work-group takes a few queries of one head, and their scores never leave local memory:

    for head, eight queries:            # work-groups
        local = q[head, queries] @ transpose(k[head]); barrier
        for query: local[query] = softmax(local[query]); barrier
        y[head, queries] = local @ v[head]

The second product may be missing, and the reductions need not be a softmax.

Where the number of keys is a symbol, the program holds the three launches too, with the scores in
scratch. They run whenever the keys are too many for the one kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Dim, Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.arithmetic import choose_arithmetic
from edgefuse.templates.gpu.contraction import emit_product
from edgefuse.templates.gpu.grid import chosen, place_group, typical
from edgefuse.templates.gpu.operands import Operands, Upstream, common_width
from edgefuse.templates.gpu.product import Product
from edgefuse.templates.gpu.rows import Rows, Team
from edgefuse.templates.gpu.tiles import Tile
from edgefuse.templates.layer import Layer, Sink
from edgefuse.templates.links import is_attention, row_point
from edgefuse.templates.sweep import shape_text

_ITEMS, _SMALL_TEAM = 128, 32
_MOST_KEYS = 256
_LOCAL_BYTES = 32 << 10
"""Enough for the largest tile, with its partial sums."""


def accepts_attention(
    first: Group, second: Group, tensor: Value, target: Target, options: Options
) -> bool:
    if target.max_group_size < _ITEMS or target.local_memory_bytes < _LOCAL_BYTES:
        return False
    if not is_attention(first, second, tensor):
        return False
    scoring = first.chain()[0]
    return int(E.as_expr(scoring.domain[-1]).lo) <= E.hint(_most_keys(scoring, target, options))


def _most_keys(scoring: Group, target: Target, options: Options) -> Dim:
    """Every few queries read all the keys again. Beyond this count, the larger tiles of separate
    kernels gain more than the two launches cost."""
    halves = options.precision == "fp16"
    how = choose_arithmetic(Layer(scoring), target, options, halves=halves, packs=False)
    most = _MOST_KEYS if how.is_matrix else _MOST_KEYS // 2
    return E.choose(scoring.domain[0], "lt", 4, _MOST_KEYS // 4, most)


def _tile(operands: Operands, queries: int) -> Tile:
    """All the work-items on `queries` rows. Those that the columns leave over take slices."""
    columns = 1 << (typical(operands.columns) - 1).bit_length()
    if operands.arithmetic.is_matrix:
        column_items = min(_ITEMS // 4, max(columns // 2, 8))
        tile = Tile(True, queries // 8, 2, 8, column_items, _ITEMS // 4 // column_items)
    else:
        column_items = min(16, max(columns // 4, 2))
        tile = Tile(False, queries // 2, 4, 2, column_items, _ITEMS // 2 // column_items)
    return replace(tile, unroll=min(-(-typical(operands.chunks) // tile.step_chunks), 2))


def emit_attention(context: KernelContext) -> None:
    scoring = context.group.chain()[0]
    keys, most = scoring.domain[-1], _most_keys(scoring, context.target, context.options)
    if isinstance(keys, int):
        most = keys
    fits = E.as_expr(keys) <= most
    with context.only_when(fits):
        _in_one_kernel(context)
    if fits is not E.TRUE:
        with context.only_when(~fits):
            _through_scratch(context, most)


def _in_one_kernel(context: KernelContext) -> None:
    builder, (scoring, reductions, *mixing) = context.builder, context.group.chain()
    (rows, heads, keys), operands = scoring.domain, Operands(context, Layer(scoring))
    counts = [16, 8] if typical(rows * heads) >= 64 * context.target.compute_units else [8, 16]
    queries = chosen(context, counts if operands.arithmetic.is_matrix else [8])
    pitch = E.ceil_div(min(int(E.as_expr(keys).hi), _MOST_KEYS), 4) * 4 + 4
    local = builder.array("scores", F32, int(queries * pitch), "local")
    scores = _Scores(context, local, lambda query, _, key: query % queries * pitch + key)
    (head, row_tile), grid = place_group(context, (heads, E.ceil_div(rows, queries)))

    def multiply(operands: Operands, store: Sink) -> None:
        tile = _tile(operands, queries)
        product, tiles = Product(operands, tile), E.ceil_div(operands.columns, tile.columns)
        with builder.loop("columns", tiles) as column_tile:
            product.compute(head, row_tile, column_tile, store)
            if tile.slices > 1 and E.as_expr(tiles) is not E.ONE:
                builder.barrier()

    multiply(operands, scores.keep)
    builder.barrier()
    scores.reduce(row_tile, head, _ITEMS // queries)
    if mixing:
        builder.barrier()
        multiply(scores.mixing_operands(), context.store)
    comment = f"scores of {shape_text(reductions.domain)}, {queries} rows a group"
    context.launch("attention" if mixing else "matmul_rows", comment, grid, [_ITEMS])


def _through_scratch(context: KernelContext, most: Dim) -> None:
    scoring, reductions, *mixing = context.group.chain()
    rows, heads, keys = scoring.domain
    pitch = E.ceil_div(keys, 4) * 4
    scratch = context.scratch("scores", F32, E.choose(keys, "le", most, 0, heads * rows * pitch))
    scores = _Scores(context, scratch, lambda query, head, key: (head * rows + query) * pitch + key)
    # These kernels never run at few keys, so their tiles are for more than the typical number.
    usual = max(typical(keys), 2 * E.hint(most))
    queries = usual if E.same(rows, keys) else typical(rows)
    operands = Operands(context, Layer(scoring))
    emit_product(operands, replace(operands.problem(), rows=queries, columns=usual), scores.keep)
    target = context.target
    plenty = E.as_expr(rows * heads) * _SMALL_TEAM >= target.compute_units * target.busy_items
    for size, when in ((_SMALL_TEAM, plenty), (_ITEMS, ~plenty)):
        if when is not E.FALSE:
            (head, row_tile), grid = place_group(context, (heads, E.ceil_div(rows, _ITEMS // size)))
            scores.reduce(row_tile, head, size)
            comment = f"rows of {shape_text(reductions.domain)}, {size} work-items each"
            with context.only_when(when):
                context.launch("rows", comment, grid, [_ITEMS])
    if mixing:
        operands = scores.mixing_operands()
        chunks = usual // operands.arithmetic.chunk
        emit_product(
            operands, replace(operands.problem(), rows=queries, chunks=chunks), context.store
        )


class _Scores:
    """The three steps, given where the score of a query, a head and a key is kept."""

    def __init__(
        self,
        context: KernelContext,
        buffer: ir.Buffer,
        position: Callable[[Expr, Expr, Expr], Expr],
    ) -> None:
        self.context, self.buffer, self.position = context, buffer, position
        self.scoring, self.reductions, *self.mixing = context.group.chain()

    def keep(self, point: P.Index, total: Expr) -> None:
        group = self.scoring
        assert group.result is not None
        value = self.context.evaluate(group, group.result, point, {group.anchors[0].output: total})
        self.context.builder.store(self.buffer, self.position(*point), value)

    def reduce(self, row_tile: Expr, head: Expr, size: int) -> None:
        """The work-group takes one tile of queries, with `size` work-items for each."""
        context, group, count = self.context, self.reductions, self.scoring.domain[0]
        number = row_tile * (_ITEMS // size) + ir.item_id(0, _ITEMS) // size
        query = context.builder.let("query", E.minimum(number, count - 1), below=count)
        row, exists = row_point(group, (query, head, E.ZERO)), number < count

        def supply(point: P.Index) -> None:
            assert self.scoring.result is not None
            score = ir.load(self.buffer, self.position(number, head, point[-1]), exists)
            context.supplied[self.scoring.result] = lambda *_: score

        team = Team(size, 1, _ITEMS, common_width(group.domain[-1], 4))
        rows = Rows(context, group, [len(group.domain) - 1], team, supply)
        results = rows.reduce(row)
        if group.result is None:
            rows.store(row, exists, results)
            return

        def overwrite(point: P.Index, counts: Expr) -> None:
            assert group.result is not None
            with context.builder.when(exists & counts):
                value = context.evaluate(group, group.result, point, results)
                context.builder.store(self.buffer, self.position(number, head, point[-1]), value)

        rows.walk(row, overwrite)

    def mixing_operands(self) -> Operands:
        assert self.reductions.result is not None

        def at(index: P.Index) -> Expr:
            # Rows have room for whole vectors, and the product masks the lanes past the last key.
            return ir.load(self.buffer, self.position(*index))

        return Operands(
            self.context, Layer(self.mixing[0]), Upstream(self.reductions.result, at, 1)
        )
