"""Reductions over the pixels of images with channels innermost, a **span** of pixels at a time.

Each span leaves partial results for each channel. Spans start at fixed places, so a result does not
depend on the number of threads, or on which kernel took which span.

A variance needs no second pass. Each span adds up its differences `d` from its first pixel `p`, and
their squares. That gives the sum of squares about any `mean`, and loses no digits to a large one:

    sum((x - mean)**2) == sum(d**2) + (p - mean) * (2 * sum(d) + count * (p - mean))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

from edgefuse import expr as E
from edgefuse.dtypes import F32, F64
from edgefuse.expr import Dim, Expr
from edgefuse.fusion import Group
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext, Scratch
from edgefuse.templates.rows import kind_of, passes_of
from edgefuse.templates.sweep import spread, vector_loop

SPAN = 64
_MOST_CHANNELS = 8192
Results = Mapping[Value, Expr]


def _unmasked(term: Expr, identity: Expr) -> tuple[Expr, Expr]:
    """Whether a pixel counts, and its term then. A mask may leave whole pixels out, as it does the
    spare samples of a region."""
    if term.op == "select" and term.args[0].lanes == 1 and term.args[2] is identity:
        return term.args[0], term.args[1]
    return E.TRUE, term


@dataclass(frozen=True)
class Axes:
    """Those of a domain, from the outermost in memory. `pixels` and `members` are reduced."""

    images: list[int]
    pixels: list[int]
    groups: list[int]
    members: list[int]
    """The channels of one group, as in a group norm."""


class Spans:
    def __init__(self, context: KernelContext, group: Group, axes: Axes) -> None:
        self.context, self.group, self.axes = context, group, axes
        self.images, self.pixels, self.members, self.channels = (
            E.volume(group.domain[n] for n in part)
            for part in (axes.images, axes.pixels, axes.members, axes.groups + axes.members)
        )
        self.each = E.ceil_div(self.pixels, SPAN)
        """Spans in an image."""
        self.count = self.images * self.each
        self.passes = passes_of(group)
        self._centre = self._find_centre()
        self._buffers: dict[Scratch, ir.Buffer] = {}
        self._planes = 3 if self._centre else 1
        size = self.count * self._planes * self.channels
        self.partials = {
            anchor: Scratch("partials", anchor.output.dtype, size)
            for anchor in group.anchors[: 1 if self._centre else None]
        }
        """For the anchors that need a pass over the pixels."""

    @staticmethod
    def of(context: KernelContext, group: Group) -> Spans | None:
        """None if the reductions are of another form, or are better taken a row at a time."""
        assert isinstance(group.op, P.Reduce)
        reduced, order = group.op.axes, context.storage.order(group.anchors[0].inputs[0])
        axes = [n for n in order if group.domain[n] != 1]
        runs = [list(run) for _, run in groupby(axes, reduced.__contains__)]
        runs = [[]] * bool(axes and axes[0] in reduced) + runs
        # Threads share the range of a whole tensor, as one group. Alone, a plain pass is faster.
        is_range = {kind_of(anchor) for anchor in group.anchors} <= {"min", "max"}
        if is_range and context.options.threads > 1 and runs == [[], axes] and axes[1:]:
            runs = [[], axes[:-1], [], axes[-1:]]
        if len(runs) not in (3, 4) or group.upstream:
            return None
        spans = Spans(context, group, Axes(*[*runs, []][:4]))
        channels, pixels = spans.channels, E.hint(spans.pixels)
        if not (isinstance(channels, int) and 0 < channels <= _MOST_CHANNELS):
            return None
        if not spans._lies_along_channels():
            return None
        if not spans.axes.groups:
            is_large = pixels >= 2 * SPAN and not channels % (2 * context.target.lanes)
        elif spans.members == 1:
            is_large = pixels >= max(2 * SPAN, channels // 4)
        else:
            return spans if pixels >= SPAN // 4 else None
        return spans if is_large and (len(spans.passes) == 1 or spans._centre) else None

    def point(self, image: Expr, pixel: Expr, channel: Expr) -> P.Index:
        axes, domain, index = self.axes, self.group.domain, [E.ZERO] * len(self.group.domain)
        index = list(spread(index, axes.images, image, domain))
        index = list(spread(index, axes.pixels, pixel, domain))
        return spread(index, axes.groups + axes.members, channel, domain)

    def term(self, anchor: Node, point: P.Index, results: Results) -> Expr:
        return self.context.evaluate(self.group, anchor.inputs[0], point, results)

    def _lies_along_channels(self) -> bool:
        image, pixel = P.axes_of((self.images, self.pixels))
        x = self.term(self.group.anchors[0], self.point(image, pixel, E.lane(2)), {})
        return all(ir.is_contiguous(load) or load.attr.size for load in ir.loads(x))

    def _find_centre(self) -> tuple[Expr, Expr] | None:
        """For a sum and then the squares about a centre: a name for the sum, and that centre."""
        anchors = self.group.anchors
        if [(kind_of(x), x.output.dtype) for x in anchors] != [("add", F32)] * 2:
            return None
        point, total = P.axes_of(self.group.domain), E.var("total", F32)
        x, square = (self.term(each, point, {anchors[0].output: total}) for each in anchors)
        if square.op != "mul" or (difference := square.args[0]) is not square.args[1]:
            return None
        if difference.op != "sub" or difference.args[0] is not x:
            return None
        centre = difference.args[1]
        is_steady = set(E.variables(centre)).isdisjoint(E.variables(*point))
        return (total, centre) if is_steady and total in E.variables(centre) else None

    def buffer(self, scratch: Scratch) -> ir.Buffer:
        if scratch not in self._buffers:
            self._buffers[scratch] = self.context.buffer_of(scratch)
        return self._buffers[scratch]

    def _place(self, number: Expr, channels: Expr, plane: int = 0) -> Expr:
        return (number * self._planes + plane) * self.channels + channels

    def _length(self, span: Expr) -> Expr:
        """It is never zero, and the printer must know that to move loads out of a loop over it."""
        return E.maximum(E.minimum(self.pixels - span * SPAN, SPAN), 1)

    def walk(self, number: Expr, lanes: int, visit: Callable[[Expr, Expr, Pixels], None]) -> None:
        """Calls `visit` with the span's image, each vector of channels, and its pixels."""
        builder = self.context.builder
        image, span = E.unflatten(number, E.exprs((self.images, self.each)))
        image, span = builder.let("image", image, below=self.images), builder.let("span", span)
        pixels = Pixels(self, span * SPAN, self._length(span))
        vector_loop(builder, "channel", self.channels, lanes, lambda at: visit(image, at, pixels))

    def gather(
        self, number: Expr, anchors: list[Node], known: Callable[[Expr, Expr], Results]
    ) -> None:
        """Stores one span's partial results. `known` gives earlier ones, by image and channel."""
        builder = self.context.builder

        def plain(image: Expr, channels: Expr, pixels: Pixels) -> None:
            results = known(image, channels)
            starts = [E.identity(kind_of(x), x.output.dtype) for x in anchors]
            totals = [builder.register("total", start, channels.lanes) for start in starts]
            with pixels.loop() as pixel:
                for anchor, start, total in zip(anchors, starts, totals, strict=True):
                    term = self.term(anchor, self.point(image, pixel, channels), results)
                    counts, term = _unmasked(term, start)
                    with builder.when(counts):
                        builder.assign(total, E.binary(kind_of(anchor), total, term))
            for anchor, total in zip(anchors, totals, strict=True):
                partials = self.buffer(self.partials[anchor])
                builder.store(partials, self._place(number, channels), total)

        def moments(image: Expr, channels: Expr, pixels: Pixels) -> None:
            first = self.term(anchors[0], self.point(image, pixels.at(E.ZERO), channels), {})
            pivot = builder.let("pivot", E.select(abs(first) < math.inf, first, 0))
            sums = [builder.register("total", E.const(0, F32), channels.lanes) for _ in range(2)]
            with pixels.loop() as pixel:
                x = self.term(anchors[0], self.point(image, pixel, channels), {})
                difference = builder.let("difference", x - pivot)
                builder.assign(sums[0], sums[0] + difference)
                builder.assign(sums[1], E.fma(difference, difference, sums[1]))
            for plane, part in enumerate((pivot, *sums)):
                partials = self.buffer(self.partials[anchors[0]])
                builder.store(partials, self._place(number, channels, plane), part)

        self.walk(number, 4 * self.context.target.lanes, moments if self._centre else plain)

    def partial(
        self, anchor: Node, image: Expr, span: Expr, channels: Expr, results: Results
    ) -> Expr:
        """What one span of an image adds to a result."""
        number, first = image * self.each + span, self.group.anchors[0]
        if self._centre is None:
            return ir.load(self.buffer(self.partials[anchor]), self._place(number, channels))
        pivot, total, squares = (
            ir.load(self.buffer(self.partials[first]), self._place(number, channels, n)).cast(F64)
            for n in range(3)
        )
        count = self._length(span).cast(F64)
        if anchor is first:
            return E.fma(pivot, count, total)
        name, centre = self._centre
        apart = pivot - E.transform(centre, {name: results[first.output]}).cast(F64)
        return E.maximum(E.fma(apart, E.fma(apart, count, 2 * total), squares), 0)

    def before(self, pixel: Expr, *, begun: bool = False) -> Expr:
        """How many spans have ended, or have `begun`, before a pixel of the whole batch."""
        each: Dim = E.larger(self.pixels, 1)
        return pixel // each * self.each + (pixel % each + (SPAN - 1) * begun) // SPAN


@dataclass(frozen=True)
class Pixels:
    """Those of one span."""

    spans: Spans
    start: Expr
    count: Expr

    def at(self, later: Expr) -> Expr:
        return self.spans.context.builder.let("pixel", self.start + later, below=self.spans.pixels)

    @contextmanager
    def loop(self) -> Iterator[Expr]:
        with self.spans.context.builder.loop("pixel", self.count) as later:
            yield self.at(later)
