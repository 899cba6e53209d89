"""The few rows of a layer's input that its window needs, padded and in the layer's format.

Rows are numbered with the padding above included, and take turns in a ring in the thread's scratch.
"""

from __future__ import annotations

from typing import Literal

from edgefuse import expr as E
from edgefuse.dtypes import I32, U32, DType
from edgefuse.expr import Dim, Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.extents import round_up
from edgefuse.templates.cpu.formats import OperandFormat, choose_format
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.cpu.tiles import MOST_POINTERS, copied_lanes
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import vector_loop

Arrangement = Literal["pixels", "planes", "vectors"]
"""Within a row: channels innermost, columns innermost, or `[vector of channels][column][lane]`."""


def padded_width(layer: Layer) -> Dim:
    window, width = layer.window, layer.x.shape[2]
    return window.before[1] + width + E.larger(window.after(1, width, layer.y.shape[2]), 0)


def _is_stacked(layer: Layer, format: OperandFormat) -> bool:
    """Whether each word holds a column's last few rows, the newest in its high bits, so that one
    dot product covers several taps of a depthwise window. NEON zips the rows as it reads them."""
    return layer.is_depthwise and format.pack > 1 and format.joined == 1


def _ring_rows(layer: Layer, format: OperandFormat, rows: int) -> tuple[DType, int]:
    """The type and the number of a ring's rows, for `rows` of the output at a time."""
    window = layer.window
    count = (rows - 1) * window.stride[0] + window.span(0)
    if not _is_stacked(layer, format):
        return format.x_type, count
    folded = (window.size[0] - 1) % format.pack * window.dilation[0]
    return I32, max(count - folded, window.dilation[0] + 1)


def least_ring_bytes(layer: Layer, target: Target) -> int:
    dtype, rows = _ring_rows(layer, choose_format(layer, target, packed=True), 1)
    return rows * E.hint(padded_width(layer) * layer.inputs) * dtype.itemsize


