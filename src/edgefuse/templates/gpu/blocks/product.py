"""The tile function of block products.

Before, each code becomes a float weight:

    for k: y += x[k] * (code[k] - zero) * scale

After, a step's codes are multiplied as the bytes that they are, four at a time or on a tensor core,
and the zero point and the scales are applied to the step's sum:

    for step: y += (dot(x, codes) - zero * dot(x, ones)) * scale * unit
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import F32, I8, I32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.blocks.inputs import Prepared
from edgefuse.templates.gpu.blocks.panels import PANEL, Panels
from edgefuse.templates.gpu.blocks.tiles import Tile
from edgefuse.templates.gpu.grid import unrolled
from edgefuse.templates.gpu.operands import join

_BYTE_ONES, _HALF_ONES = 0x01010101, 0x00010001
_LEAST_HALF = 2.0**-24
"""A code, read as the bits of a half, is that many of these."""
_WHOLE_FLOATS = 0x4B000000
"""The bits of 2**23. A code in the lowest ones adds itself to that, with no conversion."""


@dataclass(frozen=True)
class _Step:
    """What a work-item has of one column's step."""

    codes: Expr
    zero: Expr
    scale: Expr


def multiply(
    context: KernelContext,
    weights: Sequence[Panels],
    prepared: Prepared,
    tile: Tile,
    top: Expr,
    left: Expr,
) -> None:
    """One tile, by the whole work-group. `top` and `left` are its first row and column."""
    product = _Product(context, weights, prepared, tile, top, left)
    product.add_up()
    product.store()


