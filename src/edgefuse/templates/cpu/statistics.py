"""Global pools, instance norms and group norms of images whose channels are innermost.

Before, each group of channels is a row. It has a small part of every pixel, and takes three passes:

    for group:
        for pixel, c in group: total += x[pixel, c]
        for pixel, c in group: squares += (x[pixel, c] - total / count)**2
        for pixel, c in group: y[pixel, c] = ...

After, vectors lie along the channels, whatever the size of a group, and threads share the pixels:

    for span of pixels, c: partials[span, c] = ...      # or `tally` does this in the producer
    for c: results[c] = the partials of all spans, and of all channels in the group of c
    for span of pixels, c, pixel in span: y[pixel, c] = ...

The range of a whole tensor, which dynamic quantization needs, is that of one group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from edgefuse import expr as E
from edgefuse.dtypes import F32, F64
from edgefuse.expr import Dim, Expr
from edgefuse.fusion.inlining import operations
from edgefuse.graph import Node, Value
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.spans import SPAN, Pixels, Spans
from edgefuse.templates.cpu.tally import handed_over
from edgefuse.templates.rows import kind_of, spans_row
from edgefuse.templates.sweep import count_tasks, shape_text, sweep, task_loop, vector_loop


def emit(context: KernelContext) -> bool:
    if (spans := Spans.of(context, context.group)) is not None:
        _Statistics(context, spans).emit()
    return spans is not None


class _Statistics:
    def __init__(self, context: KernelContext, spans: Spans) -> None:
        self.context, self.spans, self.group = context, spans, context.group
        self.tables: dict[Value, ir.Buffer] = {}
        """The results so far, for each image and channel."""
        self.vectors = E.ceil_div(spans.channels, context.target.lanes)
        sizes = shape_text((spans.images, spans.pixels, spans.channels))
        self.comment = f"{sizes}, in groups of {spans.members}"

    def emit(self) -> None:
        spans, rounds = self.spans, list[list[Node]]()
        for anchors in spans.passes:
            if anchors[0] in spans.partials:
                rounds.append([])
            rounds[-1] += anchors
        for anchors in rounds:
            if self.tables or not handed_over(spans):
                wanted = [anchor for anchor in anchors if anchor in spans.partials]
                gather = partial(spans.gather, anchors=wanted, known=self._known)
                self._launch("spans", gather, spans.count, 2 * SPAN)
            join = partial(self._join, anchors, is_last=anchors is rounds[-1])
            self._launch("join", join, spans.images, spans.each * len(anchors))
        if any(spans_row(self.group, y) for y in self.group.stored):
            cost = 2 + sum(map(operations, self.group.nodes))
            if spans.axes.groups:
                self._launch("map", self._apply, spans.count, cost * SPAN)
            else:
                self._apply_to_all(cost)

    def _launch(self, name: str, body: Callable[[Expr], None], units: Dim, cost: Dim) -> None:
        """Each of `units` takes `cost` operations for a vector of channels."""
        tasks = count_tasks(self.context, units * cost * self.vectors, units)
        with task_loop(self.context.builder, "unit", tasks, units) as unit:
            body(unit)
        self.context.launch(name, f"{name} of {self.comment}", [tasks])

    def _known(self, image: Expr, channels: Expr) -> dict[Value, Expr]:
        place, let = image * self.spans.channels + channels, self.context.builder.let
        return {y: let("result", ir.load(table, place)) for y, table in self.tables.items()}

    def _join(self, anchors: Iterable[Node], image: Expr, *, is_last: bool) -> None:
        context, spans, lanes = self.context, self.spans, self.context.target.lanes
        for anchor in anchors:
            table = context.scratch("results", anchor.output.dtype, spans.images * spans.channels)
            across_spans = partial(self._across_spans, anchor, table, image)
            vector_loop(context.builder, "channel", spans.channels, lanes, across_spans)
            if spans.members != 1:
                self._across_members(anchor, table, image)
            self.tables[anchor.output] = table

        def store(group: Expr) -> None:
            first = group * spans.members
            point, results = spans.point(image, E.ZERO, first), self._known(image, first)
            context.store(point, results, lambda y: not spans_row(self.group, y))

        if is_last and not all(spans_row(self.group, y) for y in self.group.stored):
            groups = spans.channels // spans.members
            vector_loop(context.builder, "group", groups, lanes if spans.members == 1 else 1, store)

    def _total(self, anchor: Node, count: Dim, term: Callable[[Expr], Expr], lanes: int) -> Expr:
        """Float sums are taken in float64, so that their error does not grow with the image."""
        builder, kind, dtype = self.context.builder, kind_of(anchor), anchor.output.dtype
        wide = F64 if (kind, dtype) == ("add", F32) else dtype
        total = builder.register("total", E.identity(kind, wide), lanes)
        with builder.loop("part", count) as n:
            builder.assign(total, E.binary(kind, total, term(n).cast(wide)))
        return builder.let("result", total.cast(dtype))

    def _across_spans(self, anchor: Node, table: ir.Buffer, image: Expr, channels: Expr) -> None:
        spans, results = self.spans, self._known(image, channels)
        total = self._total(
            anchor,
            spans.each,
            lambda span: spans.partial(anchor, image, span, channels, results),
            channels.lanes,
        )
        self.context.builder.store(table, image * spans.channels + channels, total)

    def _across_members(self, anchor: Node, table: ir.Buffer, image: Expr) -> None:
        builder, spans = self.context.builder, self.spans
        lanes = self.context.target.lanes
        lanes = 1 if spans.members % lanes else lanes
        with builder.loop("group", spans.channels // spans.members) as group:
            first = image * spans.channels + group * spans.members + E.lane(lanes)
            count = spans.members // lanes
            parts = self._total(anchor, count, lambda n: ir.load(table, first + n * lanes), lanes)
            total = builder.let("result", ir.fold_lanes(kind_of(anchor), parts))
            with builder.loop("member", count) as n:
                builder.store(table, first + n * lanes, total)

    def _apply(self, number: Expr) -> None:
        def visit(image: Expr, channels: Expr, pixels: Pixels) -> None:
            results = self._known(image, channels)
            with pixels.loop() as pixel:
                point = self.spans.point(image, pixel, channels)
                self.context.store(point, results, partial(spans_row, self.group))

        self.spans.walk(number, max(2 * self.context.target.lanes, 16), visit)

    def _apply_to_all(self, cost: int) -> None:
        """A whole tensor has the same results everywhere, so it is taken in the order of memory."""
        context, group, axes = self.context, self.group, self.spans.axes
        results = self._known(E.ZERO, E.ZERO)
        body = partial(context.store, results=results, only=partial(spans_row, group))
        order, lanes = axes.pixels + axes.members, 2 * context.target.lanes
        sweep(context, "map", group.domain, body, order=order, lanes=lanes, cost=cost)
