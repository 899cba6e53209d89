"""The register tile of a matrix product: a few rows of the input by a few vectors of columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I8, I32, Array
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value
from edgefuse.kernel import ir
from edgefuse.target import Target
from edgefuse.templates.cpu.forms import Form
from edgefuse.templates.cpu.layer import pad_axis, round_up
from edgefuse.templates.site import Site, empty_aligned
from edgefuse.templates.sweep import vector_loop

_MOST_ROWS = 14
MOST_POINTERS = 8
"""The most rows whose addresses each need a register, or that may share a set of the cache."""
_UNROLLED_EPILOGUE = 48
"""Steps in a sum up to which passing the results through memory would be felt."""

Rows = Callable[[int, tuple[Expr, ...], Expr], Expr]
"""Loads the input: for a row of the tile and a tap, the elements at positions within the run."""
Finish = Callable[[Expr, Expr, Expr], None]
"""Takes a row of the tile, a vector of columns, and their sums."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.width}"


def _by_lane(target: Target) -> bool:
    """Whether a multiply can take one lane of a register, so that inputs are loaded as vectors."""
    return target.has_feature("neon")


def covered(extent: Dim) -> int:
    """The extent to choose a tile for. A symbol gets one that is good for any value."""
    return extent if isinstance(extent, int) else 960


def heights(extent: Dim, stride: Dim | Expr, itemsize: int) -> range:
    """How high a tile can be whose rows are `stride` elements apart."""
    step = E.as_expr(stride)
    plain = isinstance(extent, int) and step.is_const and step.value * itemsize % 4096
    return range(1, (_MOST_ROWS if plain else MOST_POINTERS) + 1)


