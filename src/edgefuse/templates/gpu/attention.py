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
"""

from __future__ import annotations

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
from edgefuse.templates.gpu.grid import chosen, place_group
from edgefuse.templates.gpu.operands import Operands, Upstream, common_width
from edgefuse.templates.gpu.product import Product
from edgefuse.templates.gpu.rows import Rows, Team
from edgefuse.templates.gpu.tiles import Tile
from edgefuse.templates.layer import Layer, Sink
from edgefuse.templates.links import is_attention, row_point
from edgefuse.templates.sweep import shape_text

_ITEMS = 128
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
    queries, keys = E.hint(scoring.domain[0]), scoring.domain[-1]
    halves = options.precision == "fp16"
    how = choose_arithmetic(Layer(scoring), target, options, halves=halves, packs=False)
    # Every few queries read all the keys again. Beyond these counts, the larger tiles of separate
    # kernels gain more than the two launches cost.
    most = _MOST_KEYS // (1 if how.is_matrix else 2 if queries >= 4 else 4)
    return E.hint(keys) <= most and E.as_expr(keys).hi <= _MOST_KEYS


def _tile(operands: Operands, queries: int) -> Tile:
    """All the work-items on `queries` rows. Those that the columns leave over take slices."""
    columns = 1 << (E.hint(operands.columns) - 1).bit_length()
    if operands.arithmetic.is_matrix:
        column_items = min(_ITEMS // 4, max(columns // 2, 8))
        tile = Tile(True, queries // 8, 2, 8, column_items, _ITEMS // 4 // column_items)
    else:
        column_items = min(16, max(columns // 4, 2))
        tile = Tile(False, queries // 2, 4, 2, column_items, _ITEMS // 2 // column_items)
    return replace(tile, unroll=min(-(-E.hint(operands.chunks) // tile.step_chunks), 2))


class _Attention:
    def __init__(self, context: KernelContext) -> None:
        self.context = context
        self.scoring, self.reductions, *self.mixing = context.group.chain()
        self.rows, heads, keys = self.scoring.domain
        self.operands = Operands(context, Layer(self.scoring))
        plenty = E.hint(self.rows * heads) >= 64 * context.target.compute_units
        counts = [16, 8] if plenty else [8, 16]
        self.queries = chosen(context, counts if self.operands.arithmetic.is_matrix else [8])
        self.pitch = (-(-keys // 4) * 4 if isinstance(keys, int) else _MOST_KEYS) + 4
        self.scores = self.context.builder.array("scores", F32, self.queries * self.pitch, "local")
        (self.head, self.row_tile), self.grid = place_group(
            context, (heads, E.ceil_div(self.rows, self.queries))
        )

    def _position(self, query: Expr, key: Expr) -> Expr:
        return query % self.queries * self.pitch + key

    def _product(self, operands: Operands, store: Sink) -> None:
        tile = _tile(operands, self.queries)
        product = Product(operands, tile)
        tiles: Dim = E.ceil_div(operands.columns, tile.columns)
        with self.context.builder.loop("columns", tiles) as column_tile:
            product.compute(self.head, self.row_tile, column_tile, store)
            if tile.slices > 1 and E.as_expr(tiles) is not E.ONE:
                self.context.builder.barrier()

    def score(self) -> None:
        group = self.scoring

        def keep(point: P.Index, total: Expr) -> None:
            assert group.result is not None
            value = self.context.evaluate(
                group, group.result, point, {group.anchors[0].output: total}
            )
            self.context.builder.store(self.scores, self._position(point[0], point[2]), value)

        self._product(self.operands, keep)
        self.context.builder.barrier()

    def reduce(self) -> None:
        context, group, size = self.context, self.reductions, _ITEMS // self.queries
        slot = ir.item_id(0, _ITEMS) // size
        number = self.row_tile * self.queries + slot
        query = self.context.builder.let("query", E.minimum(number, self.rows - 1), below=self.rows)
        row, exists = row_point(group, (query, self.head, E.ZERO)), number < self.rows

        def supply(point: P.Index) -> None:
            assert self.scoring.result is not None
            score = ir.load(self.scores, self._position(slot, point[-1]), exists)
            context.supplied[self.scoring.result] = lambda *_: score

        team = Team(size, 1, _ITEMS, common_width(group.domain[-1], 4))
        rows = Rows(context, group, [len(group.domain) - 1], team, supply)
        results = rows.reduce(row)
        if group.result is None:
            rows.store(row, exists, results)
            return

        def overwrite(point: P.Index, counts: Expr) -> None:
            assert group.result is not None
            with self.context.builder.when(exists & counts):
                value = context.evaluate(group, group.result, point, results)
                self.context.builder.store(self.scores, self._position(slot, point[-1]), value)

        rows.walk(row, overwrite)
        self.context.builder.barrier()

    def mix(self) -> None:
        assert self.reductions.result is not None
        keys = self.scoring.domain[-1]
        whole = common_width(keys, 4) == 4

        def at(index: P.Index) -> Expr:
            exists = E.TRUE if whole else index[2] < keys
            return ir.load(self.scores, self._position(index[0], index[2]), exists)

        upstream = Upstream(self.reductions.result, at, 1)
        self._product(Operands(self.context, Layer(self.mixing[0]), upstream), self.context.store)


def emit_attention(context: KernelContext) -> None:
    kernel = _Attention(context)
    kernel.score()
    kernel.reduce()
    if kernel.mixing:
        kernel.mix()
    comment = f"scores of {shape_text(kernel.reductions.domain)}, {kernel.queries} rows a group"
    context.launch("attention" if kernel.mixing else "matmul_rows", comment, kernel.grid, [_ITEMS])
