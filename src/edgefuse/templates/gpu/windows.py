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
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import product

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I32, DType
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import window_dots
from edgefuse.templates.gpu.arithmetic import HALF_TERMS
from edgefuse.templates.gpu.grid import chosen, unrolled
from edgefuse.templates.gpu.operands import common_width, is_half, narrowed
from edgefuse.templates.layer import Layer, Sink
from edgefuse.templates.sweep import sweep

_WIDEST = 7
"""Taps along an axis that are still written out one by one."""


def suits(layer: Layer) -> bool:
    return layer.is_pool or (layer.is_channelwise and layer.rank > 0)


class Windows:
    def __init__(self, context: KernelContext, layer: Layer, *, halves: bool = False) -> None:
        self.context, self.layer, self.window = context, layer, layer.window
        self.halves = halves
        """Whether sums are float16, with two channels in a word."""
        self.tail = () if layer.is_pool else (E.ZERO,)
        """What follows the channel in an index."""
        self.shape = layer.y.shape[: 2 + layer.rank]
        self._columns: dict[Expr, tuple[Expr, Expr]] = {}
        """For a column under the windows: the nearest in the input, and whether that is itself."""
        self._packed: ir.Buffer | None = None
        if not layer.is_pool and layer.w.is_constant:
            taps = fold(layer.w).reshape(-1, layer.taps).T
            data = np.ascontiguousarray(taps, np.float16 if halves else None)
            self._packed = context.constant("weights", data, layer.w)

    def compute(self, point: P.Index, run: int = 1) -> list[Expr]:
        """The results at `point`, whose channel may have lanes, and at the positions after it."""
        context, size, dtype = self.context, self.window.size, self.layer.dtype
        start, lanes = E.identity(self.layer.kind, dtype), point[-1].lanes
        if self.halves:
            start, lanes = E.const(0, I32), lanes // 2
        totals = [context.builder.register("total", start, lanes) for _ in range(run)]
        written = size[-1] if size[-1] <= _WIDEST else 1
        if not context.target.has_fast_int64 and written == size[-1]:
            for n, tap in product(range(run), range(written)):
                self._find_column(self.window.position(len(size) - 1, point[-2] + n, tap))
        with ExitStack() as loops:
            outer = [loops.enter_context(self._taps(point, axis)) for axis in range(len(size) - 1)]
            last = loops.enter_context(unrolled(context, "tap", size[-1] // written, _WIDEST))
            for n, taps in self._order(run, written):
                at, value = (*point[:-2], point[-2] + n, point[-1]), totals[n]
                for tap in taps:
                    value = self._add(value, at, (*outer, last + tap))
                context.builder.assign(totals[n], value)
        return [E.bitcast(total, F16).cast(F32) for total in totals] if self.halves else totals

    def _order(self, run: int, written: int) -> list[tuple[int, Sequence[int]]]:
        """Outputs, with taps to add to each. With few registers, one column is used up first."""
        if not self._columns:
            return [(n, range(written)) for n in range(run)]
        stride, dilation = self.window.stride[-1], self.window.dilation[-1]
        pairs = product(range(run), range(written))
        return [
            (n, [tap]) for n, tap in sorted(pairs, key=lambda x: x[0] * stride + x[1] * dilation)
        ]

    def _find_column(self, at: Expr) -> None:
        let, width = self.context.builder.let, self.layer.x.shape[self.layer.rank]
        if at not in self._columns:
            nearest = E.maximum(E.minimum(at, width - 1), 0)
            nearest = at if nearest is at else let("column", nearest)
            self._columns[at] = nearest, let("inside", (at >= 0) & (at < width))

    def _taps(self, point: P.Index, axis: int) -> AbstractContextManager[Expr]:
        """With `_columns`, it skips the taps in the padding, and no load needs a branch."""
        size, step = self.window.size[axis], self.window.dilation[axis]
        if not self._columns:
            return unrolled(self.context, "tap", size, _WIDEST)
        top = self.window.position(axis, point[1 + axis], 0)
        stop = E.minimum((step - 1 - top + self.layer.x.shape[1 + axis]) // step, size)
        start = E.maximum((step - 1 - top) // step, 0)
        builder = self.context.builder
        return builder.loop("tap", builder.let("stop", stop), start=start, unroll=1)

    def _input(self, point: P.Index, taps: P.Index, dtype: DType, fill: float) -> Expr:
        """The element under `taps`, as `dtype` and without its zero point, or else `fill`."""
        context, layer, x = self.context, self.layer, self.layer.x
        place, inside = layer.under(point, taps)
        valid = inside
        if self._columns:
            nearest, inside = self._columns[place[-1]]
            place, valid = (*place[:-1], nearest), E.as_expr(x.shape[layer.rank]) > 0
        index = (*place, point[-1], *self.tail)
        if self.halves:
            halves = ir.splat(narrowed(context.load(x, index, valid), F16), point[-1].lanes)
            return E.select(inside, E.bitcast(halves, I32), 0)
        if not (self._columns or layer.x_zero):
            return context.load_padded(x, index, valid, fill).cast(dtype)
        value = context.load(x, index, valid).cast(dtype)
        return E.select(inside, value - layer.x_zero if layer.x_zero else value, fill)

    def _add(self, total: Expr, point: P.Index, taps: P.Index) -> Expr:
        context, layer, channel = self.context, self.layer, point[-1]
        if layer.is_pool:
            fill = E.identity(layer.kind, total.dtype).value
            return E.binary(layer.kind, total, self._input(point, taps, total.dtype, fill))
        if self._packed is None:
            w = context.load(layer.w, (channel, E.ZERO, *taps, E.ZERO))
        else:
            tap = E.flatten(taps, E.exprs(self.window.size))
            w = ir.load(self._packed, tap * self.shape[-1] + channel)
        a = self._input(point, taps, total.dtype, 0)
        if self.halves:
            return ir.half_fma(a, E.bitcast(w, I32), total)
        return E.fma(a, w.cast(total.dtype) - layer.w_zero, total)


def _sums_halves(context: KernelContext, layer: Layer) -> bool:
    if layer.is_pool or not (layer.w.is_constant and layer.may_use_halves(context)):
        return False
    sample = context.load(layer.x, P.axes_of(layer.x.shape))
    has_pairs = common_width(layer.y.shape[-2], 2) == 2
    return has_pairs and layer.taps <= HALF_TERMS and is_half(sample, context.options)


def overlap(layer: Layer) -> bool:
    """Whether neighbouring outputs can share loads."""
    return layer.window.stride[-1] < layer.window.size[-1] <= _WIDEST


def _candidates(context: KernelContext, layer: Layer, *, halves: bool) -> list[tuple[int, int]]:
    """Lanes and runs, from the largest that still leave the device enough work-items."""
    target, window, shape = context.target, layer.window, layer.y.shape[: 2 + layer.rank]
    if target.busy_items == 1:
        return [(common_width(shape[-1], 4), 1)]
    narrow = context.options.precision == "fp16" and (target.fast_local_memory or halves)
    widths = {common_width(shape[-1], most) for most in (2, 4, 4 + 4 * narrow)}
    runs = [n for n in (1, 2, 4) if n == 1 or (overlap(layer) and n <= E.hint(shape[-2]))]
    if window_dots.suits(context, layer):
        widths = {window_dots.LANES}
        runs = [n for n in runs if n <= 2 or (window.stride[-1] == 1 and layer.taps <= 12)]
    elif not target.has_fast_int64:
        # A run that may cross the edge has to test most of its columns, and spills.
        runs = [n for n in runs if n <= 2 or E.as_expr(shape[-2] % n) is E.ZERO]
        runs = [n for n in runs if n <= 2 or window.stride[-1] == 1 or not layer.is_pool]
    most = 32 if halves else 16
    work = math.prod(E.hints(shape)) / (target.compute_units * target.busy_items)

    def misfit(candidate: tuple[int, int]) -> tuple[float, int]:
        lanes, run = candidate
        return abs(math.log2(min(max(work, 2), most) / (lanes * run))), -run

    return sorted(((lanes, run) for lanes in widths for run in runs), key=misfit)


def computer(context: KernelContext, layer: Layer) -> Callable[[P.Index, int], list[Expr]]:
    """What gives the results of a run, as `Windows.compute` does."""
    if window_dots.suits(context, layer):
        return window_dots.WindowDots(context, layer).compute
    return Windows(context, layer, halves=_sums_halves(context, layer)).compute


def store_run(
    context: KernelContext, layer: Layer, start: P.Index, totals: Sequence[Expr], store: Sink
) -> None:
    """Hands on those results of a run that are inside the image."""
    (*line, first, channel), width = start, layer.y.shape[layer.rank]
    with ExitStack() as branches:
        for n, total in enumerate(totals):
            at = first + n
            branches.enter_context(context.builder.when(at < width))
            if context.target.has_fast_int64:
                at = context.builder.let("at", at, below=width)
            store((*line, at, channel, E.ZERO)[: layer.y.ndim], total)
            if context.target.has_fast_int64:
                branches.close()


def emit_windows(context: KernelContext, layer: Layer) -> None:
    compute, halves = computer(context, layer), _sums_halves(context, layer)
    lanes, run = chosen(context, _candidates(context, layer, halves=halves))
    *outer, width, channels = layer.y.shape[: 2 + layer.rank]
    extents = (*outer, E.ceil_div(width, run), channels // lanes)

    def body(item: P.Index) -> None:
        *line, first, vector = (
            context.builder.let("at", at, below=n) for at, n in zip(item, extents, strict=True)
        )
        start = (*line, first * run, vector * lanes + E.lane(lanes))
        store_run(context, layer, start, compute(start, run), context.store)

    sweep(context, "pool" if layer.is_pool else "depthwise", extents, body)
