"""The rows of an 8-bit depthwise convolution on NEON, for `bands`. Its ring holds plain bytes.

Before, in `depthwise`, each tap takes a multiply for every four channels:

    for i, j: sums[0:4] += int16(x[i, j, 0:4]) * int16(w[i, j, 0:4])

After, with `sdot`, the rows of a column are zipped once for all the outputs that use them:

    for j: sums[0:8] += dot(zip(x[0, j, 0:8], x[1, j, 0:8], x[2, j, 0:8]), w[j])

Without `sdot`, eight channels are multiplied at once, and two products are added in 16 bits.

A weight less its zero point may not fit a byte. It is then held as the sum of a few that do, and
the vectors of channels that have such a weight go over the window once for each.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I16, I32, INDEX, Array
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.cpu.depthwise import Depthwise, Uses

_ROWS = 4
"""Of a window, that are taken together."""
Weights = Callable[[Expr, int, int], Expr]
"""Loads some of a tap's bytes, given the first of them and their number."""


def _zipped(a: Expr, b: Expr) -> Expr:
    return ir.shuffle(a, [n + side * a.lanes for n in range(a.lanes) for side in (0, 1)], b)


class ByteDepthwise(Depthwise):
    @property
    def depth(self) -> int:
        return _ROWS

    def _packed(self, weights: Array) -> Array:
        """As `[term][vector][level][tap]`, and then rows within channels, or the other way."""
        terms: list[Array] = []
        lowest = -128 if self.format.dot else -127  # Two products of -128 would overflow 16 bits.
        while not terms or weights.any():
            terms.append(np.clip(weights, lowest, 127).astype(np.int8))
            weights = weights - terms[-1]
        held = np.stack(terms)
        self.term_size, self.terms = held[0].size // _ROWS, None
        if len(terms) > 1:
            counts = held.reshape(*held.shape[:2], -1).any(-1).sum(0, dtype=np.int8)
            self.terms = self.context.constant("terms", np.maximum(counts, 1))
        return np.ascontiguousarray(held if self.format.dot else held.swapaxes(-1, -2))

    def _add_window(self, totals: list[Expr], top: Expr, first: Expr, channels: Expr) -> None:
        vector = self._packed_channels(channels) // self.lanes
        count = 1 if self.terms is None else ir.load(self.terms, vector).cast(INDEX)
        with self.context.builder.loop("term", count) as self._term:
            super()._add_window(totals, top, first, channels)

    def _add_level(self, top: Expr, level: Expr, uses: Uses, channels: Expr) -> None:
        window = self.layer.window
        downs = [(window.size[0] - 1) % _ROWS + (level - 1) * _ROWS + n + 1 for n in range(_ROWS)]
        # Rows above the window have weights of 0, so any row can stand in for them.
        rows = [top + E.maximum(down, 0) * window.dilation[0] for down in downs if down.hi >= 0]

        def weights(tap: Expr, start: int, count: int) -> Expr:
            word = self._term * self.term_size + self._place(level, tap, channels)
            return ir.load(self.weights, word * _ROWS + start + E.lane(count))

        (self._add_dots if self.format.dot else self._add_products)(rows, uses, channels, weights)

    def _add_dots(self, rows: list[Expr], uses: Uses, channels: Expr, weights: Weights) -> None:
        builder, ring, lanes = self.context.builder, self.ring, self.lanes
        assert ring is not None
        loaded: dict[Expr, list[Expr]] = {}
        for column, users in uses.items():
            if column not in loaded:
                get = ring.get_two if column + 1 in uses else ring.get
                lines = [builder.let("x", get(row, column, channels)) for row in rows]
                a, b, c, d = (lines[:1] * _ROWS + lines)[-_ROWS:]
                pairs = [E.bitcast(_zipped(*pair), I16) for pair in ((a, b), (c, d))]
                for n in range(a.lanes // lanes):
                    picks = range(n * lanes, (n + 1) * lanes)
                    loaded[column + n] = [ir.shuffle(x, picks) for x in pairs]
            words = builder.let("words", E.bitcast(_zipped(*loaded[column]), I32))
            for total, tap in users:
                w = E.bitcast(weights(tap, 0, _ROWS * lanes), I32)
                builder.assign(total, ir.pinned(self.format.accumulate(total, words, w)))

    def _add_products(self, rows: list[Expr], uses: Uses, channels: Expr, weights: Weights) -> None:
        builder, ring, lanes = self.context.builder, self.ring, self.lanes
        assert ring is not None
        last = {total: column for column, users in uses.items() for total, _ in users}
        waiting: dict[Expr, Expr] = {}

        def add(total: Expr, products: Expr) -> None:
            builder.assign(total, ir.pinned(total + products.cast(I32)))

        for column, users in uses.items():
            lines = [builder.let("x", ring.get(row, column, channels)) for row in rows]
            for total, tap in users:
                for n, x in enumerate(lines, _ROWS - len(lines)):
                    product = ir.long_multiply(x, weights(tap, n * lanes, lanes))
                    if total in waiting:
                        add(total, waiting.pop(total) + product)
                    else:
                        waiting[total] = builder.let("product", product)
                if total in waiting and column is last[total]:
                    add(total, waiting.pop(total))
