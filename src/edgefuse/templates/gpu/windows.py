"""Depthwise convolution and pooling.

Before, a work-item computes one output, and loads its whole window:

    for pixel, channel:                 # work-items
        for i, j: y[pixel, channel] += x[pixel + (i, j), channel] * w[i, j, channel]

After, it takes a vector of channels along a short run of pixels. What their windows share is
loaded once:

    for run of pixels, four channels:   # work-items
        for i:
            line = x[row + i, the columns under the run's windows, channels]
            for n in run, j: sums[n] += line[n + j] * w[i, j, channels]
        store(sums)
"""

from __future__ import annotations

import math
from contextlib import ExitStack

import numpy as np

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.grid import chosen, unrolled
from edgefuse.templates.gpu.operands import common_width
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import sweep

_WIDEST = 7
"""Taps along an axis that are still written out one by one."""


def suits(layer: Layer) -> bool:
    return layer.is_pool or (layer.is_channelwise and layer.rank > 0)


class Windows:
    def __init__(self, context: KernelContext, layer: Layer) -> None:
        self.context, self.layer, self.window = context, layer, layer.window
        self.tail = () if layer.is_pool else (E.ZERO,)
        """What follows the channel in an index."""
        self.shape = layer.y.shape[: 2 + layer.rank]
        self._packed: ir.Buffer | None = None
        if not layer.is_pool and layer.w.is_constant:
            data = fold(layer.w).reshape(-1, layer.taps)
            self._packed = context.constant("weights", np.ascontiguousarray(data.T), layer.w)

    def compute(self, point: P.Index, run: int = 1) -> list[Expr]:
        """The results at `point`, whose channel may have lanes, and at the positions after it."""
        context, size, dtype = self.context, self.window.size, self.layer.dtype
        start, lanes = E.identity(self.layer.kind, dtype), point[-1].lanes
        totals = [context.builder.register("total", start, lanes) for _ in range(run)]
        written = size[-1] if size[-1] <= _WIDEST else 1
        with ExitStack() as loops:
            *outer, last = (
                loops.enter_context(unrolled(context, "tap", n, _WIDEST))
                for n in (*size[:-1], size[-1] // written)
            )
            for n, total in enumerate(totals):
                at, value = (*point[:-2], point[-2] + n, point[-1]), total
                for tap in range(written):
                    value = self._add(value, at, (*outer, last + tap))
                context.builder.assign(total, value)
        return totals

    def _add(self, total: Expr, point: P.Index, taps: P.Index) -> Expr:
        context, layer, x, channel = self.context, self.layer, self.layer.x, point[-1]
        place, valid = layer.under(point, taps)
        index = (*place, channel, *self.tail)
        if layer.is_pool:
            fill = E.identity(self.layer.kind, total.dtype).value
            return E.binary(self.layer.kind, total, context.load_padded(x, index, valid, fill))
        if self._packed is None:
            w = context.load(layer.w, (channel, E.ZERO, *taps, E.ZERO))
        else:
            tap = E.flatten(taps, E.exprs(self.window.size))
            w = ir.load(self._packed, tap * self.shape[-1] + channel)
        if layer.x_zero:
            a = E.select(valid, context.load(x, index, valid).cast(total.dtype) - layer.x_zero, 0)
        else:
            a = context.load_padded(x, index, valid).cast(total.dtype)
        return E.fma(a, w.cast(total.dtype) - layer.w_zero, total)


def _candidates(context: KernelContext, windows: Windows) -> list[tuple[int, int]]:
    """Lanes and runs, from the largest that still leave the device enough work-items."""
    target, shape = context.target, windows.shape
    if target.busy_items == 1:
        return [(common_width(shape[-1], 4), 1)]
    narrow = context.options.precision == "fp16" and target.fast_local_memory
    widths = {common_width(shape[-1], most) for most in (2, 4, 4 + 4 * narrow)}
    overlaps = windows.window.stride[-1] < windows.window.size[-1] <= _WIDEST
    runs = [n for n in (1, 2, 4) if n == 1 or (overlaps and n <= E.hint(shape[-2]))]
    work = math.prod(E.hints(shape)) / (target.compute_units * target.busy_items)

    def misfit(candidate: tuple[int, int]) -> tuple[float, int]:
        lanes, run = candidate
        return abs(math.log2(min(max(work, 2), 16) / (lanes * run))), -run

    return sorted(((lanes, run) for lanes in widths for run in runs), key=misfit)


def emit_windows(context: KernelContext, layer: Layer) -> None:
    windows = Windows(context, layer)
    lanes, run = chosen(context, _candidates(context, windows))
    *outer, width, channels = windows.shape

    def body(item: P.Index) -> None:
        extents = (*outer, E.ceil_div(width, run), channels // lanes)
        *line, first, vector = (
            context.builder.let("at", at, below=n) for at, n in zip(item, extents, strict=True)
        )
        channel = vector * lanes + E.lane(lanes)
        for n, total in enumerate(windows.compute((*line, first * run, channel), run)):
            with context.builder.when(first * run + n < width):
                at = context.builder.let("at", first * run + n, below=width)
                context.store((*line, at, channel, *windows.tail), total)

    name = "pool" if layer.is_pool else "depthwise"
    sweep(context, name, (*outer, E.ceil_div(width, run), channels // lanes), body)
