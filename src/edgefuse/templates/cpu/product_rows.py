"""A product of two activations and reductions over its rows, as one kernel.

Before, two kernels pass the products of every head through memory:

    for head, query, key: s[head, query, key] = dot(q[head, query], k[head, key])
    for head, query: p[head, query] = softmax(s[head, query])

After, the products of one block of queries exist only in a thread's scratch:

    for head, block of queries:         # tasks share these out
        scratch = q[head, block] @ transpose(k[head])
        for query in block: p[head, query] = softmax(scratch[query])

The reductions need not be a softmax. One that a second product follows is `attention`.
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32
from edgefuse.expr import Dim, Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import dots, tiles
from edgefuse.templates.cpu.extents import round_up
from edgefuse.templates.cpu.formats import OperandFormat
from edgefuse.templates.cpu.operands import CopiedPanels
from edgefuse.templates.cpu.scratch import growing_room, thread_scratch
from edgefuse.templates.cpu.sums import Product
from edgefuse.templates.layer import Layer
from edgefuse.templates.links import row_point
from edgefuse.templates.rows import spans_row
from edgefuse.templates.sweep import count_tasks, shape_text, share, task_loop, vector_loop

_FORMAT = OperandFormat(F32, F32, F32)


def suits(first: Group, second: Group, tensor: Value) -> bool:
    """Rows are reduced in whole vectors, so nothing but the products may be read along them."""
    own = {tensor, *(node.output for node in second.nodes)}
    others = [x for node in second.nodes for x in node.inputs if x not in own]
    return (
        not Layer(first).is_tiny
        and all(E.exprs(x.shape[-1:]) in ((), (E.ONE,)) for x in others)
        and all(isinstance(n.op, P.Map | P.Reduce) or n.inputs[0] in own for n in second.nodes)
        and not any(isinstance(node.op, P.Gather | P.Concat) for node in second.nodes)
    )


class ProductRows:
    def __init__(self, context: KernelContext) -> None:
        self.context, self.builder, self.lanes = context, context.builder, context.target.lanes
        scoring, self.reductions = context.group.chain()
        self.layer = Layer(scoring)
        self.queries, self.heads, self.keys = scoring.domain
        rows, columns = (tiles.covered(n) for n in (self.queries, self.keys))
        heights = range(1, tiles.MOST_POINTERS + 1)
        self.tile = tiles.choose_tile(context.target, _FORMAT, rows, columns, heights)
        self.count = E.ceil_div(self.queries, self.tile.rows)
        self.pitch = round_up(self.keys, self.lanes) + self.lanes

        heads, count, keys = (E.larger(n, 1) for n in (self.heads, self.count, self.keys))
        work = self.heads * self.queries * self.keys * (self.layer.depth + 16) // 8
        self.tasks = count_tasks(context, work, self.heads * self.count)
        room = growing_room(context, context.target.l2_bytes // 4)
        fitting = E.larger(room // (4 * keys * self.tile.rows), 8)
        shares = E.larger(E.ceil_div(self.tasks, heads), 1)
        self.block = E.larger(E.smaller(fitting, E.ceil_div(count, shares)), 1)
        self.blocks = E.ceil_div(self.count, self.block)
        size = (self.block * self.tile.rows + 1) * self.pitch
        self.scores, self.start = thread_scratch(context, "scores", F32, size, self.tasks)

    def _position(self, query: Expr, key: Expr) -> Expr:
        """The row before the first holds the terms of the last reduction."""
        return self.start + (query - self._base + 1) * self.pitch + key

    def emit(self) -> None:
        context, builder = self.context, self.builder
        with task_loop(builder, "unit", self.tasks, self.heads * self.blocks) as unit:
            self._head, block = E.unflatten(unit, E.exprs((self.heads, self.blocks)))
            self._tiles = [builder.let("tile", n) for n in share(block, self.blocks, self.count)]
            self._base = tiles.first_row(context, self.tile, self._tiles[0], self.queries)
            few = dots.is_preferred(context, self.layer)
            if few is not E.FALSE:
                with builder.when(few):
                    self._score_few_queries()
            with builder.when(~few):
                self._score()
            last = E.minimum(self._tiles[1] * self.tile.rows, self.queries)
            with builder.loop("query", last, start=self._base) as query:
                self._reduce(builder.let("query", query, below=self.queries))
        comment = f"scores of {shape_text(self.reductions.domain)}"
        context.launch("matmul_rows", comment, [self.tasks])

    def _score_few_queries(self) -> None:
        """Reads each key where it is: copying them into panels would cost more than the sums."""
        context, layer = self.context, self.layer
        assert layer.group.result is not None
        last = E.minimum(self._tiles[1] * self.tile.rows, self.queries)
        with (
            self.builder.loop("query", last, start=self._base) as query,
            self.builder.loop("key", self.keys) as key,
        ):
            point = self.builder.let("query", query, below=self.queries), self._head, key
            (total,) = dots.sums(context, layer, [point])
            score = context.evaluate(layer.group, layer.group.result, point, {layer.y: total})
            self.builder.store(self.scores, self._position(query, key), score)

    def _score(self) -> None:
        context, layer, tile, head = self.context, self.layer, self.tile, self._head
        weights = CopiedPanels(context, layer, _FORMAT, tile, self.tasks)
        lower = tiles.lower_heights(tile, self.queries)[:1]
        sizes = layer.y.shape[-1], (), layer.depth
        product = Product(self.context, _FORMAT, tile, weights, *sizes, lower, self.queries)

        def keep(query: Expr, key: Expr, total: Expr) -> None:
            score = layer.result(context, (query, head, key), total)
            self.builder.store(self.scores, self._position(query, key), score)

        def panel(column: Expr, width: Dim | Expr) -> None:
            with self.builder.loop("tile", self._tiles[1], start=self._tiles[0]) as n:
                number = self.builder.let("tile", n, below=self.count)
                query = tiles.tile_rows(self.context, tile, number, self.queries)
                product.compute(
                    lambda n, _, at: context.load(layer.x, (query(n), head, at)),
                    width,
                    lambda n, at, y: keep(query(n), column + at, y),
                    tiles.rows_left(tile.rows, query(0), self.queries),
                    adjacent=False,
                )

        product.each_panel(head, E.ZERO, E.as_expr(product.panels), panel)

    def _reduce(self, query: Expr) -> None:
        context, builder, group = self.context, self.builder, self.reductions
        results: dict[Value, Expr] = {}
        vectors, kept = E.ceil_div(self.keys, self.lanes), group.anchors[-1].inputs[0]
        if kept not in group.members or kept.dtype is not F32:
            kept = group.anchors[-1].output  # Known anyway, so nothing is kept.

        def visit(keys: Expr, *, last: bool = False) -> tuple[P.Index, dict[Value, Expr]]:
            score = ir.load(self.scores, self._position(query, keys))
            assert self.layer.group.result is not None
            context.supplied[self.layer.group.result] = lambda *_: score
            terms = {kept: ir.load(self.scores, self.start + keys)} if last else {}
            return row_point(group, (query, self._head, keys)), terms | results

        for anchor in group.anchors:
            assert isinstance(anchor.op, P.Reduce)
            kind, (x,) = anchor.op.kind, anchor.inputs
            total = builder.register("total", E.identity(kind, x.dtype), self.lanes)
            with builder.loop("key", vectors) as n:
                keys = n * self.lanes + E.lane(self.lanes)
                term = builder.let("term", context.evaluate(group, x, *visit(keys)))
                if x is kept and anchor is group.anchors[-1]:
                    builder.store(self.scores, self.start + keys, term)
                left = E.minimum(self.keys - n * self.lanes, self.lanes).cast(I32)
                term = E.select(
                    E.lane(self.lanes).cast(I32) < left, term, E.identity(kind, x.dtype)
                )
                builder.assign(total, E.binary(kind, total, term))
            results[anchor.output] = builder.let("result", ir.fold_lanes(kind, total))

        context.store(*visit(E.ZERO), lambda y: not spans_row(group, y))
        vector_loop(
            builder, "key", self.keys, self.lanes,
            lambda at: context.store(*visit(at, last=True), lambda y: spans_row(group, y)),
        )  # fmt: skip