class Ring:
    def __init__(
        self,
        context: KernelContext,
        layer: Layer,
        format: OperandFormat,
        rows: int,
        channels: int,
        tasks: Dim,
        first: bool,
    ) -> None:
        """For `rows` of the output and `channels` of the input at a time. The `first` ring of a
        chain is filled from memory."""
        self.context, self.layer, self.format, window = context, layer, format, layer.window
        self.lanes, self.channels = format.span(context.target), channels
        self.first_channel = E.ZERO
        self.width = padded_width(layer)
        self.stacked = _is_stacked(layer, format)
        self.dtype, self.size = _ring_rows(layer, format, rows)
        self.arrangement: Arrangement = "vectors" if layer.is_depthwise else "pixels"
        if first and not layer.is_depthwise and format.pack == 1 and self._is_planar():
            self.arrangement = "planes"
        held = round_up(self.channels, self.lanes) if layer.is_depthwise else self.channels
        self.pitch = round_up(held * self.width, 64 // self.dtype.itemsize)
        count = self.size * self.pitch
        if not isinstance(self.width, int):  # A tile may be wider than the image.
            count += MOST_POINTERS * window.stride[1] * held
        self.buffer, self.base = thread_scratch(context, "ring", self.dtype, count, tasks)

    def _source(self, batch: Expr, row: Expr, column: Expr, channel: Expr) -> Expr:
        channels = self.layer.channel(self.first_channel + channel)
        return self.context.load(self.layer.x, (batch, row, column, *channels))

    def _is_planar(self) -> bool:
        batch, row, column, channel = P.axes_of((*self.layer.x.shape[:3], self.channels))
        across = self._source(batch, row, column, E.lane(min(self.channels, 2)))
        return not ir.is_dense(across) and ir.is_dense(self._source(batch, row, E.lane(2), channel))

    def _position(self, row: Expr, column: Expr, channel: Expr) -> Expr:
        start = self.base + row % self.size * self.pitch
        if self.arrangement == "pixels":
            return start + column * self.channels + channel
        if self.arrangement == "planes":
            return start + channel * self.width + column
        return (
            start
            + (channel // self.lanes * self.width + column) * self.lanes
            + channel % self.lanes
        )

    def get(self, row: Expr, column: Expr, channel: Expr) -> Expr:
        """With channels innermost, `channel` may run on into the following columns."""
        return ir.load(self.buffer, self._position(row, column, channel))

    def get_two(self, row: Expr, column: Expr, channels: Expr) -> Expr:
        """For a depthwise layer: a whole vector of channels, and the same of the next column."""
        start = self._position(row, column, channels) - E.lane(self.lanes)
        return ir.load(self.buffer, start + E.lane(2 * self.lanes))

    def put(self, row: Expr, column: Expr, channel: Expr, x: Expr) -> None:
        """Writes an element of the input, in the input's own coordinates."""
        top, left = self.layer.window.before
        if self.arrangement != "vectors" or channel.lanes <= self.lanes:
            self._write(row + top, column + left, channel, x)
            return
        x = self.context.builder.let("x", ir.splat(x, channel.lanes))
        for first in range(0, channel.lanes, self.lanes):
            count = min(self.lanes, channel.lanes - first)
            part = channel - E.lane(channel.lanes) + first + E.lane(count)
            self._write(row + top, column + left, part, ir.shuffle(x, range(first, first + count)))

    def _write(self, row: Expr, column: Expr, channel: Expr, x: Expr) -> None:
        value = self.format.input(x)
        if self.stacked:
            bits = 32 // self.format.pack
            above = self.get(row + self.size - self.layer.window.dilation[0], column, channel)
            newest = (x.cast(I32) - self.format.x_shift).cast(U32) << (32 - bits)
            value = (newest | above.cast(U32) >> bits).cast(I32)
        self.context.builder.store(self.buffer, self._position(row, column, channel), value)

    def _padding(self) -> Expr:
        op, dtype = self.layer.op, self.layer.x.dtype
        return E.identity(op.kind, dtype) if isinstance(op, P.Pool) else E.const(op.x_zero, dtype)

    def prepare(self) -> None:
        """Writes what no row ever overwrites: the padding at the sides, and the unused lanes."""
        builder, left = self.context.builder, self.layer.window.before[1]
        value = self.format.input(self._padding())
        if self.stacked:
            bits = 32 // self.format.pack
            value = E.const(sum(value.value % (1 << bits) << n for n in range(0, 32, bits)), I32)
        if self.layer.is_depthwise and self.channels % self.lanes and self.dtype.is_float:
            last = self.channels // self.lanes * self.lanes + E.lane(self.lanes)
            with builder.loops("clear", (self.size, self.width)) as (row, column):
                builder.store(self.buffer, self._position(row, column, last), value)
        lanes = 1 if self.arrangement == "planes" else self.lanes
        for start, stop in ((0, left), (left + self.layer.x.shape[2], self.width)):
            with (
                builder.loop("row", self.size) as row,
                builder.loop("side", stop, start=start) as n,
            ):

                def fill(channel: Expr, row: Expr = row, column: Expr = n) -> None:
                    builder.store(self.buffer, self._position(row, column, channel), value)

                vector_loop(builder, "channel", self.channels, lanes, fill)

    def pad_row(self, row: Expr) -> None:
        """`row` is in the input's coordinates, and outside it."""
        self._fill_row(row, None)

    def copy_row(self, batch: Expr, row: Expr) -> None:
        self._fill_row(row, batch)

    def _fill_row(self, row: Expr, batch: Expr | None) -> None:
        builder, width, channels = self.context.builder, self.layer.x.shape[2], self.channels

        def element(column: Expr, channel: Expr) -> Expr:
            return self._padding() if batch is None else self._source(batch, row, column, channel)

        def copy(column: Expr, channel: Expr) -> None:
            self.put(row, column, channel, element(column, channel))

        if self.arrangement == "planes":
            with builder.loop("channel", channels) as channel:
                vector_loop(builder, "column", width, self.lanes, lambda at: copy(at, channel))
            return
        lanes = self.lanes
        if self.arrangement == "pixels":
            lanes = self.context.target.vector_bytes // self.dtype.itemsize
            probe = E.coordinate(
                "probe", E.as_expr(width * channels // lanes + 2)
            ) * lanes + E.lane(lanes)
            whole = element(probe // channels, probe % channels)
            if ir.is_dense(whole) and not any(
                n.op == "mod" and n.lanes > 1 for n in E.postorder([whole])
            ):
                lanes = copied_lanes(self.context.target, self.dtype, width)
                vector_loop(
                    builder, "at", width * channels, lanes,
                    lambda at: self.put(row, E.ZERO, at, element(at // channels, at % channels)),
                )  # fmt: skip
                return
        with builder.loop("column", width) as column:
            vector_loop(builder, "channel", channels, lanes, lambda at: copy(column, at))
