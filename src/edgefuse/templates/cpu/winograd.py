"""Convolutions with up to four times fewer multiplications, by Winograd's minimal filtering.

Before, a 4x4 square of outputs takes 16 * 9 = 144 products for each pair of channels:

    for pixel, m:
        for tap, c: y[pixel, m] += x[pixel + tap, c] * w[m, tap, c]

After, it takes 36. The weights are transformed once, when the model is compiled:

    for block of squares:               # tasks share these out
        for square, c: u[0:36, square, c] = transform(the square's 6x6 inputs in channel c)
        for position in 0:36: v[position] = u[position] @ transformed_w[position]
        for square, m: the square's 4x4 outputs in channel m = transform_back(v[0:36, square, m])

Small images use 2x2 squares, with 16 products for 36. A one-dimensional window of any length takes
about half of its products. The error is about 1e-5 of the output.
Half arithmetic always uses 2x2 squares, because 4x4 ones would lose two of its three digits.
A processor with no 8-bit dot also takes 8-bit layers this way, in integers and with no error.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import Array
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.constants import empty_aligned, fits_half, pad_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import tiles
from edgefuse.templates.cpu.operands import PackedPanels, Turn
from edgefuse.templates.cpu.products import split_work
from edgefuse.templates.cpu.scratch import thread_room, thread_scratch
from edgefuse.templates.cpu.sums import Product
from edgefuse.templates.cpu.tally import Tally
from edgefuse.templates.cpu.winograd_schemes import IN_HALVES, Cover, Transform, choose_cover
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import count_tasks, shape_text, share, vector_loop


def cover_in(context: KernelContext, layer: Layer) -> Cover | None:
    """As `choose_cover`, given the kernel's room and whether it may use halves."""
    cover = choose_cover(layer, context.target)
    if cover is None or not _has_room(context, cover):
        return None
    if not layer.may_use_halves(context):
        return cover
    if layer.rank == 1:
        return None  # A direct sum in halves saves as much, with a quarter of the weights.
    return Cover(layer, IN_HALVES) if fits_half(9 * fold(layer.w)) else cover  # It adds up nine.


def _has_room(context: KernelContext, cover: Cover) -> bool:
    """Whether a few transformed squares fit the arena. In a very small model they do not."""
    inputs, outputs = int(cover.layer.inputs), min(int(cover.layer.outputs), 64)
    least = 4 * cover.positions * ((8 + cover.reach) * inputs + 8 * outputs)
    return context.room >= min(context.options.threads, 2) * least


def _each_way(transform: Transform, side: int, square: Sequence[Expr]) -> list[Expr]:
    """Along each axis of a line or a square, which is given row by row."""
    if len(square) == side:
        return transform(square)
    columns = [transform(square[n::side]) for n in range(side)]
    return [y for row in zip(*columns, strict=True) for y in transform(row)]


