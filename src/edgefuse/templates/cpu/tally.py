"""Gathers an image's statistics in the kernel that computes the image.

Before, the pool of a squeeze-and-excite block, or a norm, reads the whole image back:

    for block of pixels: y[block] = layer(x)
    for span of pixels: partials[span] = statistics(y[span])

After, each span is taken as soon as it is whole, while it is in this core's cache:

    for block of pixels:
        y[block] = layer(x)
        for span that is now whole: partials[span] = statistics(y[span])

A span that two tasks share is whole for neither. Each task notes which spans it took, and the
reduction's first kernel takes those between.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import I64, INDEX
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext, Scratch
from edgefuse.templates.cpu.spans import SPAN, Spans
from edgefuse.templates.layer import Layer
from edgefuse.templates.links import member_index
from edgefuse.templates.sweep import count_tasks, task_loop, task_share


@dataclass(frozen=True)
class _Gathered:
    partials: dict[Node, Scratch]
    tasks: Dim
    taken: Scratch
    """For each task, its first span and the one after its last."""


class Tally:
    """For a layer's kernel. It does nothing unless a reduction of the layer's pixels follows.

    Pixels count on across the images of a batch. A task has whole pixels only at the sizes where
    the template leaves their channels in one of its `parts`, and only if it goes `in_order`.
    """

    def __init__(
        self,
        context: KernelContext,
        layer: Layer,
        tasks: Dim,
        parts: Dim = 1,
        *,
        in_order: bool = True,
    ) -> None:
        self.context, self.tasks, self.is_whole = context, tasks, E.as_expr(parts).eq(1)
        self.spans = _spans_after(context, layer) if in_order and E.hint(parts) == 1 else None
        self.remark = "\nwith statistics" * bool(self.spans)
        self._next = E.ZERO

    @contextmanager
    def task_loop(self, stem: str, units: Dim, start: Callable[[Expr], Expr]) -> Iterator[Expr]:
        """As `sweep.task_loop`. Units before a given one store no pixel from its `start` on."""
        builder, spans, tasks = self.context.builder, self.spans, self.tasks
        if spans is None:
            with task_loop(builder, stem, tasks, units) as unit:
                yield unit
            return
        pixel = E.select(self.is_whole, start(task_share(builder, tasks, units)[0]), 0)
        first = builder.let("first", spans.before(pixel, begun=True))
        self._next = builder.register("span", first)
        with task_loop(builder, stem, tasks, units) as unit:
            yield unit
        gathered = _Gathered(spans.partials, tasks, Scratch("taken", I64, 2 * tasks))
        for n, span in enumerate((first, self._next) if tasks != 1 else ()):
            place = 2 * ir.group_id(0, E.as_expr(tasks)) + n
            builder.store(spans.buffer(gathered.taken), place, span.cast(I64))
        self.context.handed[spans.group] = gathered

    def reach(self, pixel: Expr) -> None:
        """Says that the task has stored every pixel from its start up to this one."""
        if (spans := self.spans) is None:
            return
        builder, anchors = self.context.builder, spans.passes[0]
        first = builder.let("span", self._next)
        stop = builder.let("stop", spans.before(E.select(self.is_whole, pixel, 0)))
        with builder.loop("span", stop, start=first) as n:
            spans.gather(builder.let("span", n, below=spans.count), anchors, lambda *_: {})
        builder.assign(self._next, E.maximum(first, stop))


def tally_bytes(context: KernelContext, layer: Layer) -> int:
    """The scratch that a `Tally` would take, which the layer's template must leave room for."""
    spans = _spans_after(context, layer)
    wanted = [spans.partials[x] for x in spans.passes[0]] if spans else []
    return sum(E.hint(scratch.count) * scratch.dtype.itemsize for scratch in wanted)


def _spans_after(context: KernelContext, layer: Layer) -> Spans | None:
    """Those of a reduction whose first pass needs only what the layer stores at each pixel."""
    for y in context.group.stored if context.options.fuse else ():
        for group in context.storage.fused.reductions.get(y, ()):
            spans = Spans.of(context, group)
            if spans and group not in context.handed and _reads_pixels(spans, layer, y):
                return spans
    return None


def _reads_pixels(spans: Spans, layer: Layer, y: Value) -> bool:
    context = spans.context
    sizes = E.exprs((spans.images * spans.pixels, spans.channels))
    if sizes != E.exprs((layer.rows, layer.outputs)):
        return False

    def stored(_: Value, index: P.Index, valid: Expr) -> Expr:
        return ir.load(*context.address(y, index, writable=True), valid).cast(y.dtype)

    context.supplied[y] = stored
    image, pixel, channel = P.axes_of((spans.images, spans.pixels, spans.channels))
    channels = E.unflatten(channel, E.exprs(layer.y.shape[1 + layer.rank :]))
    point = (*layer.position(image * spans.pixels + pixel), *channels)
    own = ir.load(*context.address(y, member_index(context.group, y, point), writable=True))
    terms = [spans.term(x, spans.point(image, pixel, channel), {}) for x in spans.passes[0]]
    loads = {load for term in terms for load in ir.loads(term)}
    return {load for load in loads if isinstance(context.backing[load.attr], Value)} == {own}


def handed_over(spans: Spans) -> bool:
    """If a layer has gathered the first pass: takes its partial results, and completes them."""
    context, gathered = spans.context, spans.context.handed.get(spans.group)
    if not isinstance(gathered, _Gathered):
        return False
    spans.partials.update(gathered.partials)
    if (count := gathered.tasks) == 1:
        return True
    builder, taken = context.builder, spans.buffer(gathered.taken)
    work = count * 2 * SPAN * spans.channels // context.target.lanes
    tasks = count_tasks(context, work, count)
    with task_loop(builder, "gap", tasks, count) as gap:
        # An empty layer is not launched, and then leaves no note.
        is_last, notes = gap.eq(count - 1), [2 * gap + 1, 2 * gap + 2]
        first, stop = (
            E.clamp(ir.load(taken, at, at < 2 * count).cast(INDEX), 0, spans.count) for at in notes
        )
        first, stop = builder.let("first", first), builder.let("stop", stop)
        with builder.loop("span", E.select(is_last, spans.count, stop), start=first) as n:
            spans.gather(builder.let("span", n, below=spans.count), spans.passes[0], lambda *_: {})
    context.launch("spans", "the spans that two tasks of the layer before have shared", [tasks])
    return True
