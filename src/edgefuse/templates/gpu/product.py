"""The tile function of matrix products and convolutions: an implicit GEMM.

A sum does not care in which order it meets its terms. So each work-item loads whole chunks, and
a tensor core is simply told that they are the words that it expects. The weights are its 16-row
operand, with their columns dealt out so that a work-item ends up with neighbouring channels.
Neither operands nor results are ever transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.arithmetic import HALF_FMA
from edgefuse.templates.gpu.coordinates import item_coordinates
from edgefuse.templates.gpu.epilogue import storing_last
from edgefuse.templates.gpu.functions import quick_functions
from edgefuse.templates.gpu.grid import unrolled
from edgefuse.templates.gpu.hoisting import load_ahead
from edgefuse.templates.gpu.moments import Moments
from edgefuse.templates.gpu.operands import Operands, common_width, join
from edgefuse.templates.gpu.packing import Packing, TileWeights
from edgefuse.templates.gpu.staging import pipeline
from edgefuse.templates.gpu.stepping import rounds
from edgefuse.templates.gpu.tiles import Tile
from edgefuse.templates.gpu.warpgroups import WarpgroupStages
from edgefuse.templates.layer import Sink

_ONES = 0x01010101
_LOADED_AHEAD = 8
"""Registers for what the epilogue reads, such as a bias."""


class Product:
    def __init__(self, operands: Operands, tile: Tile, packing: Packing | None = None) -> None:
        self.operands, self.tile, self.context = operands, tile, operands.context
        self.arithmetic = operands.arithmetic
        self.coordinates = item_coordinates(
            tile, ir.item_id(0, tile.items), spread=operands.by_columns
        )
        self.weights = TileWeights(operands, tile, self.coordinates, packing)
        self._totals: list[list[Expr]] = []
        self._halves: list[list[Expr]] = []
        """With half arithmetic, the sums of the round so far: a word for two columns."""
        self._first_stored = E.ZERO
        """The rows before it are another tile's."""
        self._moments: Moments | None = None

    def compute(
        self, group: Expr, row_tile: Expr, column_tile: Expr, store: Sink, *, first: bool = False
    ) -> None:
        """One tile, by the whole work-group. If it is `first`, the kernel has read nothing yet."""
        builder, tile = self.context.builder, self.tile
        span = 2 if tile.is_matrix else 1
        zero = E.const(
            0, self.arithmetic.total if self.arithmetic.is_packed else self.arithmetic.element
        )
        self._totals = [
            [
                builder.register("total", zero, span * span)
                for _ in range(tile.item_columns // span + self.operands.sums_rows)
            ]
            for _ in range(tile.item_rows)
        ]
        if self.arithmetic is HALF_FMA:
            self._halves = [
                [builder.register("halves", E.const(0, I32)) for _ in totals[::2]]
                for totals in self._totals
            ]
        top, left = row_tile * tile.rows, column_tile * tile.columns
        early = first and self.context.target.overlaps_launches

        def finish(row: Expr, column: Expr, total: Expr) -> None:
            rounded = tile.is_matrix and self.context.options.precision == "fp16"
            with quick_functions(builder) if rounded and total.dtype.is_float else nullcontext():
                self._finish(group, top, row, left + column, total, store)

        end = self._join_slices if tile.slices > 1 else self._hand_over
        if tile.is_matrix:
            with builder.withheld() as work:
                self._sum(group, top, column_tile, early)
            with builder.withheld() as ending, storing_last(self.context):
                end(finish)
            load_ahead(self.context, tuple(work), tuple(ending), _LOADED_AHEAD)
            return
        if tile.stages or self.context.target.has_fast_int64:
            self._sum(group, top, column_tile, early)
        else:
            if self._has_rows_in_line and self.operands.rows % tile.rows:
                self._first_stored, top = top, E.minimum(top, self.operands.rows - tile.rows)
            # These two are all of the work-item's place that needs registers during the sum.
            first_row = builder.let("row", top + self.coordinates.row)
            run = builder.let("run", column_tile * tile.column_items + self.coordinates.column)
            if self._has_rows_in_line:
                steps = range(0, tile.rows, tile.row_items)
                rows = [self.operands.layer.position(first_row + n) for n in steps]
            else:
                rows = self._rows(top)
            self._step(group, rows, column_tile)
            if tile.slices == 1 and E.as_expr(self.operands.columns % tile.item_columns) is E.ZERO:
                self._finish_rows(group, first_row, run, store)
                return
        end(finish)

    def _sum(self, group: Expr, top: Expr, column_tile: Expr, early: bool) -> None:
        operands, tile, at = self.operands, self.tile, self.coordinates
        place = group, top, column_tile
        if tile.by_warpgroups:
            stages = WarpgroupStages(operands, self.weights, place)
            self._moments = stages.moments() if operands.norm else None
            stages.add_up(self._totals, self._moments, early)
        else:
            if operands.norm:
                places = [(at.slice, at.row + n) for n in range(0, tile.rows, tile.row_items)]
                self._moments = Moments(operands, tile, places)
            if tile.stages:
                pipeline(operands, self.weights, place, self._multiply, self._end_round, early)
            else:
                self._stream(*place, early)
        if self._moments:
            is_first = at.column < (8 if tile.is_matrix else 1)
            self._moments.share(E.TRUE if tile.by_warpgroups else is_first)

    def _rows(self, top: Expr) -> list[tuple[Expr, ...]]:
        tile, first = self.tile, top + self.coordinates.row
        return [self.operands.locate(first + n * tile.row_items) for n in range(tile.item_rows)]

    @property
    def _has_rows_in_line(self) -> bool:
        """Whether one pointer can serve all of a work-item's rows. For that, the last tile moves
        back until it fits."""
        operands, rows = self.operands, self.operands.rows
        is_plain = operands.layer.keeps_pixels and not operands.upstream
        return is_plain and isinstance(rows, int) and rows >= self.tile.rows

    def _step(self, group: Expr, rows: Sequence[tuple[Expr, ...]], column_tile: Expr) -> None:
        """As `_stream`, for few registers: it loads an input only when it is needed."""
        builder, tile, operands = self.context.builder, self.tile, self.operands
        with rounds(operands, tile) as steps:
            if steps[0] is E.ZERO:  # There is no loop, so there are registers to spare.
                self.weights.keep_apart()
            for step in steps:
                ws = [builder.let("w", w) for w in self.weights.load(group, column_tile, step)]
                chunk = step * tile.step_chunks + self.coordinates.chunk
                xs = (builder.let("x", operands.input_chunk(row, group, chunk)) for row in rows)
                self._multiply(xs, ws)
            self._end_round()

    def _stream(self, group: Expr, top: Expr, column_tile: Expr, early: bool) -> None:
        """Loads operands straight into registers."""
        builder, tile, operands, rows = (
            self.context.builder,
            self.tile,
            self.operands,
            self._rows(top),
        )
        count = E.ceil_div(operands.chunks, tile.round_chunks)
        # Packed weights can be on their way while the kernel before this one still runs.
        preloads = early and E.as_expr(count) is E.ONE and operands.data is not None
        if early and not preloads:
            instructions.await_inputs(builder)
        with builder.loop("round", count, unroll=1) as round_:
            steps = [round_ * tile.unroll + n for n in range(tile.unroll)]
            weights = [
                [builder.let("w", w) for w in self.weights.load(group, column_tile, step)]
                for step in steps
            ]
            if preloads:
                instructions.await_inputs(builder)
            chunks = [step * tile.step_chunks + self.coordinates.chunk for step in steps]
            inputs = [
                [builder.let("x", operands.input_chunk(row, group, chunk)) for row in rows]
                for chunk in chunks
            ]
            for xs, ws in zip(inputs, weights, strict=True):
                self._multiply(xs, ws)
            self._end_round()

    def _multiply(self, xs: Iterable[Expr], ws: Sequence[Expr]) -> None:
        """One step: every row's chunk by every column's."""
        builder, name, signs = self.context.builder, self.arithmetic.name, self.arithmetic.signs
        if self._halves:
            self._multiply_halves(xs, ws)
            return
        if self._moments:
            self._moments.add(xs := list(xs))
        if self.operands.sums_rows:
            ws = [*ws, *[ir.splat(E.const(_ONES, I32), 4)] * (1 + self.tile.is_matrix)]
        if not self.tile.is_matrix:
            # Under a first layer's window, the last lane of each chunk is only padding.
            is_short = self.operands.bordered and name == "fma" and self.operands.pitch == 4
            lanes = range(int(self.operands.channels) if is_short else 4)
            for x, totals in zip(xs, self._totals, strict=True):
                for w, total in zip(ws, totals, strict=True):
                    value = total
                    for a, b in ((ir.shuffle(x, [n]), ir.shuffle(w, [n])) for n in lanes):
                        value = E.fma(a, b, value) if name == "fma" else ir.dot(value, a, b, signs)
                    builder.assign(total, value)
            return
        xs = list(xs)
        for half in (0, 2):
            for x, totals in zip(xs, self._totals, strict=True):
                for n, total in enumerate(totals):
                    pair = join([ir.splat(w, 4) for w in ws[2 * n : 2 * n + 2]])
                    a = ir.shuffle(pair, [half, half + 4, half + 1, half + 5])
                    b = ir.shuffle(ir.splat(x, 4), [half, half + 1])
                    instructions.multiply_matrices(builder, name, total, a, b)

    def _multiply_halves(self, xs: Iterable[Expr], ws: Sequence[Expr]) -> None:
        for x, totals in zip(xs, self._halves, strict=True):
            inputs = E.bitcast(ir.splat(x, 4), F16)
            twice = [E.bitcast(ir.shuffle(inputs, [k, k]), I32) for k in range(inputs.lanes)]
            for n, total in enumerate(totals):
                value = total
                for k, a in enumerate(twice):
                    value = ir.half_fma(a, ir.shuffle(ws[2 * n + k // 4], [k % 4]), value)
                self.context.builder.assign(total, value)

    def _end_round(self) -> None:
        for halves, totals in zip(self._halves, self._totals, strict=False):
            for n, word in enumerate(halves):
                pair = E.bitcast(word, F16).cast(F32)
                for lane, total in enumerate(totals[2 * n : 2 * n + 2]):
                    self.context.builder.assign(total, total + ir.shuffle(pair, [lane]))
                self.context.builder.assign(word, E.const(0, I32))

    def _results(self) -> list[Expr]:
        """This work-item's sums: a vector along the columns for each of its rows."""
        rows = []
        for totals in self._totals:
            if self.tile.is_matrix:
                rows += [[ir.shuffle(x, [n + m]) for x in totals for m in (0, 2)] for n in (0, 1)]
            else:
                rows.append(totals)
        count, zero = self.tile.item_columns, self.operands.w_zero
        return [
            join(row[:count]) - (row[-1] * zero if self.operands.sums_rows else 0) for row in rows
        ]

    def _row_of(self, result: Expr) -> Expr:
        """The row of the tile that the work-item's result with this number is for."""
        span = 2 if self.tile.is_matrix else 1
        return result // span * self.tile.row_items + self.coordinates.result_row + result % span

    def _hand_over(self, finish: Callable[[Expr, Expr, Expr], None]) -> None:
        # Through an array, so that the epilogue is written once.
        context, count, results = self.context, self.tile.item_columns, self._results()
        held = context.builder.array("sums", results[0].dtype, len(results) * count)
        context.builder.store(held, E.lane(len(results) * count), join(results))
        width = common_width(self.operands.columns, count)
        with (
            unrolled(context, "result", len(results)) as n,
            unrolled(context, "run", count // width) as run,
        ):
            column = run * width + E.lane(width)
            total = ir.load(held, n * count + column)
            finish(self._row_of(n), self.coordinates.column * count + column, total)

    def _finish_rows(self, group: Expr, first: Expr, run: Expr, store: Sink) -> None:
        """Each row's branch lies within the last, so the columns' constants are loaded once."""
        builder, operands, count = self.context.builder, self.operands, self.tile.item_columns
        runs = operands.columns // count
        with ExitStack() as branches:
            branches.enter_context(builder.when(run < runs))
            column = builder.let("run", run, below=runs) * count + E.lane(count)
            results = list(enumerate(self._results()))
            for n, total in results if self._first_stored is E.ZERO else reversed(results):
                row = first + n * self.tile.row_items
                branches.enter_context(builder.when(self._is_stored(row)))
                self._store(group, row, column, total, store)

    def _join_slices(self, finish: Callable[[Expr, Expr, Expr], None]) -> None:
        builder, tile, coordinates, results = (
            self.context.builder,
            self.tile,
            self.coordinates,
            self._results(),
        )
        parts = builder.array("parts", results[0].dtype, tile.slices * tile.slice_pitch, "local")
        start = coordinates.slice * tile.slice_pitch + coordinates.column * tile.item_columns
        for n, result in enumerate(results):
            at = start + self._row_of(E.const(n)) * tile.row_pitch
            builder.store(parts, at + E.lane(tile.item_columns), result)
        builder.barrier()
        share = max(1, tile.rows * tile.columns // tile.items)
        width = common_width(self.operands.columns, min(share, tile.item_columns, 4))
        runs = tile.rows * tile.columns // width
        with unrolled(self.context, "turn", -(-runs // tile.items)) as turn:
            run = turn * tile.items + ir.item_id(0, tile.items)
            with builder.when(run < runs):
                row, first = E.unflatten(run * width, E.exprs((tile.rows, tile.columns)))
                column = first + E.lane(width)
                total = builder.register("sum", E.const(0, parts.dtype), width)
                with unrolled(self.context, "slice", tile.slices, most=16) as number:
                    part = ir.load(parts, number * tile.slice_pitch + row * tile.row_pitch + column)
                    builder.assign(total, total + part)
                finish(row, column, total)

    def _finish(
        self, group: Expr, top: Expr, in_tile: Expr, column: Expr, total: Expr, store: Sink
    ) -> None:
        builder, operands, width = self.context.builder, self.operands, column.lanes
        row = top + in_tile
        run, runs = (column - E.lane(width)) // width, operands.columns // width
        exists = self._is_stored(row) & (run < runs)
        if self.tile.is_matrix:  # For `storing_last`.
            row, run = E.minimum(row, operands.rows - 1), E.minimum(run, runs - 1)
        with builder.when(exists):
            row = builder.let("row", row, below=operands.rows)
            column = builder.let("run", run, below=runs) * width + E.lane(width)
            if self._moments:
                total = self._moments.normed(in_tile, column, total)
            self._store(group, row, column, total, store)

    def _is_stored(self, row: Expr) -> Expr:
        return (row >= self._first_stored) & (row < self.operands.rows)

    def _store(self, group: Expr, row: Expr, column: Expr, total: Expr, store: Sink) -> None:
        total += self.weights.correction(group, column, total.dtype)
        store(
            (*self.operands.layer.position(row), group, column), total.cast(self.arithmetic.total)
        )
