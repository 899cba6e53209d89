"""The rows of a depthwise convolution or a pooling, for `bands`.

Before, each output loads its whole window:

    for column, channel:
        for i, j: y[column, channel] += x[i, column + j, channel] * w[i, j, channel]

After, vectors lie along the channels, and a run of neighbouring outputs shares its loads. With a
3x3 window, a run of five outputs loads 21 vectors of the input in place of 45:

    for vector of channels, run of five columns:
        for i in 0:3, at in 0:7:
            v = ring[i, first + at, channels]
            for j in 0:3: if 0 <= at - j < 5: sums[at - j] += v * w[i, j, channels]
        store(sums)
"""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import Array
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.constants import pad_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import tiles
from edgefuse.templates.cpu.extents import round_up
from edgefuse.templates.cpu.producers import RowProducer, WorkSplit
from edgefuse.templates.layer import Layer, Sink
from edgefuse.templates.sweep import vector_loop

_UNROLLED_TAPS = 16
Uses = dict[Expr, list[tuple[Expr, Expr]]]
"""For each column of the input, from the left: the sums that it goes into, and under which tap."""


class Depthwise(RowProducer):
    """A depthwise convolution or a pooling. Neighbouring outputs share what they load."""

    def __init__(self, context: KernelContext, layer: Layer, split: WorkSplit, first: bool) -> None:
        super().__init__(context, layer, split, first)
        format, (height, across) = self.format, layer.window.size
        self.levels = -(-height // self.depth)
        """Words from the top of a window to its bottom."""
        self.width = layer.y.shape[2]
        self.run = most = tiles.MOST_POINTERS
        """Outputs at a time."""
        if isinstance(self.width, int):
            width = self.width
            self.run = min(range(1, min(most, width) + 1), key=lambda n: -(-width // n) * (n + 2))
        self.start = None
        if not layer.is_pool:
            count, last = self._channels(), int(layer.inputs) - self._channels()
            order = (
                np.minimum(np.arange(self.parts) * count, last)[:, None] + np.arange(count)
            ).ravel()
            data, bias = format.weights(fold(layer.w))[order], layer.biased[1]
            start = format.start(data, None if bias is None else bias[order])
            if start is not None:
                start = start.reshape(-1).astype(format.total.numpy)
                self.start = context.constant("bias", pad_axis(start, 0, self.lanes))
            # The oldest rows of the topmost word are above the window.
            data = pad_axis(data.reshape(-1, height, across)[:, ::-1], 1, self.depth)[:, ::-1]
            data = pad_axis(data, 0, self.lanes).reshape(
                -1, self.lanes, self.levels, self.depth, across
            )
            data = self._packed(data.transpose(0, 2, 4, 1, 3))
            self.weights = context.constant("weights", data, layer.w)

    @property
    def depth(self) -> int:
        """Rows of a window in one level."""
        return self.format.pack

    def _packed(self, weights: Array) -> Array:
        """From `[vector][level][tap][channel][row]`."""
        return weights.copy().view("int32") if self.format.dot else weights.copy()

    def __str__(self) -> str:
        return f"runs of {self.run}{self.format.remark}"

    def _channels(self) -> int:
        """Parts are whole vectors, and the last overlaps the one before."""
        channels = int(self.layer.inputs)
        return min(int(round_up(-(-channels // self.parts), self.lanes)), channels)

    def select(self, part: Expr) -> None:
        assert self.ring is not None
        self.part, last = part, int(self.layer.inputs) - self._channels()
        first = E.minimum(part * self._channels(), last)
        self.ring.first_channel = self.context.builder.let("channel", first, below=last + 1)

    def emit(self, batch: Expr, start: Expr, stop: Expr, sink: Sink) -> None:
        assert self.ring is not None
        builder, layer, offset = self.context.builder, self.layer, self.ring.first_channel
        with builder.loop("line", stop - start) as line:
            row = builder.let("row", start + line, below=layer.y.shape[1])

            def sweep(channels: Expr) -> None:
                vector = channels - E.lane(channels.lanes) + E.lane(self.lanes)
                with builder.loop("run", E.ceil_div(self.width, self.run)) as number:
                    first, place = tiles.tile_span(self.context, self.run, number, self.width)
                    totals = list(enumerate(self._sums(row, first, self.run, vector)))
                    for n, total in totals if isinstance(self.width, int) else reversed(totals):
                        result = builder.let("y", ir.shuffle(total, range(channels.lanes)))
                        point = (batch, row, place(n), *layer.channel(offset + channels))
                        sink(point, self.format.result(result))

            vector_loop(builder, "channel", self._channels(), self.lanes, sweep)

    def _packed_channels(self, channels: Expr) -> Expr:
        return self.part * self._channels() + channels

    def _place(self, level: Expr, tap: Expr, channels: Expr) -> Expr:
        """Where the weights' words for one tap start."""
        vector = self._packed_channels(channels) // self.lanes
        return ((vector * self.levels + level) * self.layer.window.size[1] + tap) * self.lanes

    def _sums(self, row: Expr, first: Expr, count: int, channels: Expr) -> list[Expr]:
        start = E.identity(self.layer.kind, self.format.total)
        if self.start is not None:
            start = ir.load(self.start, self._packed_channels(channels))
        totals = [self.context.builder.register("sum", start, self.lanes) for _ in range(count)]
        self._add_window(totals, row * self.layer.window.stride[0], first, channels)
        return totals

    def _add_window(self, totals: list[Expr], top: Expr, first: Expr, channels: Expr) -> None:
        builder, window = self.context.builder, self.layer.window
        across = window.size[1]

        def add(level: Expr, taps: list[Expr]) -> None:
            uses: Uses = {}
            for tap in taps:
                for n, total in enumerate(totals):
                    column = (first + n) * window.stride[1] + tap * window.dilation[1]
                    uses.setdefault(column, []).append((total, tap))
            columns = sorted(uses, key=lambda at: E.terms_of(at)[1])
            self._add_level(top, level, {column: uses[column] for column in columns}, channels)

        taps = [E.const(n) for n in range(across)]
        if self.levels * across <= _UNROLLED_TAPS:
            for level in range(self.levels):
                add(E.const(level), taps)
        elif across <= _UNROLLED_TAPS:
            with builder.loop("level", self.levels) as level_:
                add(level_, taps)
        else:
            with builder.loops("tap", (self.levels, across)) as (level_, tap):
                add(level_, [tap])

    def _add_level(self, top: Expr, level: Expr, uses: Uses, channels: Expr) -> None:
        builder, op, format, ring = self.context.builder, self.layer.op, self.format, self.ring
        assert ring is not None
        down = (op.window.size[0] - 1) % self.depth + level * self.depth
        for column, users in uses.items():
            x = ring.get(top + down * op.window.dilation[0], column, channels)
            x = builder.let("x", format.words(x))
            for total, tap in users:
                if isinstance(op, P.Pool):
                    builder.assign(total, E.binary(op.kind, total, x))
                    continue
                w = ir.load(self.weights, self._place(level, tap, channels) + E.lane(self.lanes))
                builder.assign(total, format.accumulate(total, x, format.words(w)))
