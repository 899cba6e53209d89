"""Pooling and depthwise convolution with vectors along the width, one channel at a time.

It serves images that lie in memory channel by channel, and those with too few channels to fill a
vector. Before, each output visits its whole window:

    for channel, row, column: for i, j: y = max(y, x[channel, row + i, column + j])

After, a band of rows is prepared in scratch, with its padding. A pooling reduces the height of
its window on the way there, so a 9x9 window takes 18 steps in place of 81:

    for channel, band:
        for row, vector: for i: lines[row, vector] = max(..., x[channel, row + i, vector])
        for row, vector: for j: y[channel, row, vector] = max(..., lines[row, vector + j])

A convolution copies the rows as they are, and a few rows of outputs share each load of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack

from edgefuse import expr as E
from edgefuse.expr import Dim, Expr
from edgefuse.fusion.layout import has_few_channels, planar_order
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import count_tasks, shape_text, task_loop, vector_loop

_BAND_BYTES = 16 << 10
_ROWS_AT_ONCE = 4
_MOST_UNROLLED = 9
_FEW_TAPS = 3


def suits(context: KernelContext, layer: Layer) -> bool:
    node, order = layer.group.anchors[0], context.storage.orders.get(layer.y)
    return has_few_channels(node, context.target) or (
        order is not None and order == planar_order(node)
    )


class Planes:
    def __init__(self, context: KernelContext, layer: Layer) -> None:
        self.context, self.layer, self.window = context, layer, layer.window
        window, rank = layer.window, layer.rank
        self.deep = max(rank - 2, 0)
        """Axes before the height, which a band has one output of."""
        self.height: Dim = layer.y.shape[rank - 1] if rank > 1 else 1
        self.width, self.source_width = layer.y.shape[rank], layer.x.shape[rank]
        self.taps, self.stride, self.step = (
            values[-2] if rank > 1 else 1
            for values in (window.size, window.stride, window.dilation)
        )
        """Of the height."""
        reach = (self.width - 1) * window.stride[-1] + window.span(rank - 1)
        self.pitch = E.larger(reach, window.before[-1] + self.source_width)
        self.together = 1 if layer.is_pool else min(_ROWS_AT_ONCE, max(E.hint(self.height), 1))
        self.slices = 1 if layer.is_pool else math.prod(window.size[: self.deep])
        line_bytes = max(E.hint(self.pitch), 1) * layer.dtype.itemsize * self.slices
        fitting = _BAND_BYTES // line_bytes // (1 if layer.is_pool else self.stride)
        if not layer.is_pool:  # Neighbouring bands copy some of the same rows.
            fitting = max(fitting, self.taps)
        height = max(E.hint(self.height), 1)
        bands = -(-height // max(fitting, 1))
        self.rows = -(-height // bands // self.together) * self.together
        """Of outputs in a band."""
        self.lines = self.rows if layer.is_pool else self._span(self.rows)

    def _span(self, rows: int) -> int:
        return (rows - 1) * self.stride + (self.taps - 1) * self.step + 1

    def emit(self) -> None:
        context, layer, builder = self.context, self.layer, self.context.builder
        bands, count = E.ceil_div(self.height, self.rows), self.slices * self.lines * self.pitch
        extents = (layer.y.shape[0], layer.outputs, *layer.y.shape[1 : 1 + self.deep], bands)
        steps = sum(self.window.size) if layer.is_pool else layer.taps
        work = layer.y.size * (steps + 4) // context.target.lanes
        tasks = count_tasks(context, work, E.volume(extents))
        self.buffer, self.base = thread_scratch(context, "lines", layer.dtype, count, tasks)
        self.start = E.identity(layer.kind, layer.dtype)
        if not layer.is_pool:
            data = fold(layer.w).astype(layer.dtype.numpy) - layer.dtype.numpy.type(layer.w_zero)
            self.weights = context.constant("weights", data, layer.w)
        lanes = context.target.lanes
        vector_loop(builder, "at", count, lanes, lambda at: self._put(E.ZERO, at, self.start))
        with task_loop(builder, "unit", tasks, E.volume(extents)) as unit:
            self.batch, self.channel, *self.outer, band = E.unflatten(unit, E.exprs(extents))
            self.top = builder.let("top", band * self.rows)
            self._pool() if layer.is_pool else self._convolve()
        name = "pool" if layer.is_pool else "depthwise"
        comment = f"{name} {shape_text(self.window.size)} to {shape_text(layer.y.shape)}, by planes"
        context.launch(name, comment, [tasks])

    def _put(self, line: Expr, column: Expr, value: Expr) -> None:
        self.context.builder.store(self.buffer, self.base + line * self.pitch + column, value)

    def _get(self, line: Expr, column: Expr, tap: Expr) -> Expr:
        at = column * self.window.stride[-1] + tap * self.window.dilation[-1]
        return ir.load(self.buffer, self.base + line * self.pitch + at)

    def _point(self, row: Expr, column: Expr) -> P.Index:
        rows = (row,) * (self.layer.rank > 1)
        return (self.batch, *self.outer, *rows, column, *self.layer.channel(self.channel))

    def _source(self, taps: P.Index, row: Expr) -> tuple[Callable[[Expr], Expr], Expr]:
        """One row of the input, under `taps` of the deep axes, and whether it is no padding."""
        layer, window = self.layer, self.window
        places = [window.position(n, self.outer[n], tap) for n, tap in enumerate(taps)]
        places += [row - window.before[-2]] if layer.rank > 1 else []
        valid = E.TRUE
        for place, extent in zip(places, layer.x.shape[1:], strict=False):
            valid &= (place >= 0) & (place < extent)

        def load(column: Expr) -> Expr:
            index = (self.batch, *places, column, *layer.channel(self.channel))
            x = self.context.load(layer.x, index).cast(layer.dtype)
            return x - layer.x_zero if layer.x_zero else x

        return load, valid

    def _across(self, extent: Dim, registers: int, visit: Callable[[Expr], None]) -> None:
        """Visits a row in vectors of some registers. The last may overlap the one before."""
        builder, lanes = self.context.builder, self.context.target.lanes
        if not isinstance(extent, int):
            vector_loop(builder, "at", extent, lanes, visit)
            return
        widths = [n for k in range(registers.bit_length()) if (n := lanes << k) <= extent]
        lanes = min(widths[::-1], key=lambda n: -(-extent // n) * (n + lanes // 2), default=extent)
        with builder.loop("vector", -(-extent // lanes)) as vector:
            last = extent - lanes
            visit(
                builder.let("at", E.minimum(vector * lanes, last), below=last + 1) + E.lane(lanes)
            )

    def _pool(self) -> None:
        builder, window, kind = self.context.builder, self.window, self.layer.kind
        count = builder.let("count", E.minimum(self.height - self.top, self.rows))

        def down(column: Expr) -> None:
            total = builder.register("total", self.start, column.lanes)
            written = self.taps if self.taps <= _FEW_TAPS else 1
            extents = (*window.size[: self.deep], self.taps // written)
            with builder.loops("tap", extents) as (*deep, tap):
                for k in range(written):
                    row = (self.top + line) * self.stride + (tap + k) * self.step
                    load, valid = self._source(tuple(deep), row)
                    with builder.when(valid):
                        builder.assign(total, E.binary(kind, total, load(column)))
            self._put(line, column + window.before[-1], total)

        def along(column: Expr) -> None:
            total, size = (
                builder.register("total", self._get(line, column, E.ZERO)),
                window.size[-1],
            )
            with ExitStack() as stack:
                taps = list(map(E.const, range(1, size)))
                if size > _MOST_UNROLLED:
                    taps = [stack.enter_context(builder.loop("tap", size, start=1))]
                for tap in taps:
                    builder.assign(total, E.binary(kind, total, self._get(line, column, tap)))
            self.context.store(self._point(row, column), builder.let("result", total))

        with builder.loop("line", count) as line:
            self._across(self.source_width, 4, down)
        with builder.loop("line", count) as line:
            row = builder.let("row", self.top + line, below=self.height)
            self._across(self.width, 4, along)

    def _convolve(self) -> None:
        builder, window = self.context.builder, self.window
        deep_sizes = E.exprs(window.size[: self.deep])
        with builder.loops("line", (*deep_sizes, self.lines)) as (*deep, number):
            line = E.flatten(deep, deep_sizes) * self.lines + number
            load, valid = self._source(tuple(deep), self.top * self.stride + number)
            before, width = window.before[-1], self.source_width
            with builder.when(valid):
                self._across(width, 1, lambda at: self._put(line, at + before, load(at)))
            with builder.otherwise():
                self._across(width, 1, lambda at: self._put(line, at + before, self.start))
        count = E.minimum(self.height - self.top, self.rows)
        with builder.loop("first", count, step=self.together) as first:
            registers = 8 // self.together
            self._across(self.width, registers, lambda column: self._sums(first, column))

    def _sums(self, first: Expr, column: Expr) -> None:
        """Of `together` rows, from the band's row `first`."""
        builder, across = self.context.builder, self.window.size[-1]
        totals = [builder.register("sum", self.start, column.lanes) for _ in range(self.together)]
        written = self.taps if self.taps <= _MOST_UNROLLED else 1
        with builder.loops("tap", (self.slices, self.taps // written, across)) as (
            deep,
            level,
            tap,
        ):
            uses: dict[int, list[tuple[Expr, int]]] = {}
            for n, total in enumerate(totals):
                for k in range(written):
                    uses.setdefault(n * self.stride + k * self.step, []).append((total, k))
            top = deep * self.lines + first * self.stride + level * self.step
            for offset, users in sorted(uses.items()):
                x = builder.let("x", self._get(top + offset, column, tap))
                for total, k in users:
                    place = ((self.channel * self.slices + deep) * self.taps + level + k) * across
                    builder.assign(total, E.fma(x, ir.load(self.weights, place + tap), total))
        for n, total in enumerate(totals):
            with builder.when(self.top + first + n < self.height):
                row = builder.let("row", self.top + first + n, below=self.height)
                self.context.store(self._point(row, column), builder.let("result", total))
