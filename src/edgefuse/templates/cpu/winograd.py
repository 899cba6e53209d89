"""3x3 convolutions with up to four times fewer multiplications, by Winograd's minimal filtering.

Before, a 4x4 square of outputs takes 16 * 9 = 144 products for each pair of channels:

    for pixel, m:
        for tap, c: y[pixel, m] += x[pixel + tap, c] * w[m, tap, c]

After, it takes 36. The weights are transformed once, when the model is compiled:

    for block of squares:               # tasks share these out
        for square, c: u[0:36, square, c] = transform(the square's 6x6 inputs in channel c)
        for position in 0:36: v[position] = u[position] @ transformed_w[position]
        for square, m: the square's 4x4 outputs in channel m = transform_back(v[0:36, square, m])

Small images use 2x2 squares, with 16 products for 36. The error is about 1e-5 of the output.
Half arithmetic always uses those, because 4x4 squares would lose two of its three digits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, Array
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.target import Target
from edgefuse.templates.constants import empty_aligned, fits_half, pad_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import tiles
from edgefuse.templates.cpu.formats import FLOATS, HALVES, OperandFormat
from edgefuse.templates.cpu.operands import PackedPanels, Turn
from edgefuse.templates.cpu.products import split_work
from edgefuse.templates.cpu.scratch import thread_room, thread_scratch
from edgefuse.templates.cpu.sums import Product
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import count_tasks, shape_text, share, task_loop, vector_loop

Transform = Callable[[Sequence[Expr]], list[Expr]]
_BYTES_A_CYCLE = 8
"""How fast one core reads weights that are in no cache."""


def _inputs_6(d: Sequence[Expr]) -> list[Expr]:
    a, b = E.fma(d[2], -4, d[4]), E.fma(d[1], -4, d[3])
    c, e = d[4] - d[2], d[3] - d[1]
    first, last = (E.fma(d[n], 4, E.fma(d[n + 2], -5, d[n + 4])) for n in (0, 1))
    return [first, a + b, a - b, E.fma(e, 2, c), E.fma(e, -2, c), last]


def _outputs_4(m: Sequence[Expr]) -> list[Expr]:
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, E.fma(d, 2, b), E.fma(c, 4, a), E.fma(d, 8, b) + m[5]]


def _means_4(d: Sequence[Expr]) -> list[Expr]:
    """Half of each sum or difference, so that none is larger than the inputs."""
    a, b = d[1] * 0.5, d[2] * -0.5
    return [E.fma(d[0], 0.5, b), a - b, a + b, E.fma(d[3], -0.5, a)]


def _outputs_2(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


@dataclass(frozen=True)
class Scheme:
    size: int
    """The side of a square of outputs. That of its inputs is two more."""
    inputs: Transform
    outputs: Transform
    weights: tuple[tuple[float, ...], ...]
    format: OperandFormat = FLOATS

    @property
    def positions(self) -> int:
        return (self.size + 2) ** 2

    def squares(self, layer: Layer) -> E.Shape:
        return (layer.y.shape[0], *(E.ceil_div(n, self.size) for n in layer.y.shape[1:3]))


_SCHEMES = (
    Scheme(
        4,
        _inputs_6,
        _outputs_4,
        ((1 / 4, 0, 0), (-1 / 6, -1 / 6, -1 / 6), (-1 / 6, 1 / 6, -1 / 6),
         (1 / 24, 1 / 12, 1 / 6), (1 / 24, -1 / 12, 1 / 6), (0, 0, 1)),
    ),
    Scheme(
        2,
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
        _outputs_2,
        ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
    ),
)  # fmt: skip
_IN_HALVES = Scheme(2, _means_4, _outputs_2, ((2, 0, 0), (1, 1, 1), (-1, 1, -1), (0, 0, 2)), HALVES)


def choose_scheme(layer: Layer, target: Target) -> Scheme | None:
    """The scheme that should take the fewest cycles, if it clearly beats the direct sum."""
    window = layer.window
    if not isinstance(layer.op, P.Contract) or layer.op.is_exact:
        return None
    if layer.dtype is not F32 or not layer.w.is_constant:
        return None
    if (window.size, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)):
        return None
    groups, outputs, _, _, inputs = E.hints(layer.w.shape)
    lanes = target.lanes
    if groups > 1 or min(inputs, outputs) < max(lanes, 16):
        return None

    def cycles(scheme: Scheme) -> float:
        count = E.hint(E.volume(scheme.squares(layer)))
        products = max(count, 8) * inputs * outputs / lanes / 2
        transforms = count * (inputs + outputs) / lanes * 6
        return scheme.positions * (
            max(products, inputs * outputs * 4 / _BYTES_A_CYCLE) + transforms
        )

    best = min(_SCHEMES, key=cycles)
    return best if cycles(best) < 0.75 * E.hint(layer.y.size) * 9 * inputs / lanes / 2 else None


def in_halves(context: KernelContext, layer: Layer) -> Scheme | None:
    """The scheme for half arithmetic, if the layer may use it. It adds up nine weights."""
    return _IN_HALVES if layer.may_use_halves(context) and fits_half(9 * fold(layer.w)) else None


def has_room(context: KernelContext, layer: Layer, scheme: Scheme) -> bool:
    """Whether a few transformed squares fit the arena. In a very small model they do not."""
    least = 8 * 4 * scheme.positions * (int(layer.inputs) + min(int(layer.outputs), 64))
    return context.room >= min(context.options.threads, 2) * least


def _both_ways(transform: Transform, square: Sequence[Sequence[Expr]]) -> list[list[Expr]]:
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [transform(row) for row in zip(*columns, strict=True)]


class Winograd:
    def __init__(self, context: KernelContext, layer: Layer, scheme: Scheme) -> None:
        self.context, self.layer, self.scheme = context, layer, scheme
        self.inputs, self.outputs = int(layer.inputs), int(layer.outputs)
        self.squares = E.volume(scheme.squares(layer))
        self.format = format = scheme.format
        size = format.total.itemsize
        rows, heights = tiles.covered(self.squares), tiles.heights(self.squares, self.inputs, size)
        self.tile = tile = tiles.choose_tile(
            context.target, format, rows, self.outputs, heights, whole=True
        )
        self.panels = -(-self.outputs // tile.width)
        self.count = E.ceil_div(self.squares, tile.rows)

        count, row_bytes = E.larger(self.count, 1), scheme.positions * self.inputs * size
        cache, squares = context.target.l2_bytes, self.squares
        # Weights that stay in the cache leave less of it; others are worth reading fewer times.
        room = cache // 8 if row_bytes * self.outputs <= cache else cache * 2 // 3
        block = max(min(room, thread_room(context, 2 * room) // 2) // (tile.rows * row_bytes), 1)
        tasks = count_tasks(context, squares * row_bytes * self.outputs // 64, count * self.panels)
        heavy, least = self.outputs - 4 * squares, E.ceil_div(count, block)
        blocks, self.parts = split_work(context, tasks, least, self.panels, heavy)
        self.blocks = E.larger(E.smaller(blocks, count), 1)
        self.tasks = E.smaller(tasks, self.blocks * self.parts)
        self.turns = E.larger(E.ceil_div(count, self.blocks), 1)
        """The most tiles in a block."""
        block = self.turns if isinstance(self.turns, int) else block

        weights = PackedPanels(
            context, format, self._transformed_weights(), self.inputs, None, layer.w
        )
        self.product = Product(context, format, tile, weights, 0, (), self.inputs)
        bias = layer.biased[1]
        self.bias = None if bias is None else context.constant("bias", bias)
        # One more cache line keeps the positions of a square out of one set of the cache.
        self.pitches = [block * tile.rows * n + 64 // size for n in (self.inputs, tile.width)]
        self.before, self.after = (
            thread_scratch(context, "squares", format.total, scheme.positions * pitch, self.tasks)
            for pitch in self.pitches
        )

    def _transformed_weights(self) -> Array:
        """As one matrix, with a panel for each position of each panel of the outputs."""
        matrix, width = np.array(self.scheme.weights), self.tile.width
        both, w = np.kron(matrix, matrix).astype(np.float32), fold(self.layer.w)[0]
        shape = 1, self.panels, len(both), self.inputs * width
        result = empty_aligned(shape, self.format.total.numpy)
        for n, panel in enumerate(result[0]):
            taps = pad_axis(w[n * width : (n + 1) * width], 0, width).transpose(1, 2, 3, 0)
            np.matmul(both, taps.reshape(9, -1), out=panel)
        return result

    def emit(self) -> None:
        builder, tile, positions = self.context.builder, self.tile, self.scheme.positions
        with task_loop(builder, "unit", self.tasks, self.parts * self.blocks) as unit:
            part, block = E.unflatten(unit, E.exprs((self.parts, self.blocks)))
            start, stop = (builder.let("tile", n) for n in share(block, self.blocks, self.count))
            first, last = start * tile.rows, E.minimum(stop * tile.rows, self.squares)
            base = tiles.first_row(self.context, tile, start, self.squares)
            with builder.loop("square", last, start=base) as n:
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
        size, shape = self.scheme.size, shape_text(self.layer.y.shape)
        comment = f"squares of {size} to {shape}, tiles of {tile}{self.format.remark}"
        self.context.launch("winograd", comment, [self.tasks])

    def _corner(self, square: Expr) -> list[Expr]:
        known = self.context.builder.let("square", square, below=self.squares)
        batch, down, across = E.unflatten(known, E.exprs(self.scheme.squares(self.layer)))
        return [batch, down * self.scheme.size, across * self.scheme.size]

    def _transform_inputs(self, square: Expr, row: Expr) -> None:
        context, x, side = self.context, self.layer.x, range(self.scheme.size + 2)
        batch, top, left = self._corner(square)
        top, left = top - self.layer.window.before[0], left - self.layer.window.before[1]

        def transform(channels: Expr) -> None:
            def load(down: Expr, across: Expr) -> Expr:
                valid = (down >= 0) & (down < x.shape[1]) & ((across >= 0) & (across < x.shape[2]))
                point = batch, down, across, 0, channels
                return self.format.input(context.load_padded(x, point, valid))

            loaded = [[load(top + i, left + j) for j in side] for i in side]
            results = (y for line in _both_ways(self.scheme.inputs, loaded) for y in line)
            for position, y in enumerate(results):
                at = self.before[1] + position * self.pitches[0] + row * self.inputs + channels
                context.builder.store(self.before[0], at, y)

        vector_loop(context.builder, "channel", self.inputs, self.tile.lanes, transform)

    def _multiply(self, position: Expr, number: Expr, base: Expr, turn: Expr) -> None:
        square, tile = tiles.tile_rows(self.context, self.tile, number, self.squares), self.tile
        source = self.before[1] + position * self.pitches[0]

        def rows(n: int, _: P.Index, at: Expr) -> Expr:
            return ir.load(self.before[0], source + (square(n) - base) * self.inputs + at)

        def put(n: E.Operand, columns: Expr, total: Expr) -> None:
            start = self.after[1] + position * self.pitches[1] + (square(n) - base) * tile.width
            self.context.builder.store(self.after[0], start + columns, self.format.input(total))

        own = Turn(turn, self.turns)
        if self.product.has_parts:
            self.product.compute(rows, tile.width, put, E.const(tile.rows), turn=own)
            return
        for n, sums in enumerate(self.product.multiply(rows, tile.width, turn=own)):
            for v, total in enumerate(sums):
                put(n, v * tile.lanes + E.lane(tile.lanes), total)

    def _transform_outputs(self, square: Expr, row: Expr, panel: Expr) -> None:
        builder, size, lanes = self.context.builder, self.scheme.size, self.tile.lanes
        batch, top, left = self._corner(square)
        dtype, side = self.format.total, range(size + 2)
        held = builder.array("outputs", dtype, size * size * lanes)
        (height, width), pitch = self.layer.y.shape[1:3], self.pitches[1]

        def transform(columns: Expr) -> None:
            channels = panel * self.tile.width + columns
            start = self.after[1] + row * self.tile.width + columns
            loaded = [
                [
                    builder.let("m", ir.load(self.after[0], start + (i * len(side) + j) * pitch))
                    for j in side
                ]
                for i in side
            ]
            within = E.lane(columns.lanes)
            results = (y for line in _both_ways(self.scheme.outputs, loaded) for y in line)
            for n, y in enumerate(results):
                builder.store(
                    held,
                    n * lanes + within,
                    y + (0 if self.bias is None else ir.load(self.bias, channels).cast(dtype)),
                )
            with builder.loop("down", E.minimum(height - top, size)) as i:
                down = builder.let("down", top + i, below=height)
                with builder.loop("across", E.minimum(width - left, size)) as j:
                    point = (
                        batch,
                        down,
                        builder.let("across", left + j, below=width),
                        E.ZERO,
                        channels,
                    )
                    y = builder.let("y", ir.load(held, (i * size + j) * lanes + within))
                    self.layer.store(self.context)(point, self.format.result(y))

        whole = E.minimum(self.outputs // lanes - panel * self.tile.vectors, self.tile.vectors)
        with builder.loop("vector", whole) as n:
            transform(n * lanes + E.lane(lanes))
        if self.outputs % lanes:
            with builder.when(panel.eq(self.panels - 1)):
                transform(
                    self.outputs // lanes % self.tile.vectors * lanes + E.lane(self.outputs % lanes)
                )
