"""Depthwise convolution and pooling: each work-item takes a vector of channels along a short run
of positions, and loads once what their windows share."""

from __future__ import annotations

import math
from contextlib import ExitStack

import numpy as np

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.graph import Node
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.context import KernelContext
from edgefuse.templates.generic import window_taps
from edgefuse.templates.gpu.grid import chosen, unrolled
from edgefuse.templates.gpu.operands import common_width
from edgefuse.templates.sweep import sweep

_WIDEST = 7
"""Taps along an axis that are still written out one by one."""


def is_depthwise(node: Node) -> bool:
    return (
        isinstance(node.op, P.Contract)
        and bool(node.op.window.size)
        and all(E.as_expr(node.inputs[1].shape[n]) is E.ONE for n in (1, -1))
    )


class Windows:
    def __init__(self, context: KernelContext, node: Node) -> None:
        assert isinstance(node.op, P.Contract | P.Pool)
        self.context, self.node, self.op, self.window = context, node, node.op, node.op.window
        self.kind = node.op.kind if isinstance(node.op, P.Pool) else "add"
        self.tail = (E.ZERO,) * isinstance(node.op, P.Contract)
        """What follows the channel in an index."""
        self.shape = node.output.shape[: 2 + len(self.window.size)]
        self._packed: ir.Buffer | None = None
        if self.tail and node.inputs[1].is_constant:
            data = fold(node.inputs[1]).reshape(E.hint(self.shape[-1]), -1)
            self._packed = context.constant("weights", np.ascontiguousarray(data.T), node.inputs[1])

    def compute(self, point: P.Index, run: int = 1) -> list[Expr]:
        """The results at `point`, whose channel may have lanes, and at the positions after it."""
        context, size, dtype = self.context, self.window.size, self.node.output.dtype
        start, lanes = E.identity(self.kind, dtype), point[-1].lanes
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
        context, op, x, channel = self.context, self.op, self.node.inputs[0], point[-1]
        place, valid = window_taps(self.window, x.shape, point, taps)
        index = (*place, channel, *self.tail)
        if isinstance(op, P.Pool):
            fill = E.identity(self.kind, total.dtype).value
            return E.binary(self.kind, total, context.load_padded(x, index, valid, fill))
        if self._packed is None:
            w = context.load(self.node.inputs[1], (channel, E.ZERO, *taps, E.ZERO))
        else:
            tap = E.flatten(taps, E.exprs(self.window.size))
            w = ir.load(self._packed, tap * self.shape[-1] + channel)
        if op.x_zero:
            a = E.select(valid, context.load(x, index, valid).cast(total.dtype) - op.x_zero, 0)
        else:
            a = context.load_padded(x, index, valid).cast(total.dtype)
        return E.fma(a, w.cast(total.dtype) - op.w_zero, total)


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

    def misfit(way: tuple[int, int]) -> tuple[float, int]:
        lanes, run = way
        return abs(math.log2(min(max(work, 2), 16) / (lanes * run))), -run

    return sorted(((lanes, run) for lanes in widths for run in runs), key=misfit)


def emit_windows(context: KernelContext, node: Node) -> None:
    windows = Windows(context, node)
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

    name = "depthwise" if windows.tail else "pool"
    sweep(context, name, (*outer, E.ceil_div(width, run), channels // lanes), body)
