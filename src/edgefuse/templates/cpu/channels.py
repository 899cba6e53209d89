"""Layers whose outputs read only their own channel, or a few next to it, in any number of axes.

It takes what `bands` does not: depthwise convolution and pooling in one or three dimensions, and
convolution in groups that are narrower than a vector. Before, a group of four fills four lanes:

    for pixel, group: for tap, c in 0:4: y[pixel, group, 0:4] += x[pixel + tap, group, c] * w[...]

After, a vector holds several whole groups. A shuffle gives each lane its own group's channel `c`,
and a run of pixels shares each vector of weights:

    for run of pixels, vector of channels:
        for tap, pixel in run:
            v = x[pixel + tap, channels]
            for c in 0:4: sums[pixel] += shuffle(v, lane // 4 * 4 + c) * w[tap, c, channels]
"""

from __future__ import annotations

from functools import partial

import numpy as np

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.target import Target
from edgefuse.templates.constants import is_expanded, is_widened
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.tally import Tally
from edgefuse.templates.cpu.tiles import run_start, tile_span
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import count_tasks, shape_text, vector_loop


def has_narrow_groups(layer: Layer, target: Target) -> bool:
    if layer.is_pool or not (layer.rank and layer.w.is_constant and layer.dtype.is_float):
        return False
    (groups, inputs), outputs = layer.x.shape[-2:], layer.y.shape[-1]
    if not isinstance(groups * inputs * outputs, int) or inputs != outputs:
        return False
    stays_quantized = is_expanded(layer.w) and not is_widened(layer.w)
    return groups > 1 < inputs < target.lanes and not target.lanes % inputs and not stays_quantized


def suits(layer: Layer) -> bool:
    """For a depthwise layer."""
    return bool(layer.rank) and (layer.is_pool or layer.w.is_constant)


class Channels:
    def __init__(self, context: KernelContext, layer: Layer) -> None:
        self.context, self.layer = context, layer
        self.group = 1 if layer.is_pool else int(layer.y.shape[-1])
        """Channels in a group."""
        self.width = layer.y.shape[layer.rank]
        self.run = context.target.vector_registers // 4
        if isinstance(self.width, int):
            self.run = -(-self.width // -(-self.width // self.run))
        if not layer.is_pool:
            data = fold(layer.w).astype(layer.dtype.numpy) - layer.dtype.numpy.type(layer.w_zero)
            by_tap = data.reshape(int(layer.outputs), layer.taps * self.group).T
            self.weights = context.constant("weights", np.ascontiguousarray(by_tap), layer.w)

    def emit(self) -> None:
        context, layer, builder = self.context, self.layer, self.context.builder
        extents = (*layer.y.shape[: layer.rank], E.ceil_div(self.width, self.run))
        work = layer.y.size * (layer.depth + 4) // context.target.lanes
        tasks = count_tasks(context, work, E.volume(extents))
        tally, start = Tally(context, layer, tasks), partial(run_start, self.run, self.width)
        with tally.task_loop("run", E.volume(extents), start) as unit:
            *outer, number = E.unflatten(unit, E.exprs(extents))
            first, place = tile_span(context, self.run, number, self.width)

            def visit(channels: Expr) -> None:
                totals = self._sums((*outer, first), channels)
                for n, total in reversed(list(enumerate(totals))):
                    point = (*outer, place(n), *self._split(channels))
                    context.store(point, builder.let("result", total))

            vector_loop(builder, "channel", layer.outputs, context.target.lanes, visit)
            tally.reach(start(unit + 1))
        name = "pool" if layer.is_pool else "depthwise" if self.group == 1 else "conv"
        comment = f"{name} {shape_text(layer.window.size)} to {shape_text(layer.y.shape)}"
        context.launch(name, f"{comment}, runs of {self.run}{tally.remark}", [tasks])

    def _split(self, channels: Expr) -> P.Index:
        return (
            (channels,) if self.layer.is_pool else (channels // self.group, channels % self.group)
        )

    def _sums(self, first: P.Index, channels: Expr) -> list[Expr]:
        """For the run of pixels that starts at `first`."""
        context, layer, builder, group = self.context, self.layer, self.context.builder, self.group
        start, size = E.identity(layer.kind, layer.dtype), layer.window.size
        totals = [builder.register("sum", start, channels.lanes) for _ in range(self.run)]
        fill = start.value if layer.is_pool else layer.x_zero
        with (
            builder.loops("tap", size[:-1]) as outer,
            builder.when(layer.under(first, outer)[1]),
            builder.loop("tap", size[-1]) as last,
        ):
            line, _ = layer.under(first, outer)
            row = E.flatten((*outer, last), E.exprs(size)) * group
            weights = [
                builder.let("w", ir.load(self.weights, (row + c) * layer.outputs + channels))
                for c in range(0 if layer.is_pool else group)
            ]
            for n, total in enumerate(totals):
                at = layer.window.position(layer.rank - 1, first[-1] + n, last)
                valid = (at >= 0) & (at < layer.x.shape[layer.rank])
                x = context.load_padded(layer.x, (*line, at, *self._split(channels)), valid, fill)
                x = builder.let("x", x.cast(layer.dtype))
                if layer.is_pool:
                    builder.assign(total, E.binary(layer.kind, total, x))
                for c, w in enumerate(weights):
                    own = ir.shuffle(x, [lane // group * group + c for lane in range(x.lanes)])
                    term = own - layer.x_zero if layer.x_zero else own
                    builder.assign(total, E.fma(term, w, total))
        return totals