class Winograd:
    def __init__(self, context: KernelContext, cover: Cover) -> None:
        self.context, self.cover = context, cover
        self.layer, self.scheme, layer = cover.layer, cover.scheme, cover.layer
        self.inputs, self.outputs = int(layer.inputs), int(layer.outputs)
        every = E.volume(cover.grid)
        self.squares = E.larger(every - cover.reach, 0) if cover.reach else every
        """Those that are multiplied. Any that lie between the items of a batch have no outputs."""
        self.format = format = cover.scheme.format
        size, self.span = format.x_type.itemsize, format.span(context.target)
        rows, heights = tiles.covered(self.squares), tiles.heights(self.squares, self.inputs, size)
        self.tile = tile = tiles.choose_tile(
            context.target, format, rows, self.outputs, heights, whole=True
        )
        self.panels = -(-self.outputs // tile.width)
        self.count = E.ceil_div(self.squares, tile.rows)

        count, row_bytes = E.larger(self.count, 1), cover.positions * self.inputs * size
        cache, squares = context.target.l2_bytes, self.squares
        weight_bytes = row_bytes * cover.pieces * self.outputs
        # Weights that stay in the cache leave less of it; others are worth reading fewer times.
        room = cache // 8 if weight_bytes <= cache else cache * 2 // 3
        block = max(min(room, thread_room(context, 2 * room) // 2) // (tile.rows * row_bytes), 1)
        tasks = count_tasks(context, squares * weight_bytes // 64, count * self.panels)
        heavy, least = self.outputs - 4 * squares, E.ceil_div(count, block)
        blocks, self.parts = split_work(context, tasks, least, self.panels, heavy)
        self.blocks = E.larger(E.smaller(blocks, count), 1)
        self.tasks = E.smaller(tasks, self.blocks * self.parts)
        self.turns = E.larger(E.ceil_div(count, self.blocks), 1)
        """The most tiles in a block."""
        block = self.turns if isinstance(self.turns, int) else block

        steps, taps = (
            cover.pieces * self.inputs // format.pack,
            (cover.pieces,) if cover.reach else (),
        )
        weights = PackedPanels(context, format, self._transformed_weights(), steps, None, layer.w)
        self.product = Product(context, format, tile, weights, 0, taps, self.inputs)
        bias = layer.biased[1]
        self.bias = None if bias is None else context.constant("bias", bias)
        # One more cache line keeps the positions of a square out of one set of the cache.
        held, line = block * tile.rows, 64 // size
        self.pitches = (held + cover.reach) * self.inputs + line, held * tile.width + line
        self.before, self.after = (
            thread_scratch(context, "squares", dtype, cover.positions * pitch, self.tasks)
            for dtype, pitch in zip((format.x_type, format.total), self.pitches, strict=True)
        )

    def _transformed_weights(self) -> Array:
        """As one matrix, with a panel for each position of each panel of the outputs."""
        matrix, width, pack = np.array(self.scheme.weights), self.tile.width, self.format.pack
        every = reduce(np.kron, [matrix] * self.layer.rank).astype(np.float32)
        (positions, taps), pieces = every.shape, self.cover.pieces
        w: Array = fold(self.layer.w).reshape(self.outputs, -1, self.inputs)
        w = w.astype(np.float32) - self.layer.w_zero if self.format.total.is_integer else w
        w = pad_axis(w, 1, taps).reshape(self.outputs, pieces, taps, self.inputs)
        shape = 1, self.panels, positions, pieces * self.inputs * width
        result = empty_aligned(shape, self.format.w_type.numpy)
        for n, panel in enumerate(result[0]):
            own = pad_axis(w[n * width : (n + 1) * width], 0, width).transpose(2, 1, 3, 0)
            own = own.reshape(taps, -1, pack, width).swapaxes(2, 3)
            np.matmul(every, own.reshape(taps, -1), out=panel, casting="unsafe")
        return result.view(np.int32) if pack > 1 else result

    def emit(self) -> None:
        builder, tile, positions = self.context.builder, self.tile, self.cover.positions
        in_lines = self.layer.rank == 2 and self.cover.dilation == 1
        tally = Tally(self.context, self.layer, self.tasks, self.parts, in_order=in_lines)

        def first_pixel(block: Expr) -> Expr:
            start, _ = share(block, self.blocks, self.count)
            return self._line_start(start * tile.rows + self.cover.grid[-1] - 1)

        with tally.task_loop("unit", self.parts * self.blocks, first_pixel) as unit:
            part, block = E.unflatten(unit, E.exprs((self.parts, self.blocks)))
            start, stop = (builder.let("tile", n) for n in share(block, self.blocks, self.count))
            first, last = start * tile.rows, E.minimum(stop * tile.rows, self.squares)
            base = tiles.first_row(self.context, tile, start, self.squares)
            read = E.minimum(last + self.cover.reach, E.volume(self.cover.grid))
            with builder.loop("square", read if self.cover.reach else last, start=base) as n:
                self._transform_inputs(n, n - base)
            lowest, highest = share(part, self.parts, self.panels)
            with builder.loop("panel", highest, start=lowest) as n:
                panel = builder.let("panel", n, below=self.panels)
                with builder.loop("position", positions) as position:
                    column = (panel * positions + position) * tile.width
                    self.product.weights.select(E.ZERO, column, tile.width)
                    with builder.loop("tile", stop, start=start) as number:
                        self._multiply(position, number, base, number - start)
                with builder.loop("square", last, start=first) as n:
                    self._transform_outputs(n, n - base, panel)
            if in_lines:
                tally.reach(self._line_start(last))
        size, shape = self.scheme.size, shape_text(self.layer.y.shape)
        comment = f"squares of {size} to {shape}, tiles of {tile}{self.format.remark}"
        self.context.launch("winograd", comment + tally.remark, [self.tasks])

    def _line_start(self, square: Expr) -> Expr:
        """The first pixel of this square's line of squares, in two dimensions."""
        (_, height, width, *_), (_, down, across) = self.layer.y.shape, self.cover.grid
        line = square // across
        return (line // down * height + line % down * self.scheme.size) * width

    def _corner(self, square: Expr) -> list[Expr]:
        """The batch and spatial coordinates of its first output."""
        grid, step = self.cover.grid, self.cover.dilation
        known = self.context.builder.let("square", square, below=E.volume(grid))
        batch, *numbers = E.unflatten(known, E.exprs(grid))
        return [batch, *(n // step * step * self.scheme.size + n % step for n in numbers)]

    def _transform_inputs(self, square: Expr, row: Expr) -> None:
        context, layer, side = self.context, self.layer, self.scheme.side
        corner = tuple(self._corner(square))

        def transform(channels: Expr) -> None:
            taps = itertools.product(E.exprs(range(side)), repeat=layer.rank)
            padded = [
                context.load_padded(layer.x, (*place, 0, channels), valid, layer.x_zero)
                for place, valid in (layer.under(corner, tap) for tap in taps)
            ]
            results = _each_way(self.scheme.inputs, side, list(map(self.format.input, padded)))
            for position, y in enumerate(results):
                at = self.before[1] + position * self.pitches[0] + row * self.inputs + channels
                context.builder.store(self.before[0], at, y)

        vector_loop(context.builder, "channel", self.inputs, self.span, transform)

    def _multiply(self, position: Expr, number: Expr, base: Expr, turn: Expr) -> None:
        square, tile = tiles.tile_rows(self.context, self.tile, number, self.squares), self.tile
        source = self.before[1] + position * self.pitches[0]

        def rows(n: int, piece: Sequence[Expr], at: Expr) -> Expr:
            row = square(n) - base + sum(piece, E.ZERO) * self.cover.dilation
            return ir.load(self.before[0], source + row * self.inputs + at)

        def put(n: E.Operand, columns: Expr, total: Expr) -> None:
            start = self.after[1] + position * self.pitches[1] + (square(n) - base) * tile.width
            held = total if total.dtype is self.format.total else self.format.input(total)
            self.context.builder.store(self.after[0], start + columns, held)

        own = Turn(turn, self.turns)
        if self.product.has_parts:
            self.product.compute(rows, tile.width, put, E.const(tile.rows), turn=own)
            return
        for n, sums in enumerate(self.product.multiply(rows, tile.width, turn=own)):
            for v, total in enumerate(sums):
                put(n, v * tile.lanes + E.lane(tile.lanes), total)

    def _transform_outputs(self, square: Expr, row: Expr, panel: Expr) -> None:
        builder, size, lanes = self.context.builder, self.scheme.size, self.span
        batch, *corner = self._corner(square)
        held = builder.array("outputs", self.format.total, size**self.layer.rank * lanes)
        step, pitch = self.cover.dilation, self.pitches[1]

        def transform(columns: Expr, within: Expr) -> None:
            channels = panel * self.tile.width + columns
            start = self.after[1] + row * self.tile.width + columns
            loaded = [
                builder.let("m", ir.load(self.after[0], start + position * pitch))
                for position in range(self.cover.positions)
            ]
            results = _each_way(self.scheme.outputs, self.scheme.side, loaded)
            bias = 0 if self.bias is None else ir.load(self.bias, channels).cast(held.dtype)
            for at, y in enumerate(results):
                builder.store(held, at * lanes + within, self.scheme.finish(y) + bias)

        def visit(start: Expr, used: int) -> None:
            for part in range(0, used, self.tile.lanes):
                within = part + E.lane(min(self.tile.lanes, used - part))
                transform(start + within, within)
            within = E.lane(used)
            channels = panel * self.tile.width + start + within
            with ExitStack() as loops:
                number, point = E.ZERO, [batch]
                for first, extent in zip(corner, self.layer.y.shape[1:], strict=False):
                    count = E.minimum((extent - first + step - 1) // step, size)
                    n = loops.enter_context(builder.loop("output", count))
                    number = number * size + n
                    point.append(builder.let("place", first + n * step, below=extent))
                y = builder.let("y", ir.load(held, number * lanes + within))
                self.layer.store(self.context)((*point, E.ZERO, channels), self.format.result(y))

        vectors = -(-self.tile.width // lanes)
        whole = E.minimum(self.outputs // lanes - panel * vectors, vectors)
        with builder.loop("vector", whole) as n:
            visit(n * lanes, lanes)
        if self.outputs % lanes:
            with builder.when(panel.eq(self.panels - 1)):
                visit(E.const(self.outputs // lanes % vectors * lanes), self.outputs % lanes)
