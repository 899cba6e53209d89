"""Attention's operands and results, seen by head of keys.

The queries of all the heads that share those keys are its *rows*: the first query of each such
head, then the second of each, and so on.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, DType
from edgefuse.expr import Expr
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.attention import Chain
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.arithmetic import choose_arithmetic
from edgefuse.templates.gpu.attention.softmax import Partial, Softmax
from edgefuse.templates.gpu.attention.tiles import Sizes
from edgefuse.templates.gpu.operands import is_half, narrowed

Place = tuple[Expr, Expr]
"""A query and its own head."""
_LEAST_QUERY_SCALE = 2.0**-5


class Heads:
    def __init__(self, context: KernelContext) -> None:
        self.context, self.chain = context, Chain(context)
        chain, options = self.chain, context.options
        self.count, self.rows = chain.heads // chain.shared, chain.queries * chain.shared
        samples = [context.load(x, P.axes_of(x.shape)) for x in (chain.q, chain.k, chain.v)]
        halves = options.precision == "fp16" and all(is_half(x, options) for x in samples)
        how = choose_arithmetic(chain.scoring, context.target, options, halves=halves, packs=False)
        self.sizes = Sizes(context.target, how, int(chain.depth), int(chain.columns))
        # A score that is only scaled can have its scale applied along with the softmax's own.
        product = E.var("sample", F32)
        logit = chain.logit(P.axes_of(chain.scoring.y.shape), product)
        scale = logit.args[1] if logit.op == "mul" and logit.args[0] is product else product
        self._is_scaled = scale.is_const and 2.0**-20 < scale.value < 1
        gain, self._query_scale = scale.value if self._is_scaled else 1.0, 1.0
        if how.is_matrix and (logit is product or (self._is_scaled and gain > _LEAST_QUERY_SCALE)):
            # Queries are about to be rounded anyway. Scaling them leaves powers of two.
            gain, self._query_scale = math.log(2), gain / math.log(2)
        self.softmax = Softmax(context, gain)

    def locate(self, head: Expr, row: Expr) -> Place:
        """A row past the end stands for the last."""
        row = self.context.builder.let("row", E.minimum(row, self.rows - 1), below=self.rows)
        return self._place(head, row)

    def _place(self, head: Expr, row: Expr) -> Place:
        return row // self.chain.shared, head * self.chain.shared + row % self.chain.shared

    def visible(self, head: Expr, top: Expr, rows: int) -> tuple[Expr, Expr]:
        """The start and stop of the keys that these rows may see."""
        shared = self.chain.shared
        last = E.minimum(top + rows, self.rows) - 1
        ends = self.chain.key_range(head * shared, top // shared, last // shared)
        start, stop = (self.context.builder.let("end", x) if ir.loads(x) else x for x in ends)
        return start, stop

    @property
    def is_causal(self) -> bool:
        """Whether the keys that a query sees grow with its position."""
        query = E.var("query", bounds=(0, E.LARGEST_SYMBOL))
        start, stop = self.chain.key_range(E.ZERO, query, query)
        return query in E.variables(stop) and query not in E.variables(start)

    def query(self, place: Place, channels: Expr, element: DType) -> Expr:
        x = self._load(self.chain.q, lambda at: (*place, at), channels, E.TRUE, element)
        return x if self._query_scale == 1 else (x.cast(F32) * self._query_scale).cast(element)

    def key(self, head: Expr, key: Expr, channels: Expr, valid: Expr, element: DType) -> Expr:
        first = head * self.chain.shared
        return self._load(self.chain.k, lambda at: (first, key, at), channels, valid, element)

    def value(self, head: Expr, key: Expr, columns: Expr, valid: Expr, element: DType) -> Expr:
        first = head * self.chain.shared
        return self._load(self.chain.v, lambda at: (first, at, key), columns, valid, element)

    def _load(
        self, x: Value, index: Callable[[Expr], P.Index], at: Expr, valid: Expr, element: DType
    ) -> Expr:
        """Zeros where not `valid`, and past the last channel."""
        lanes, size = at.lanes, self.sizes.columns if x is self.chain.v else self.sizes.depth
        valid &= (at if size % lanes else at - E.lane(lanes)) < size
        value = self.context.load(x, index(at), valid)
        value = narrowed(value, F16) if element is F16 else value
        plain = value.args[0] if value.op == "cast" else value
        is_padded = plain.op == "load" and plain.args[1] is valid
        return ir.splat(value if is_padded else E.select(valid, value, 0), lanes)

    def score(self, place: Place, keys: Expr, product: Expr, exists: Expr) -> Expr:
        if self._is_scaled:
            return E.select(exists, product, F32.lowest)
        return self.chain.logit((*place, keys), product, exists)

    def within(self, row: Expr, write: Callable[[Expr], None]) -> None:
        """Calls `write` if the row exists."""
        builder = self.context.builder
        with builder.when(row < self.rows):
            write(builder.let("row", row, below=self.rows))

    def store(self, head: Expr, row: Expr, columns: Expr, whole: Partial) -> None:
        place, peak = self._place(head, row), whole.peak * self.softmax.gain
        result = self.chain.result(*place, whole.total, peak, whole.weight)
        self.context.store((*place, columns), ir.splat(result, columns.lanes))
