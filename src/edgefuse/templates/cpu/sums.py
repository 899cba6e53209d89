"""The innermost loops of a matrix product, with a tile of sums in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I8, I32
from edgefuse.expr import Dim, Expr
from edgefuse.kernel import ir
from edgefuse.templates.constants import pad_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.extents import round_up
from edgefuse.templates.cpu.formats import HALF_RUN, OperandFormat
from edgefuse.templates.cpu.operands import Panels, Turn
from edgefuse.templates.cpu.tiles import Tile, by_lane
from edgefuse.templates.sweep import share, vector_loop

_UNROLLED_EPILOGUE = 48
"""Steps in a sum up to which passing the results through memory would be felt."""
_UNROLLED_REQUANTIZING = 8
"""The same for integers on x86, whose long epilogue hides that, and is slow to compile unrolled."""
_UNROLLED_ROUNDS = 3
"""Of a loop of `sdot`s, which leave a core no time to count rounds and to wait for first loads.
Outside a loop over taps, LLVM would hoist all the weights, and spill them."""

Rows = Callable[[int, tuple[Expr, ...], Expr], Expr]
"""Loads the input: for a row of the tile and a tap, the elements at positions within the run."""
Finish = Callable[[Expr, Expr, Expr], None]
"""Takes a row of the tile, a vector of columns, and their sums."""
_ONLY_TURN = Turn()


@dataclass(frozen=True)
class Part:
    """Some of a sum's terms: those under its leading `taps`, in one of `pieces` of the next axis,
    which is the run if no tap is left."""

    taps: tuple[Expr, ...] = ()
    piece: Expr = E.ZERO
    pieces: int = 1


_WHOLE = Part()


@dataclass
class Product:
    """Sums over `taps`, and at each over a `run` of neighbouring inputs."""

    context: KernelContext
    format: OperandFormat
    tile: Tile
    weights: Panels
    columns: Dim
    taps: tuple[int, ...]
    run: Dim
    lower: tuple[int, ...] = ()
    """The heights of lower tiles, from 1 up, for the last rows of a symbolic extent."""
    rows: Dim = 0
    """That extent."""

    def __post_init__(self) -> None:
        self.lower = () if self._is_short and isinstance(self.columns, int) else self.lower

    @property
    def _is_short(self) -> bool:
        most = HALF_RUN if self.format.total is F16 else _UNROLLED_EPILOGUE
        if self.format.total.is_integer and self.context.target.has_feature("sse2"):
            most = _UNROLLED_REQUANTIZING
        elif self.format.dot == "s8s8":
            most *= 4  # A store takes the place of two dots.
        return E.hint(E.volume(self.taps) * self.run) // self.format.pack <= most

    @property
    def has_parts(self) -> bool:
        """Whether a sum is too long to take in halves at one go."""
        return self.format.total is F16 and not self._is_short

    @contextmanager
    def _each_part(self) -> Iterator[Part]:
        builder, extents = self.context.builder, (*self.taps, int(self.run))
        cut = sum(math.prod(extents[n:]) > HALF_RUN for n in range(1, len(extents)))
        pieces = -(-extents[cut] // (HALF_RUN // math.prod(extents[cut + 1 :])))
        with builder.loops("tap", extents[:cut]) as tap, builder.loop("piece", pieces) as piece:
            yield Part(tap, piece, pieces)

    @property
    def panels(self) -> Dim:
        return E.ceil_div(self.columns, self.tile.width)

    def each_panel(
        self, group: Expr, start: Expr, stop: Expr, body: Callable[[Expr, Dim | Expr], None]
    ) -> None:
        """Calls `body` with the first column and the width of the panels from `start` to `stop`."""
        builder, width = self.context.builder, self.tile.width
        static = isinstance(self.columns, int)
        whole = self.columns // width if static else self.panels
        once = E.as_expr(self.rows) <= self.lower[-1] if self.lower else E.FALSE
        if E.as_expr(whole) is not E.ZERO:
            with builder.loop("panel", E.minimum(stop, whole), start=start) as panel:
                column = builder.let("panel", panel, below=whole) * width
                self.weights.select(group, column, width, once)
                body(column, width if static else E.minimum(self.columns - column, width))
        if isinstance(self.columns, int) and self.columns % width:
            with builder.when((start <= whole) & (stop > whole)):
                column, rest = E.as_expr(whole * width), self.columns % width
                self.weights.select(group, column, int(round_up(rest, self.tile.lanes)), once)
                body(column, rest)

    def input_sum(self, load: Callable[[tuple[Expr, ...], Expr], Expr]) -> Expr:
        """The part of one row's sums that the weights' zero point makes."""
        builder, run = self.context.builder, int(self.run)
        size = min(self.context.target.vector_bytes, max(16, 1 << (run - 1).bit_length()))
        ones = self.context.constant("ones", pad_axis(np.ones(run, I8.numpy), 0, size))
        total = builder.register("inputs", E.const(0, I32), size // 4)
        with builder.loops("tap", self.taps) as tap, builder.loop("at", -(-run // size)) as n:
            at = n * size + E.lane(size)
            pair = [self.format.words(x) for x in (load(tap, at), ir.load(ones, at))]
            builder.assign(total, self.format.accumulate(total, *pair))
        return ir.fold_lanes("add", total) * -self.format.w_zero

    def compute(
        self,
        rows: Rows,
        width: Dim | Expr,
        body: Finish,
        left: Expr,
        *,
        adjacent: bool = True,
        offsets: Sequence[Expr] = (),
        turn: Turn = _ONLY_TURN,
    ) -> None:
        """Multiplies one tile, and hands on the first `width` columns of its rows.

        If fewer rows are `left` than the tile has, the rest may be handed on too, before those.
        """

        def sums(height: int, part: Part = _WHOLE) -> list[list[Expr]]:
            product = replace(self, tile=replace(self.tile, rows=height))
            own = offsets[:height]
            return product.multiply(
                rows, width, adjacent=adjacent, offsets=own, turn=turn, part=part
            )

        builder, lanes, height = self.context.builder, self.tile.lanes, self.tile.rows
        span = lanes * self.format.joined
        in_registers = self._is_short or (height == 1 and not self.has_parts)
        if isinstance(width, int) and not self.lower and in_registers:
            for row, totals in list(enumerate(sums(height)))[:: 1 if left.lo >= height else -1]:
                for first in range(0, width, span):
                    used = min(span, width - first)
                    total = ir.joined(totals[first // lanes :][: self.format.joined])
                    result = builder.let("y", ir.shuffle(total, range(used)))
                    body(E.const(row), first + E.lane(used), self.format.result(result))
            return
        dtype = F32 if self.has_parts else self.format.total
        held = builder.array("sums", dtype, height * self.tile.width)

        def place(row: int, n: int) -> Expr:
            return row * self.tile.width + n * lanes + E.lane(lanes)

        def add_parts(height: int) -> None:
            for n, columns in enumerate(self._vectors(width)):
                start = self.weights.start(columns)
                for row in range(height):
                    builder.store(held, place(row, n), E.const(0, F32) if start is None else start)
            with self._each_part() as part:
                for row, totals in enumerate(sums(height, part)):
                    for n, total in enumerate(totals):
                        at = place(row, n)
                        builder.store(held, at, ir.load(held, at) + total.cast(F32))

        def hold(heights: Sequence[int]) -> None:
            if heights[1:]:
                with builder.when(left <= heights[0]):
                    hold(heights[:1])
                with builder.otherwise():
                    hold(heights[1:])
            elif self.has_parts:
                add_parts(heights[0])
            else:
                for row, totals in enumerate(sums(heights[0])):
                    for n, total in enumerate(totals):
                        builder.store(held, place(row, n), total)

        hold((*self.lower, height))
        with builder.loop("row", E.minimum(left, height)) as line:

            def visit(columns: Expr) -> None:
                total = ir.load(held, line * self.tile.width + columns)
                body(line, columns, self.format.result(builder.let("y", total)))

            if isinstance(width, int):
                for first in range(0, width, span):
                    visit(first + E.lane(min(span, width - first)))
            else:
                vector_loop(builder, "column", width, span, visit)

    def _vectors(self, width: Dim | Expr) -> list[Expr]:
        lanes = self.tile.lanes
        count = -(-width // lanes) if isinstance(width, int) else self.tile.vectors
        return [n * lanes + E.lane(lanes) for n in range(count)]

    def multiply(
        self,
        rows: Rows,
        width: Dim | Expr,
        *,
        adjacent: bool = True,
        offsets: Sequence[Expr] = (),
        turn: Turn = _ONLY_TURN,
        part: Part = _WHOLE,
    ) -> list[list[Expr]]:
        """The sums of one tile of the selected panel, as registers by row and vector.

        `adjacent` says that a run's inputs are next to each other in memory, and `offsets` are
        added to each row. A `part` starts from zero.
        """
        builder, format, lanes = self.context.builder, self.format, self.tile.lanes
        vectors = self._vectors(width)
        starts = [self.weights.start(v) if part is _WHOLE else None for v in vectors]
        starts = [start if start is None else start.cast(format.total) for start in starts]
        firsts = [
            [ir.splat(offset if first is None else first + offset, lanes) for first in starts]
            for offset in offsets or [E.const(0, format.total)] * self.tile.rows
        ]
        if format.paired:
            return self._multiply_pairs(rows, firsts, turn)
        totals = [[builder.register("sum", first) for first in line] for line in firsts]
        steps = E.as_expr(E.ceil_div(self.run, format.pack))
        # An input that is loaded as a vector serves several steps, one lane at a time.
        unroll = 4 if adjacent and by_lane(self.context.target) else 1
        unroll = unroll if (steps % unroll).is_const else 1
        once = self.tile.rows in (1, *self.lower)
        # A lone row reads its weights in one stream, which x86 follows faster with no prefetch.
        streams = self.tile.rows == turn.tiles == 1 and not by_lane(self.context.target)

        def add(tap: tuple[Expr, ...], first: Expr, count: int) -> None:
            # Words come from scratch, which may be read past its end.
            loaded = 1 << max(count - 1, unroll > 1).bit_length() if format.dot else count
            positions = first * format.pack + E.lane(loaded * format.pack)
            step = E.flatten(tap, E.exprs(self.taps)) * steps + first
            if not streams:
                self.weights.prefetch(step, count, turn)
            inputs: dict[int, Expr] = {}
            for n in range(count):
                loads = [self.weights.load(step + n, v, once=once) for v in vectors]
                weights = [builder.let("w", w) for w in loads]
                for row, sums in enumerate(totals):
                    if row not in inputs:
                        x = rows(row, tap, positions)
                        inputs[row] = builder.let("x", format.words(x) if format.dot else x)
                    x = format.broadcast(inputs[row], n, lanes)
                    for total, w in zip(sums, weights, strict=True):
                        builder.assign(total, format.accumulate(total, x, w))

        def add_run(tap: tuple[Expr, ...], piece: Expr = E.ZERO, pieces: int = 1) -> None:
            start, stop = share(piece, pieces, steps // unroll)
            if format.dot == "s8s8" and math.prod(self.taps) > 1 and stop.hi <= _UNROLLED_ROUNDS:
                for n in range(stop.value):
                    add(tap, E.const(n * unroll), unroll)
            else:
                with builder.loop("k", stop, start=start) as k:
                    add(tap, k * unroll, unroll)
            rest = int((steps % unroll).value)
            while rest:
                count = rest if format.dot else 1 << rest.bit_length() - 1
                with builder.when(piece.eq(0)):
                    add(tap, steps - rest, count)
                rest -= count

        if taps := self.taps[len(part.taps) :]:
            start, stop = share(part.piece, part.pieces, taps[0])
            with builder.loop("tap", stop, start=start) as n, builder.loops("tap", taps[1:]) as at:
                add_run((*part.taps, n, *at))
        else:
            add_run(part.taps, part.piece, part.pieces)
        return totals

    def _multiply_pairs(self, rows: Rows, firsts: list[list[Expr]], turn: Turn) -> list[list[Expr]]:
        """With Arm's matrix instruction, a register holds two rows by two columns."""
        builder, words, halves = (
            self.context.builder,
            self.format.words,
            ((0, 1, 4, 5), (2, 3, 6, 7)),
        )
        pairs = [(n, min(n + 1, len(firsts) - 1)) for n in range(0, len(firsts), 2)]
        totals = [
            [
                builder.register("sum", ir.shuffle(a, picks, b))
                for a, b in zip(firsts[top], firsts[bottom], strict=True)
                for picks in halves
            ]
            for top, bottom in pairs
        ]
        steps = E.ceil_div(self.run, 8)
        with builder.loops("tap", self.taps) as tap, builder.loop("k", steps) as k:
            step = E.flatten(tap, E.exprs(self.taps)) * steps + k
            columns = [2 * n + E.lane(2) for n in range(len(totals[0]))]
            weights = [builder.let("w", self.weights.load(step, at)) for at in columns]
            self.weights.prefetch(step, 1, turn)
            for pair, sums in zip(pairs, totals, strict=True):
                a, b = (words(rows(n, tap, k * 8 + E.lane(8))) for n in pair)
                x = builder.let("x", ir.shuffle(a, range(4), b))
                for total, w in zip(sums, weights, strict=True):
                    builder.assign(total, ir.dot(total, x, w, "s8s8x2"))
        lines = [
            [ir.shuffle(a, picks, b) for a, b in zip(sums[::2], sums[1::2], strict=True)]
            for sums in totals
            for picks in halves
        ]
        return lines[: len(firsts)]
