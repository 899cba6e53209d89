"""What both attention kernels do with one query: find its keys, and weigh a stretch of them.

    start, stop = visible(query, head)
    peak = logits(row)              # row = scaled and masked products
    total = powers(row, peak)       # row = exp(row - peak)

Where a mask comes from data, a small kernel runs first. It goes through each row of the mask from
both ends, and notes where the visible keys start and stop, once for all the heads that share it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32, INDEX
from edgefuse.expr import Dim, Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.kernel.functions import softmax_power
from edgefuse.templates.attention import LOWEST_PEAK, Chain
from edgefuse.templates.context import KernelContext
from edgefuse.templates.sweep import sweep

_LINE_BYTES = 64


@dataclass(frozen=True)
class Stretch:
    """The vectors `start` to `stop` of a block of keys, which begins at the key `first`."""

    first: Expr
    start: Expr
    stop: Expr


class Softmax:
    def __init__(self, context: KernelContext, chain: Chain) -> None:
        self.context, self.chain, self.lanes = context, chain, context.target.lanes
        self._ranges: ir.Buffer | None = None
        if chain.has_mask:
            self._masks = chain.heads // chain.masked_alike
            self._ranges = context.scratch("ranges", INDEX, 2 * self._masks * chain.queries)
            rows, cost = (self._masks, chain.queries), chain.keys
            sweep(context, "attention_ranges", rows, self._find_range, cost=cost)

    def _range_at(self, query: Expr, mask: Expr) -> Expr:
        return 2 * (mask * self.chain.queries + query)

    def _find_range(self, row: P.Index) -> None:
        builder, chain, (mask, query) = self.context.builder, self.chain, row
        assert self._ranges is not None
        head = mask * chain.masked_alike
        first, last = (builder.let("limit", n) for n in chain.key_range(head, query, query))
        start, stop = builder.register("start", first), builder.register("stop", last)
        some = start < stop
        with builder.repeat_while(some & chain.is_hidden((query, head, start), some)):
            builder.assign(start, start + 1)
        with builder.repeat_while(some & chain.is_hidden((query, head, stop - 1), some)):
            builder.assign(stop, stop - 1)
        for n, limit in enumerate((E.select(some, start, first), E.select(some, stop, last))):
            builder.store(self._ranges, self._range_at(query, mask) + n, limit)

    def visible(self, head: Expr, count: int, first: Expr, last: Expr) -> tuple[Expr, Expr]:
        """Where the keys start and stop that count for the queries `first` to `last`, inclusive,
        in `count` heads from `head` on, which share their keys."""
        builder, chain = self.context.builder, self.chain
        if self._ranges is None:
            limits = chain.key_range(head, first, last)
        else:
            limits = (
                builder.register("start", E.as_expr(chain.keys)),
                builder.register("stop", E.ZERO),
            )
            with (
                builder.loop("member", 1 if chain.masked_alike % count == 0 else count) as member,
                builder.loop("query", last + 1, start=first) as query,
            ):
                at = self._range_at(query, (head + member) // chain.masked_alike)
                builder.assign(limits[0], E.minimum(limits[0], ir.load(self._ranges, at)))
                builder.assign(limits[1], E.maximum(limits[1], ir.load(self._ranges, at + 1)))
        return builder.let("start", limits[0]), builder.let("stop", limits[1])

    def stretch(self, first: Expr, length: int, start: Expr, stop: Expr) -> Stretch:
        """The vectors that cover the keys `start` to `stop` in the block of `length` at `first`."""
        low, high = (E.clamp(n - first, 0, length) for n in (start, stop))
        let, covering = self.context.builder.let, (high + self.lanes - 1) // self.lanes
        return Stretch(
            first, let("from", low // self.lanes), let("to", E.select(low < high, covering, 0))
        )

    def exists(self, keys: Expr) -> Expr:
        """Which of these keys there are. A vector is compared in 32 bits."""
        whole = keys < self.chain.keys
        if whole.lanes == 1:
            return whole
        lane = E.lane(keys.lanes)
        return lane.cast(I32) < E.minimum(self.chain.keys - (keys - lane), keys.lanes).cast(I32)

    def logits(self, query: Expr, head: Expr, keys: Stretch, scores: ir.Buffer, row: Expr) -> Expr:
        """Turns the products at `row` of `scores` into logits, and gives their peak."""
        builder, lanes = self.context.builder, self.lanes
        top = builder.register("top", LOWEST_PEAK, lanes)
        whole = builder.let("whole", (self.chain.keys - keys.first) // lanes)

        def visit(n: Expr, *, is_last: bool) -> None:
            at = n * lanes + E.lane(lanes)
            exists = self.exists(keys.first + at) if is_last else E.TRUE
            point, product = (query, head, keys.first + at), ir.load(scores, row + at)
            logit = builder.let("logit", self.chain.logit(point, product, exists))
            builder.store(scores, row + at, logit)
            builder.assign(top, larger(top, logit))

        with builder.loop("vector", E.minimum(keys.stop, whole), start=keys.start) as n:
            visit(n, is_last=False)
        if not E.same(self.chain.keys % lanes, 0):
            with builder.when(keys.stop > whole):
                visit(whole, is_last=True)
        peak = builder.let("peak", top)
        while peak.lanes > 1:
            half = peak.lanes // 2
            peak = larger(ir.shuffle(peak, range(half)), ir.shuffle(peak, range(half, 2 * half)))
        return peak

    def powers(self, keys: Stretch, scores: ir.Buffer, row: Expr, peak: Expr) -> Expr:
        """Turns logits into their powers, and gives a vector whose lanes add up to their total."""
        builder, lanes = self.context.builder, self.lanes
        total, peak = builder.register("total", E.const(0, F32), lanes), builder.let("peak", peak)
        with builder.loop("vector", keys.stop, start=keys.start) as n:
            at = row + n * lanes + E.lane(lanes)
            power = builder.let("power", softmax_power(ir.load(scores, at) - peak))
            builder.store(scores, at, power)
            builder.assign(total, total + power)
        return total

    def element(self, *, of_keys: bool, head: Expr, key: Expr, feature: Expr, exists: Expr) -> Expr:
        """Of the keys or the values. It is zero past the last feature, and where no key exists."""
        chain = self.chain
        if of_keys:
            valid = exists & (feature < chain.depth)
            return self.context.load_padded(chain.k, (head, key, feature), valid)
        valid = exists & (feature < chain.columns)
        return self.context.load_padded(chain.v, (head, feature, key), valid)

    def prefetch(self, element: Callable[[Expr], Expr], first: E.Operand, count: Dim) -> None:
        """Asks for the memory that `element` reads, for `count` features from `first` on."""
        for offset in range(0, int(count), _LINE_BYTES // F32.itemsize):
            at = E.as_expr(first) + offset
            others = ir.loads(element(at + 1))
            for load in ir.loads(element(at)):
                is_direct = load not in others and not ir.loads(load.args[0])
                if is_direct and offset * load.dtype.itemsize % _LINE_BYTES == 0:
                    self.context.builder.prefetch(load.attr, load.args[0])

    def prefetch_row(
        self, head: Expr, key: Expr, part: E.Operand = 0, parts: int = 1, *, of_keys: bool
    ) -> None:
        """Asks for one key or value, or for one of its `parts`. Past the end, for the last."""
        if self.lies_along_keys(of_keys=of_keys):
            return
        chain, load = self.chain, self.context.load
        key = self.context.builder.let("later", E.minimum(key, chain.keys - 1), below=chain.keys)
        count = E.ceil_div(chain.depth if of_keys else chain.columns, parts)
        self.prefetch(
            lambda at: (
                load(chain.k, (head, key, at)) if of_keys else load(chain.v, (head, at, key))
            ),
            E.as_expr(part) * count,
            count,
        )

    def lies_along_keys(self, *, of_keys: bool) -> bool:
        """Whether the keys, or the values, are stored transposed."""
        chain, lanes = self.chain, self.lanes
        head, key = P.axes_of((chain.heads, chain.keys))

        def is_dense(key: Expr, feature: Expr) -> bool:
            index = (head, key, feature) if of_keys else (head, feature, key)
            return ir.is_dense(self.context.load(chain.k if of_keys else chain.v, index))

        size = int(chain.depth if of_keys else chain.columns)
        feature = E.coordinate("feature", E.const(math.ceil(size / lanes)))
        along_features = is_dense(key, feature * lanes + E.lane(lanes))
        return not along_features and is_dense(key * lanes + E.lane(lanes), feature)


def larger(a: Expr, b: Expr) -> Expr:
    """A maximum in one instruction. It passes over a NaN in `b`, whose power is NaN anyway."""
    return E.select(a < b, b, a)
