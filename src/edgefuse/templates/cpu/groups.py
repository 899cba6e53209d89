"""Convolutions whose groups have one to three vectors of channels.

Before, each group is a matrix product of its own. It copies every window, and reads a small part
of each pixel while it passes over the whole image:

    for group, pixel: row = the window's channels of this group; y[pixel, group] = row @ w[group]

After, a run of pixels goes through all the groups, and copies each input once for a line of taps:

    for run of pixels, group:
        for line of the window:
            held = the pixels under that line, in this group's channels
            for tap, c: sums[pixel in run] += held[pixel + tap, c] * w[group, line, tap, c]
"""

from __future__ import annotations

from functools import partial

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.target import Target
from edgefuse.templates.constants import is_expanded, pad_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.tally import Tally
from edgefuse.templates.cpu.tiles import by_lane, run_start, tile_span
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import count_tasks, shape_text, vector_loop

_MOST_VECTORS = 3
_LONGEST_RUN = 14
_MOST_HELD = 4096
"""Elements under one line of a run's windows."""


def suits(layer: Layer, target: Target) -> bool:
    """NEON multiplies by a lane of a register, which a matrix product makes better use of."""
    if layer.is_pool or layer.dtype is not F32 or layer.taps == 1 or by_lane(target):
        return False
    if not layer.w.is_constant or is_expanded(layer.w):
        return False
    (groups, inputs), outputs = E.hints(layer.x.shape[-2:]), E.hint(layer.y.shape[-1])
    window, lanes = layer.window, target.lanes
    return (
        groups > 1 < inputs
        and lanes // 2 < outputs <= _MOST_VECTORS * lanes
        and E.hint(layer.w.nbytes) <= target.l2_bytes // 2
        and (_LONGEST_RUN * window.stride[-1] + window.span(layer.rank - 1)) * inputs <= _MOST_HELD
    )


class Groups:
    def __init__(self, context: KernelContext, layer: Layer) -> None:
        self.context, self.layer, self.lanes = context, layer, context.target.lanes
        self.inputs, self.outputs = E.hints((layer.w.shape[-1], layer.y.shape[-1]))
        self.vectors = -(-self.outputs // self.lanes)
        self.width = layer.y.shape[layer.rank]
        self.run = min((context.target.vector_registers - 1) // self.vectors - 1, _LONGEST_RUN)
        if isinstance(self.width, int):
            self.run = -(-self.width // -(-self.width // self.run))
        data = pad_axis(fold(layer.w), 1, self.lanes)
        by_term = data.reshape(*data.shape[:2], -1).swapaxes(1, 2)
        self.weights = context.constant("weights", by_term.copy(), layer.w)

    def emit(self) -> None:
        context, layer, builder = self.context, self.layer, self.context.builder
        extents = (*layer.y.shape[: layer.rank], E.ceil_div(self.width, self.run))
        work = layer.y.size * (layer.depth + 4) // self.lanes
        tasks = count_tasks(context, work, E.volume(extents))
        pitch = self.vectors * self.lanes
        results = builder.array("sums", F32, self.run * pitch)
        tally, start = Tally(context, layer, tasks), partial(run_start, self.run, self.width)
        with tally.task_loop("run", E.volume(extents), start) as unit:
            *outer, number = E.unflatten(unit, E.exprs(extents))
            first, place = tile_span(context, self.run, number, self.width)
            with builder.loop("group", layer.y.shape[-2]) as group:
                for n, total in enumerate(self._sums((*outer, first), group)):
                    builder.store(results, n * self.lanes + E.lane(self.lanes), total)
                with builder.loop("pixel", self.run) as back:
                    pixel = self.run - 1 - back
                    point = (*outer, place(pixel), group)

                    def store(at: Expr) -> None:
                        y = builder.let("y", ir.load(results, pixel * pitch + at))
                        context.store((*point, at), y)

                    vector_loop(builder, "channel", self.outputs, self.lanes, store)
            tally.reach(start(unit + 1))
        comment = f"conv {shape_text(layer.window.size)} to {shape_text(layer.y.shape)}"
        context.launch(
            "conv", f"{comment}, runs of {self.run} in each group{tally.remark}", [tasks]
        )

    def _sums(self, first: P.Index, group: Expr) -> list[Expr]:
        """The vectors of each pixel in turn, for the run that starts at `first`."""
        layer, builder, window = self.layer, self.context.builder, self.layer.window
        count, zero = self.run * self.vectors, E.const(0, F32)
        totals = [builder.register("sum", zero, self.lanes) for _ in range(count)]
        with (
            builder.loops("tap", window.size[:-1]) as outer,
            builder.when(layer.under(first, outer)[1]),
        ):
            held = self._copy(layer.under(first, outer)[0], first[-1], group)
            with builder.loop("tap", window.size[-1]) as last, builder.loop("c", self.inputs) as c:
                terms = E.exprs((layer.y.shape[-2], *window.size, self.inputs))
                start = E.flatten((group, *outer, last, c), terms) * self.vectors
                weights = [
                    builder.let(
                        "w", ir.load(self.weights, (start + n) * self.lanes + E.lane(self.lanes))
                    )
                    for n in range(self.vectors)
                ]
                for n in range(self.run):
                    pixel = n * window.stride[-1] + last * window.dilation[-1]
                    x = builder.let("x", ir.load(held, pixel * self.inputs + c))
                    for total, w in zip(totals[n * self.vectors :], weights, strict=False):
                        builder.assign(total, E.fma(w, x, total))
        return totals

    def _copy(self, line: P.Index, first: Expr, group: Expr) -> ir.Buffer:
        """The pixels of one line that the run's windows reach, with zeros for the padding."""
        layer, builder, axis = self.layer, self.context.builder, self.layer.rank - 1
        span = (self.run - 1) * layer.window.stride[-1] + layer.window.span(axis)
        held = builder.array("held", F32, span * self.inputs)
        with builder.loop("pixel", span) as n:
            at = layer.window.position(axis, first, 0) + n
            valid = (at >= 0) & (at < layer.x.shape[layer.rank])

            def copy(channels: Expr) -> None:
                x = self.context.load_padded(layer.x, (*line, at, group, channels), valid)
                builder.store(held, n * self.inputs + channels, x.cast(F32))

            vector_loop(builder, "channel", self.inputs, self.lanes, copy)
        return held