@lru_cache(maxsize=1024)
def choose_tile(
    target: Target, form: Form, rows: int, columns: int, heights: range, *, whole: bool = False
) -> Tile:
    """The tile that covers `rows` by `columns` in the fewest cycles, without spilling.

    With `whole`, the last panel is as wide as the others, whatever it needs.
    """
    lanes = max(target.vector_bytes // max(form.total.itemsize, 4), 1)
    vectors = -(-columns // lanes)
    spare = 1 + (form.total.is_integer and not target.has_dot4) * (1 + _by_lane(target))

    def step(height: int, count: int) -> float:
        # Two multiplies and two loads a cycle, four cycles of latency, and the cache's traffic.
        height += height % 2 * form.paired
        bound = max(height * count / 2, (height + count) / 1.8, 4)
        return bound + 0.05 * height + 0.1 * count + 0.3 if count else 0

    def cycles(tile: Tile) -> float:
        full, rest = divmod(vectors, tile.vectors)
        last = tile.vectors if whole and rest else rest
        return -(-rows // tile.rows) * (
            full * step(tile.rows, tile.vectors) + step(tile.rows, last)
        )

    def registers(height: int, count: int) -> int:
        if form.paired:
            return (height + height % 2 + 2) * count + 3
        return (height + 1) * count + spare + height * _by_lane(target)

    candidates = [
        Tile(height, count, lanes)
        for height in heights
        for count in range(1, min(vectors, 8) + 1)
        if height <= rows and registers(height, count) <= target.vector_registers
    ]
    return min(candidates, key=cycles)


class Weights:
    """The right operand, in panels as wide as a tile. `select` makes one current."""

    def select(self, group: Expr, column: Expr, width: int) -> None:
        raise NotImplementedError

    def load(self, step: Expr, columns: Expr) -> Expr:
        """A vector of the panel's columns at one step of the sum, as the form's words."""
        raise NotImplementedError

    def start(self, columns: Expr) -> Expr | None:
        """What the sums of these columns start from."""
        return None

    def prefetch(self, step: Expr, steps: int, tile: Expr, tiles: int) -> None:
        """Fetches the share of the next panel that falls to these steps of one of `tiles`."""


class Packed(Weights):
    """Constants `(G, M, taps, run)` as `[group][panel][step][column][pack]`."""

    def __init__(
        self, site: Site, form: Form, tile: Tile, data: Array, bias: Array | None, source: Value
    ) -> None:
        self._site, self._form = site, form
        start = form.start(data, bias)
        data = pad_axis(pad_axis(data, 3, form.pack), 1, tile.lanes)
        groups, self._columns = data.shape[:2]
        data = data.reshape(groups, self._columns, -1, form.pack)
        self._steps, split = data.shape[2], self._columns // tile.width * tile.width
        words = (np.ascontiguousarray(data).view(f"i{4 << form.paired}") if form.dot else data)[
            ..., 0
        ]
        packed = empty_aligned((groups, self._columns * self._steps), words.dtype)
        for part, place in (
            (words[:, :split], packed[:, : split * self._steps]),
            (words[:, split:], packed[:, split * self._steps :]),
        ):
            if part.size:
                panels = part.reshape(groups, -1, min(part.shape[1], tile.width), self._steps)
                np.copyto(place.reshape(panels.swapaxes(2, 3).shape), panels.swapaxes(2, 3))
        self._buffer = site.constant("weights", packed, source)
        self._start = (
            None if start is None else site.constant("bias", pad_axis(start, 1, tile.lanes))
        )
        self._cold = packed.nbytes > site.target.l2_bytes // 16

    def select(self, group: Expr, column: Expr, width: int) -> None:
        self._first, self._width = group * self._columns + column, width

    def load(self, step: Expr, columns: Expr) -> Expr:
        position = self._first * self._steps + step * self._width + columns
        return self._form.words(ir.load(self._buffer, position))

    def start(self, columns: Expr) -> Expr | None:
        return None if self._start is None else ir.load(self._start, self._first + columns)

    def prefetch(self, step: Expr, steps: int, tile: Expr, tiles: int) -> None:
        if self._cold:
            share, line = -(-self._width // tiles), 64 // self._buffer.dtype.itemsize
            following = (self._first + self._width) * self._steps
            for offset in range(0, share * steps, line):
                position = following + (tile * self._steps + step) * share + offset
                self._site.builder.prefetch(self._buffer, position)


@dataclass
class Product:
    """Sums over `taps`, and at each over a `run` of neighbouring inputs."""

    site: Site
    form: Form
    tile: Tile
    weights: Weights
    columns: Dim
    taps: tuple[int, ...]
    run: Dim

    @property
    def panels(self) -> Dim:
        return E.ceil_div(self.columns, self.tile.width)

    def each_panel(
        self, group: Expr, start: Expr, stop: Expr, body: Callable[[Expr, Dim | Expr], None]
    ) -> None:
        """Calls `body` with the first column and the width of the panels from `start` to `stop`."""
        builder, width = self.site.builder, self.tile.width
        static = isinstance(self.columns, int)
        whole = self.columns // width if static else self.panels
        if E.as_expr(whole) is not E.ZERO:
            with builder.loop("panel", E.minimum(stop, whole), start=start) as panel:
                column = builder.let("panel", panel, below=whole) * width
                self.weights.select(group, column, width)
                body(column, width if static else E.minimum(self.columns - column, width))
        if isinstance(self.columns, int) and self.columns % width:
            with builder.when((start <= whole) & (stop > whole)):
                column, rest = E.as_expr(whole * width), self.columns % width
                self.weights.select(group, column, int(round_up(rest, self.tile.lanes)))
                body(column, rest)

    def input_sum(self, load: Callable[[tuple[Expr, ...], Expr], Expr]) -> Expr:
        """The part of one row's sums that the weights' zero point makes."""
        builder, run = self.site.builder, int(self.run)
        size = min(self.site.target.vector_bytes, max(16, 1 << (run - 1).bit_length()))
        ones = self.site.constant("ones", pad_axis(np.ones(run, I8.numpy), 0, size))
        total = builder.register("inputs", E.const(0, I32), size // 4)
        with builder.loops("tap", self.taps) as tap, builder.loop("at", -(-run // size)) as n:
            at = n * size + E.lane(size)
            pair = [self.form.words(x) for x in (load(tap, at), ir.load(ones, at))]
            builder.assign(total, self.form.accumulate(total, *pair))
        return ir.fold_lanes("add", total) * -self.form.w_zero

    def multiply(
        self,
        rows: Rows,
        width: Dim | Expr,
        *,
        adjacent: bool = True,
        offsets: Sequence[Expr] = (),
        turn: tuple[Expr, int] = (E.ZERO, 1),
    ) -> list[list[Expr]]:
        """The sums of one tile of the selected panel, as registers by row and vector.

        `adjacent` says that a run's inputs are next to each other in memory, `offsets` are added
        to each row, and `turn` says which of how many tiles that use the panel this is.
        """
        builder, form, lanes = self.site.builder, self.form, self.tile.lanes
        count = -(-width // lanes) if isinstance(width, int) else self.tile.vectors
        vectors = [n * lanes + E.lane(lanes) for n in range(count)]
        starts = [self.weights.start(v) for v in vectors]
        firsts = [
            [ir.splat(offset if first is None else first + offset, lanes) for first in starts]
            for offset in offsets or [E.const(0, form.total)] * self.tile.rows
        ]
        if form.paired:
            return self._multiply_pairs(rows, firsts, turn)
        totals = [[builder.register("sum", first) for first in line] for line in firsts]
        steps = E.as_expr(E.ceil_div(self.run, form.pack))
        unroll = 4 if adjacent and _by_lane(self.site.target) and steps % 4 is E.ZERO else 1
        with builder.loops("tap", self.taps) as tap, builder.loop("k", steps // unroll) as k:
            positions = k * unroll * form.pack + E.lane(unroll * form.pack)
            step = E.flatten(tap, E.exprs(self.taps)) * steps + k * unroll
            self.weights.prefetch(step, unroll, *turn)
            inputs: dict[int, Expr] = {}
            for n in range(unroll):
                weights = [builder.let("w", self.weights.load(step + n, v)) for v in vectors]
                for row, sums in enumerate(totals):
                    if row not in inputs:
                        loaded = rows(row, tap, positions)
                        inputs[row] = builder.let("x", form.words(loaded) if form.dot else loaded)
                    # Widening comes last, where it can be part of the multiply.
                    x = ir.splat(ir.shuffle(inputs[row], [n]), lanes).cast(form.total)
                    for total, w in zip(sums, weights, strict=True):
                        builder.assign(total, form.accumulate(total, x, w))
        return totals

    def _multiply_pairs(
        self, rows: Rows, firsts: list[list[Expr]], turn: tuple[Expr, int]
    ) -> list[list[Expr]]:
        """With Arm's matrix instruction, a register holds two rows by two columns."""
        builder, words, halves = self.site.builder, self.form.words, ((0, 1, 4, 5), (2, 3, 6, 7))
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
            self.weights.prefetch(step, 1, *turn)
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

    def finish(self, totals: list[list[Expr]], width: Dim | Expr, body: Finish) -> None:
        """Hands on the first `width` columns of each row."""
        builder, lanes = self.site.builder, self.tile.lanes
        steps = E.hint(E.volume(self.taps) * self.run) // self.form.pack
        if isinstance(width, int) and (steps <= _UNROLLED_EPILOGUE or len(totals) == 1):
            for row, sums in enumerate(totals):
                for n, total in enumerate(sums):
                    used = min(lanes, width - n * lanes)
                    result = builder.let("y", ir.shuffle(total, range(used)))
                    body(E.const(row), n * lanes + E.lane(used), result)
            return
        held = builder.array("sums", self.form.total, len(totals) * self.tile.width)
        for row, sums in enumerate(totals):
            for n, total in enumerate(sums):
                builder.store(held, row * self.tile.width + n * lanes + E.lane(lanes), total)
        with builder.loop("row", len(totals)) as line:

            def visit(columns: Expr) -> None:
                body(
                    line, columns, builder.let("y", ir.load(held, line * self.tile.width + columns))
                )

            if isinstance(width, int):
                for first in range(0, width, lanes):
                    visit(first + E.lane(min(lanes, width - first)))
            else:
                vector_loop(builder, "column", width, lanes, visit)


def first_row(site: Site, tile: Tile, number: Expr, extent: Dim) -> Expr:
    """Where the tile `number` starts in `range(extent)`."""
    start = number * tile.rows
    if isinstance(extent, int) and extent % tile.rows:
        last = extent - tile.rows
        return site.builder.let("first", E.minimum(start, last), below=last + 1)
    return start


def tile_rows(site: Site, tile: Tile, number: Expr, extent: Dim) -> Callable[[E.Operand], Expr]:
    """Where each row of the tile `number` is in `range(extent)`. None is outside it: the last
    tile overlaps the one before or, if the extent is a symbol, repeats its last row."""
    builder = site.builder
    if isinstance(extent, int):
        start = first_row(site, tile, number, extent)
        return lambda row: start + row

    def clamp(row: E.Operand) -> Expr:
        return builder.let("row", E.minimum(number * tile.rows + row, extent - 1), below=extent)

    known = {E.const(row): clamp(row) for row in range(tile.rows)}
    return lambda row: known[E.as_expr(row)] if E.as_expr(row).is_const else clamp(row)
