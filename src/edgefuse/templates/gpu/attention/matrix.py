"""Attention on tensor cores. A warp takes 16 or 32 rows, and its scores never leave its registers.

    for round:
        scores = my queries @ transpose(local keys)
        weights = softmax's next terms(scores)
        totals += weights @ local values

The first product leaves each work-item with just those weights that the second wants from it.
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import F16, I32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.arithmetic import MMA_F16, TF32_NUDGE
from edgefuse.templates.gpu.attention.softmax import NOTHING, Partial
from edgefuse.templates.gpu.attention.walk import Walk
from edgefuse.templates.gpu.operands import join

_Sums = list[list[Expr]]
"""For each pair of a work-item's rows, and each eight columns: what one instruction adds to."""


def _rows_of(sums: _Sums) -> list[Expr]:
    return [join([ir.shuffle(x, [n, n + 1]) for x in pair]) for pair in sums for n in (0, 2)]


class MatrixWalk(Walk):
    run = 2

    def walk(self, start: Expr, stop: Expr) -> list[Partial]:
        builder, tile = self.builder, self.tile
        self._arithmetic = self.heads.sizes.arithmetic
        self._halves = self._arithmetic is MMA_F16
        self._lane, self._own = self.item % 32, self.slice * tile.slice_keys
        queries = [self._queries(n) for n in range(0, tile.item_rows, 2)]
        totals = self._sums(self.value_chunks * self._arithmetic.chunk)

        def shrink(factors: list[Expr]) -> None:
            for pair, *both in zip(totals, factors[::2], factors[1::2], strict=True):
                for total in pair:
                    builder.assign(total, total * ir.shuffle(join(both), [0, 0, 1, 1]))

        with self.rounds(start, stop) as first:
            n = E.lane(tile.item_keys)
            keys = first + self._own + n // 2 * 8 + self.member * 2 + n % 2
            weights = self.weigh(self._score(queries), first, keys, shrink)
            self.turn_to_values(first)
            (self._mix_halves if self._halves else self._mix_floats)(weights, totals)
        return self.partials([self._nudged(row) for row in _rows_of(totals)])

    def _nudged(self, x: Expr) -> Expr:
        """Makes up for both operands of a product being cut short."""
        return x if self._halves else x * TF32_NUDGE**2

    def _sums(self, columns: int) -> _Sums:
        return [
            [self.builder.register("sums", NOTHING, 4) for _ in range(columns // 8)]
            for _ in range(self.tile.item_rows // 2)
        ]

    def _queries(self, row: int) -> list[Expr]:
        """Of this row and the next: the first operand for each two chunks."""
        element, lanes = self._arithmetic.element, self._arithmetic.chunk // 4
        words = [
            self.heads.query(place, (chunk * 4 + self.member) * lanes + E.lane(lanes), element)
            for chunk in range(self.key_chunks)
            for place in self.places[row : row + 2]
        ]
        words = [E.bitcast(self._nudged(word), I32) for word in words]
        return [self.builder.let("q", join(words[n : n + 4])) for n in range(0, len(words), 4)]

    def _multiply(self, sums: _Sums, column: int, rows: list[Expr], columns: Expr) -> None:
        """`columns` has two words for each eight."""
        for n in range(columns.lanes // 2):
            b = ir.shuffle(columns, [2 * n, 2 * n + 1])
            for pair, a in zip(sums, rows, strict=True):
                total = pair[column // 8 + n]
                instructions.multiply_matrices(self.builder, self._arithmetic.name, total, a, b)

    def _score(self, queries: list[list[Expr]]) -> list[Expr]:
        sums, lane = self._sums(self.tile.slice_keys), self._lane
        for chunk in range(0, self.key_chunks, 2):
            for key in range(0, self.tile.slice_keys, 16):
                row = self._own + key + lane // 16 * 8 + lane % 8
                at = self.key_stage.position(row, chunk + lane // 8 % 2)
                keys = instructions.load_matrices(self.builder, self.local, at, transposed=False)
                self._multiply(sums, key, [pair[chunk // 2] for pair in queries], keys)
        return _rows_of(sums)

    def _mix_halves(self, weights: list[Expr], totals: _Sums) -> None:
        words, lane = [E.bitcast(row.cast(F16), I32) for row in weights], self._lane
        for key in range(0, self.tile.slice_keys, 16):
            rows = self._operands(words, key // 8)
            for chunk in range(0, self.value_chunks, 2):
                at = self.value_stage.position(self._own + key + lane % 16, chunk + lane // 16)
                values = instructions.load_matrices(self.builder, self.local, at, transposed=True)
                self._multiply(totals, chunk * 8, rows, values)

    def _mix_floats(self, weights: list[Expr], totals: _Sums) -> None:
        """The instruction is told that a member's two neighbouring keys lie four apart."""
        words = [E.bitcast(row, I32) for row in weights]
        for key in range(0, self.tile.slice_keys, 8):
            rows, own = self._operands(words, key // 4), self._own + key + self.member * 2
            for chunk in range(0, self.value_chunks, 2):
                at = self.value_stage.position(own + E.lane(2), chunk) + self._lane // 4
                values = self.builder.let("v", E.bitcast(ir.load(self.local, at), I32))
                self._multiply(totals, chunk * 4, rows, values)

    def _operands(self, words: list[Expr], first: int) -> list[Expr]:
        """Words `first` and the next, of each pair of rows."""
        count = words[0].lanes
        picks = [first, count + first, first + 1, count + first + 1]
        pairs = zip(words[::2], words[1::2], strict=True)
        return [self.builder.let("p", ir.shuffle(a, picks, b)) for a, b in pairs]
