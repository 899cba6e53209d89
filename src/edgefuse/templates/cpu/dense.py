"""The rows of a convolution of one group, for `bands`.

Before, for one row of the output:

    for column, m:
        for i, j, c: y[column, m] += x[i, column + j, c] * w[m, i, j, c]

After, in `Dense`, vectors lie along the outputs `m`. The ring holds the padding, so one line of a
window is a single stretch of memory, and `j` and `c` become one loop `k`:

    for panel of outputs, tile of columns:
        for i, k: sums[tile, panel] += ring[i, tile's windows, k] * panel[i, k]

`Narrow` is for too few outputs to fill a vector, as in the last layer of a mask. Its vectors lie
along `k`, and their lanes are added up at the end.
"""

from __future__ import annotations

from collections.abc import Callable

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Dim, Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import tiles
from edgefuse.templates.cpu.formats import FLOATS, OperandFormat, may_read_in_place
from edgefuse.templates.cpu.operands import Turn, pack
from edgefuse.templates.cpu.producers import RowProducer, WorkSplit
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.cpu.sums import Product
from edgefuse.templates.layer import Layer, Sink
from edgefuse.templates.sweep import share, vector_loop

Place = Callable[[E.Operand], Expr]


class Dense(RowProducer):
    """A convolution of one group, with tiles that lie along a row."""

    def __init__(self, context: KernelContext, layer: Layer, split: WorkSplit, first: bool) -> None:
        super().__init__(context, layer, split, first)
        window, format, channels = layer.window, self.format, int(layer.inputs)
        self.width, columns = layer.y.shape[2], int(layer.outputs)
        self.planar = self.ring is not None and self.ring.arrangement == "planes"
        joined = self.ring is not None and not self.planar and window.dilation[1] == 1
        taps, run = (
            (window.size[:1], window.size[1] * channels) if joined else (window.size, channels)
        )
        heights = tiles.heights(self.width, channels * window.stride[1], format.x_type.itemsize)
        rows, own = tiles.covered(self.width), -(-columns // split.parts)
        self.tile = tiles.choose_tile(context.target, format, rows, own, heights)
        weights = pack(context, layer, format, self.tile, run)
        lower = tiles.last_height(self.tile, self.width)
        self.product = Product(
            context, format, self.tile, weights, columns, taps, run, lower, self.width
        )
        if format.w_zero:
            self.offsets = thread_scratch(
                context, "offsets", format.total, self.rows * self.width, split.tasks
            )

    def __str__(self) -> str:
        return f"tiles of {self.tile}{self.format.remark}"

    def _reads_in_place(self) -> bool:
        if not may_read_in_place(self.context, self.layer, self.format):
            return False
        x = self.context.load(self.layer.x, P.axes_of(self.layer.x.shape))
        return self.format.input(x).op == "load"

    def _input(self, batch: Expr, row: Expr, column: Expr, taps: P.Index, at: Expr) -> Expr:
        window, (down, across) = self.layer.window, (*taps, E.ZERO)[:2]
        row = row * window.stride[0] + down * window.dilation[0]
        column = column * window.stride[1] + across * window.dilation[1]
        if self.ring is None:
            return self.format.input(self.context.load(self.layer.x, (batch, row, column, 0, at)))
        return self.ring.get(row, column, at)

    def _columns(self, number: Expr) -> tuple[Place, Place]:
        """The column that each row of a tile reads at, and the one that it is stored to."""
        if self.product.lower:
            let, start = self.context.builder.let, number * self.tile.rows
            return (
                lambda n: start + n,
                lambda n: let("place", E.minimum(start + n, self.width - 1), below=self.width),
            )
        if self.ring is None:
            column = tiles.tile_rows(self.context, self.tile, number, self.width)
            return column, column
        start, place = tiles.tile_span(self.context, self.tile.rows, number, self.width)
        return lambda n: start + n, place

    def emit(self, batch: Expr, start: Expr, stop: Expr, sink: Sink) -> None:
        builder, product = self.context.builder, self.product
        count, height = E.ceil_div(self.width, self.tile.rows), self.layer.y.shape[1]

        def offset_at(line: Expr, column: Expr) -> Expr:
            return self.offsets[1] + line * self.width + column

        if self.format.w_zero:
            with builder.loops("pixel", (stop - start, self.width)) as (line, column):
                total = product.input_sum(lambda *at: self._input(batch, start + line, column, *at))
                builder.store(self.offsets[0], offset_at(line, column), total)

        def panel(first: Expr, width: Dim | Expr) -> None:
            with builder.loop("line", stop - start) as line:
                row = builder.let("row", start + line, below=height)
                with builder.loop("tile", count) as number:
                    read, place = self._columns(number)
                    offsets = [
                        ir.load(self.offsets[0], offset_at(line, place(n)))
                        for n in range(self.tile.rows if self.format.w_zero else 0)
                    ]
                    left = tiles.rows_left(self.tile.rows, read(0), self.width)
                    product.compute(
                        lambda n, *at: self._input(batch, row, read(n), *at),
                        width,
                        lambda n, at, y: sink((batch, row, place(n), E.ZERO, first + at), y),
                        self.width - read(0) if product.lower else left,
                        adjacent=not self.planar,
                        offsets=offsets,
                        turn=Turn(line * count + number, max(self.rows * E.hint(count), 1)),
                    )

        product.each_panel(E.ZERO, *share(self.part, self.parts, product.panels), panel)


class Narrow(RowProducer):
    """A float convolution with too few outputs to fill a vector. Vectors lie along the window."""

    def __init__(self, context: KernelContext, layer: Layer, split: WorkSplit, first: bool) -> None:
        super().__init__(context, layer, split, first=False)  # Its ring has channels innermost.
        self.columns, self.length = int(layer.outputs), layer.window.size[1] * int(layer.inputs)
        self.width = layer.y.shape[2]
        fitting = (context.target.vector_registers - 2) // self.columns - 1
        self.run = min(
            fitting, 8 // self.columns + 2, tiles.MOST_POINTERS, tiles.covered(self.width)
        )
        self.weights = context.constant("weights", fold(layer.w), layer.w)

    @staticmethod
    def suits(layer: Layer, lanes: int) -> bool:
        if layer.is_depthwise or layer.dtype is not F32:
            return False
        if layer.window.dilation[1] > 1 or layer.inputs < 4:
            return False
        height, length = layer.window.size[0], layer.window.size[1] * int(layer.inputs)
        # Adding up a vector's lanes costs about as much as twelve multiplies.
        cost = int(layer.outputs) * (height * -(-length // lanes) + 12)
        return layer.outputs <= lanes // 2 and cost < 0.6 * height * length

    def _format(self) -> OperandFormat:
        return FLOATS

    def __str__(self) -> str:
        return f"runs of {self.run}"

    def emit(self, batch: Expr, start: Expr, stop: Expr, sink: Sink) -> None:
        builder, bias = self.context.builder, self.layer.biased[1]
        runs = E.ceil_div(self.width, self.run)
        with builder.loops("run", (stop - start, runs)) as (line, number):
            row = builder.let("row", start + line, below=self.layer.y.shape[1])
            first, place = tiles.tile_span(self.context, self.run, number, self.width)
            sums = list(enumerate(self._sums(row, first)))
            for n, totals in reversed(sums):
                point = (batch, row, place(n), E.ZERO)
                for column, total in enumerate(totals):
                    y = ir.fold_lanes("add", total) + (
                        0 if bias is None else float(bias[0, column])
                    )
                    sink((*point, E.const(column)), builder.let("y", y))

    def _sums(self, row: Expr, first: Expr) -> list[list[Expr]]:
        builder, window, ring, zero = (
            self.context.builder,
            self.layer.window,
            self.ring,
            E.const(0, F32),
        )
        assert ring is not None
        totals = [
            [builder.register("sum", zero, self.lanes) for _ in range(self.columns)]
            for _ in range(self.run)
        ]
        with builder.loop("tap", window.size[0]) as tap:
            source = row * window.stride[0] + tap * window.dilation[0]

            def whole(x: Expr) -> Expr:
                full = x if x.lanes == self.lanes else ir.extend(x, x.lanes, self.lanes, zero)
                return builder.let("operand", full)

            def step(at: Expr) -> None:
                weights = [
                    whole(ir.load(self.weights, (m * window.size[0] + tap) * self.length + at))
                    for m in range(self.columns)
                ]
                for n, sums in enumerate(totals):
                    x = whole(ring.get(source, (first + n) * window.stride[1], at))
                    for total, w in zip(sums, weights, strict=True):
                        builder.assign(total, E.fma(x, w, total))

            vector_loop(builder, "k", self.length, self.lanes, step)
        return totals