class _Product:
    def __init__(
        self,
        context: KernelContext,
        weights: Sequence[Panels],
        prepared: Prepared,
        tile: Tile,
        top: Expr,
        left: Expr,
    ) -> None:
        self.context, self.builder, self.blocks = context, context.builder, prepared.blocks
        self.weights, self.prepared, self.tile = weights, prepared, tile
        self.top, self.left, self.item = top, left, ir.item_id(0, tile.items)
        shape = (tile.down, tile.across, tile.slices, PANEL, tile.team // PANEL)
        self.down, self.across, self.slice, self.lane, self.quarter = E.unflatten(
            self.item, E.exprs(shape)
        )
        self.count = tile.team_rows // 4 if tile.is_matrix else tile.team_rows
        """Rows that a work-item has sums for."""
        self.rows = [self._row(self._result_row(E.const(n))) for n in range(self.count)]
        first, panels = left // PANEL + self.across * tile.team_panels, self.blocks.columns
        panels = -(-panels // PANEL)
        self.panels = [self._within("panel", first + n, panels) for n in range(tile.team_panels)]
        self.totals = [
            [self.builder.register("total", E.const(0, F32)) for _ in self.rows]
            for _ in range(len(weights) * tile.team_panels)
        ]
        """By product and panel, and then by row."""

    def _within(self, stem: str, number: Expr, count: E.Dim) -> Expr:
        """What lies past the end stands for the last."""
        return self.builder.let(stem, E.minimum(number, count - 1), below=count)

    def _row(self, in_tile: Expr) -> Expr:
        return self._within("row", self.top + in_tile, self.blocks.rows)

    def _result_row(self, n: Expr) -> Expr:
        own = n // 2 * 8 + self.quarter * 2 + n % 2 if self.tile.is_matrix else n
        return self.down * self.tile.team_rows + own

    def _result_column(self, n: Expr) -> Expr:
        return (self.across * self.tile.team_panels + n) * PANEL + self.lane

    def add_up(self) -> None:
        tile, rounds = self.tile, -(-self.weights[0].steps // self.tile.slices)
        # A batch outside the loop can have its weights on their way before the input is ready.
        ahead = min(tile.unroll, rounds) * self.prepared.is_local
        self._batch(E.ZERO, ahead)
        if rounds > ahead:
            with self.builder.loop("batch", -(-(rounds - ahead) // tile.unroll), unroll=1) as batch:
                self._batch(ahead + batch * tile.unroll, tile.unroll)

    def _batch(self, first: Expr, count: int) -> None:
        numbers = [(first + n) * self.tile.slices + self.slice for n in range(count)]
        total = self.weights[0].steps
        steps = [self._within("step", number, total) for number in numbers]
        loaded = [
            [self._load(w, panel, step) for w in self.weights for panel in self.panels]
            for step in steps
        ]
        sums = self._by_floats if self.prepared.element is F32 else self._by_dots
        for number, step, columns in zip(numbers, steps, loaded, strict=True):
            parts = (self._by_matrices if self.tile.is_matrix else sums)(step, columns)
            units = [self.builder.let("unit", self.prepared.unit(row, step)) for row in self.rows]
            with self.builder.when(number < total):
                for column, totals, line in zip(columns, self.totals, parts, strict=True):
                    for unit, into, part in zip(units, totals, line, strict=True):
                        scale = column.scale if unit.is_const else column.scale * unit
                        self.builder.assign(into, E.fma(part.cast(F32), scale, into))

    def _load(self, weights: Panels, panel: Expr, step: Expr) -> _Step:
        let, place, words = self.builder.let, (panel, self.lane, step), E.lane(weights.words)
        if self.tile.is_matrix:  # The words that hold this quarter's two quads.
            words = self.quarter * 2 // weights.quads + E.lane(1 + (weights.quads == 1))
        codes = let("codes", weights.codes(*place, words))
        return _Step(codes, let("zero", weights.zero(*place)), let("scale", weights.scale(*place)))

    def _by_dots(self, step: Expr, columns: Sequence[_Step]) -> list[list[Expr]]:
        builder, layout, zero = self.builder, self.weights[0], E.const(0, I32)
        xs = [
            builder.let("x", self.prepared.load(row, step, E.lane(self.prepared.words)))
            for row in self.rows
        ]

        def dot(x: Expr, quads: Sequence[Expr]) -> Expr:
            total = zero
            for n, quad in enumerate(quads):
                total = ir.dot(total, ir.shuffle(x, range(n, x.lanes, len(quads))), quad, "s8s8")
            return ir.fold_lanes("add", total)

        sums = [dot(x, [E.const(_BYTE_ONES, I32)] * layout.quads) for x in xs]
        parts = []
        for column in columns:
            quads = [layout.quad(column.codes, n) for n in range(layout.quads)]
            pairs = zip(xs, sums, strict=True)
            parts.append([builder.let("part", dot(x, quads) - s * column.zero) for x, s in pairs])
        return parts

    def _by_floats(self, step: Expr, columns: Sequence[_Step]) -> list[list[Expr]]:
        builder, layout = self.builder, self.weights[0]
        parts = [[builder.register("part", E.const(0, F32)) for _ in self.rows] for _ in columns]
        shifts = join([E.const(8 * n, I32) for n in range(4)])
        for quad in range(layout.step // 4):
            xs = [
                builder.let("x", self.prepared.load(row, step, 4 * quad + E.lane(4)))
                for row in self.rows
            ]
            for column, line in zip(columns, parts, strict=True):
                word, number = divmod(quad, layout.quads)
                codes = ir.shuffle(column.codes, [word]) >> shifts + number * self.blocks.bits
                raised = E.bitcast(codes & (1 << self.blocks.bits) - 1 | _WHOLE_FLOATS, F32)
                if column.zero.dtype is F32:
                    w = builder.let("w", raised - 2.0**23 - column.zero)
                else:
                    w = builder.let("w", raised - E.bitcast(column.zero | _WHOLE_FLOATS, F32))
                for x, part in zip(xs, line, strict=True):
                    value = part
                    for n in range(4):
                        value = E.fma(ir.shuffle(x, [n]), ir.shuffle(w, [n]), value)
                    builder.assign(part, value)
        return parts

    def _by_matrices(self, step: Expr, columns: Sequence[_Step]) -> list[list[Expr]]:
        """Two panels are the tensor core's 16 rows, and eight of the input's rows its columns."""
        builder, prepared, tile = self.builder, self.prepared, self.tile
        is_integer, words = prepared.element is I8, prepared.words // 4
        name, dtype = ("mma.s8", I32) if is_integer else ("mma.f16", F32)

        def product(start: Expr, upper: list[Expr], lower: list[Expr], x: Expr) -> Expr:
            total = builder.register("part", start, 4)
            for n in range(0, words, 2):
                a = join([upper[n], lower[n], upper[n + 1], lower[n + 1]])
                instructions.multiply_matrices(builder, name, total, a, ir.shuffle(x, [n, n + 1]))
            return total

        ones = [E.const(_BYTE_ONES if is_integer else _HALF_ONES, I32)] * words
        operands = list(map(self._matrix_words, columns))
        parts: list[list[Expr]] = [[] for _ in columns]
        for first in range(0, tile.team_rows, 8):
            row = self._row(self.down * tile.team_rows + first + self.lane)
            x = builder.let("x", prepared.load(row, step, self.quarter * words + E.lane(words)))
            sums = ir.shuffle(product(E.const(0, dtype), ones, ones, x), [0, 1])
            for n in range(0, len(columns), 2):
                start = join([sums * -column.zero.cast(dtype) for column in columns[n : n + 2]])
                total = product(start, operands[n], operands[n + 1], x)
                for lane in range(4):
                    parts[n + lane // 2].append(ir.shuffle(total, [lane]))
        return parts

    def _matrix_words(self, column: _Step) -> list[Expr]:
        layout = self.weights[0]
        if layout.quads == 1:
            quads = [ir.shuffle(column.codes, [n]) for n in range(2)]
        else:
            first = self.quarter * 2 % layout.quads
            quads = [layout.quad(column.codes, first + n) for n in range(2)]
        if self.prepared.element is I8:
            return quads
        return [quad >> shift & 0xFF * _HALF_ONES for quad in quads for shift in (0, 8)]

    def store(self) -> None:
        builder, tile, target, done = self.builder, self.tile, self.context.target, 1
        while target.has_shuffles and done < min(tile.slices, target.subgroup_size // tile.team):
            for total in (total for totals in self.totals for total in totals):
                other = instructions.exchange(builder, total, done * tile.team)
                builder.assign(total, total + other)
            done *= 2
        is_first = (self.slice % done).eq(0)
        if done < tile.slices:
            self._join_slices(done, is_first)
            return
        # Through an array, so that the epilogue is written once.
        count = tile.team_panels * self.count
        held = builder.array("sums", F32, len(self.weights) * count)
        builder.store(held, E.lane(held.size), join([x for line in self.totals for x in line]))
        with unrolled(self.context, "result", count) as n:
            sums = [ir.load(held, first + n) for first in range(0, held.size, count)]
            row, column = self._result_row(n % self.count), self._result_column(n // self.count)
            self._finish(row, column, sums, is_first)

    def _join_slices(self, done: int, is_first: Expr) -> None:
        """Each run of `done` slices agrees on its sums already."""
        builder, tile = self.builder, self.tile
        parts, area = tile.slices // done, tile.rows * tile.columns
        local = builder.array("parts", F32, len(self.weights) * parts * area, "local")
        with builder.when(is_first):
            for number, totals in enumerate(self.totals):
                product, panel = divmod(number, tile.team_panels)
                first = (product * parts + self.slice // done) * area
                for n, total in enumerate(totals):
                    at = self._result_row(E.const(n)) * tile.columns
                    builder.store(local, first + at + self._result_column(E.const(panel)), total)
        builder.barrier()
        with unrolled(self.context, "turn", -(-area // tile.items)) as turn:
            own = turn * tile.items + self.item
            at = self._within("at", own, area)
            sums = [
                ir.fold_lanes("add", ir.load(local, (n * parts + E.lane(parts)) * area + at))
                for n in range(len(self.weights))
            ]
            self._finish(at // tile.columns, at % tile.columns, sums, own < area)

    def _finish(self, row: Expr, column: Expr, sums: Sequence[Expr], is_mine: Expr) -> None:
        blocks, column = self.blocks, self.left + column
        point = self._row(row), self._within("column", column, blocks.columns)
        if self.tile.is_matrix and self.prepared.element is not I8:
            sums = [total * (1 / _LEAST_HALF) for total in sums]
        exists = (self.top + row < blocks.rows) & (column < blocks.columns)
        with self.builder.when(is_mine & exists):
            results = {w.output: total for w, total in zip(self.weights, sums, strict=True)}
            self.context.store(point, results)
