"""Two-dimensional layers, alone or in a chain, run down the image a few rows at a time.

Before, a 1x1 layer writes all of `t` to memory, and a 3x3 layer then reads it back:

    for row: t[row] = first(x[row])
    for row: y[row] = second(t[row - 1], t[row], t[row + 1])

After, the second layer asks the first for just the rows that its window is about to reach. `t`
exists only as a ring of three rows, which stays in the cache:

    for band of the image:              # tasks share these out
        for row in band:
            for r in the rows up to row + 1 that the ring lacks:
                ring[r % 3] = first(x[r])
            y[row] = second(ring[(row - 1) % 3], ring[row % 3], ring[(row + 1) % 3])

Each band starts with an empty ring, so the few rows of `t` that two bands share are computed twice.
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.expr import Dim, Expr
from edgefuse.fusion import Group
from edgefuse.fusion.layout import has_few_channels
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.byte_depthwise import ByteDepthwise
from edgefuse.templates.cpu.dense import Dense, Narrow
from edgefuse.templates.cpu.depthwise import Depthwise
from edgefuse.templates.cpu.formats import choose_format, format_in
from edgefuse.templates.cpu.producers import RowProducer, WorkSplit
from edgefuse.templates.cpu.products import split_work
from edgefuse.templates.cpu.rings import padded_width
from edgefuse.templates.cpu.scratch import thread_room
from edgefuse.templates.cpu.tally import Tally
from edgefuse.templates.cpu.winograd_schemes import choose_cover
from edgefuse.templates.layer import Layer, Sink
from edgefuse.templates.sweep import count_tasks, shape_text, share

_LONGEST_CHAIN = 4
_LARGEST_RING = 1 << 23
"""Elements."""


def suits(layer: Layer) -> bool:
    if layer.rank != 2 or not (layer.is_pool or layer.w.is_constant):
        return False
    window = layer.window
    return (
        (layer.is_depthwise or E.as_expr(layer.x.shape[-2]) is E.ONE)
        and isinstance(layer.inputs * layer.outputs, int)
        and all((n >= 0) is E.TRUE for n in E.exprs(window.before))
        and window.span(0) * E.hint(padded_width(layer) * layer.inputs) <= _LARGEST_RING
        and (layer.dtype.is_float or layer.dtype.is_integer)
    )


def _typical(extent: Dim) -> int:
    """A part of a batch, for one, may typically be empty."""
    return max(E.hint(extent), 1)


def _shared_rows(layers: list[Layer]) -> float:
    """The part of the first layer's input that is needed by the bands on both sides of a cut."""
    return sum(
        max(layer.window.span(0) - layer.window.stride[0], 0) / _typical(layer.x.shape[1])
        for layer in layers[1:]
    )


def accepts(first: Group, second: Group, tensor: Value, target: Target, options: Options) -> bool:
    if not all(isinstance(group.op, P.Contract | P.Pool) for group in (*first.chain(), second)):
        return False
    layers = [Layer(group) for group in (*first.chain(), second)]
    before, after = layers[-2:]
    if len(layers) > _LONGEST_CHAIN or not (suits(before) and suits(after)):
        return False
    if choose_cover(before, target) or choose_cover(after, target):
        return False
    if any(has_few_channels(layer.group.anchors[0], target) for layer in (before, after)):
        return False
    source = after.x
    while isinstance(source.op, P.Rearrangement):
        source = source.inputs[0]
    point, index = P.axes_of(before.y.shape), first.members.get(after.x)
    if source is not tensor or index is None or index[:3] != point[:3]:
        return False
    if E.flatten(index[3:], E.exprs(after.x.shape[3:])) is not sum(point[3:], E.ZERO):
        return False
    # A narrow tensor between two wide layers is where a chain is best cut.
    if not (before.is_depthwise or after.is_depthwise) and (
        len(layers) > 2 or E.hint(tensor.nbytes) < target.l2_bytes
    ):
        return False
    batch, height = map(_typical, after.y.shape[:2])
    cuts = -(-options.threads // batch) - 1
    return _shared_rows(layers) * cuts <= 0.15 and height > 2 * cuts


def _producer(layer: Layer, target: Target) -> type[RowProducer]:
    if not layer.is_depthwise:
        return Narrow if Narrow.suits(layer, target.lanes) else Dense
    format = choose_format(layer, target, packed=True)
    return ByteDepthwise if format.x_type.bits < format.w_type.bits else Depthwise


class Bands:
    def __init__(self, context: KernelContext, layers: list[Layer]) -> None:
        self.context, self.layers, last = context, layers, layers[-1]
        (batch, height), lanes = last.y.shape[:2], context.target.lanes
        work = sum(layer.y.size * (layer.depth + 4) for layer in layers) // lanes
        shared = _shared_rows(layers) * context.options.threads
        each = 3 if context.target.uneven_cores else 1 if shared > 0.02 else 2
        tasks = count_tasks(context, work, batch * height * 8, each)
        wanted = E.choose(tasks, "le", batch, 1, tasks)
        # The parts decide how weights and rings are laid out, so the typical sizes choose them.
        heavy = len(layers) == 1 and self._weight_bytes(last) > 2 * E.hint(last.x.nbytes)
        panels = E.hint(last.outputs) // (4 * lanes) or 1
        bands, parts = split_work(context, E.hint(wanted), 1, panels, int(heavy))
        self.parts = int(parts)
        if not isinstance(wanted, int):
            bands = E.ceil_div(wanted, self.parts)
        self.bands = E.larger(E.smaller(bands, height), 1)
        if len(layers) == 1 and last.is_depthwise:
            self.parts = self._channel_parts(E.hint(E.ceil_div(wanted, self.bands)))
        self.tasks = E.larger(E.smaller(tasks, batch * self.bands * self.parts), 1)

        rows = self._rows_at_a_time(_typical(E.ceil_div(height, self.bands)))
        self.producers: list[RowProducer] = []
        for layer in reversed(layers):
            split = WorkSplit(rows, self.parts, self.tasks)
            self.producers.insert(
                0, _producer(layer, context.target)(context, layer, split, layer is layers[0])
            )
            if rows > 1:
                rows = (rows - 1) * layer.window.stride[0] + layer.window.span(0)

    def _channel_parts(self, wanted: int) -> int:
        """A depthwise layer alone can take a few channels at a time, for a smaller ring."""
        (layer,), target = self.layers, self.context.target
        vectors = -(-int(layer.inputs) // format_in(self.context, layer, packed=True).span(target))
        ring = layer.window.span(0) * _typical(padded_width(layer)) * target.vector_bytes
        fitting = max(thread_room(self.context, target.l2_bytes // 2) // ring, 1)
        return -(-vectors // min(fitting, -(-vectors // wanted)))

    @staticmethod
    def _weight_bytes(layer: Layer) -> int:
        return 0 if layer.is_depthwise else E.hint(layer.w.nbytes)

    def _rows_at_a_time(self, height: int) -> int:
        """One, unless the weights do not stay in the cache from one row to the next."""
        cache = self.context.target.l2_bytes
        if sum(map(self._weight_bytes, self.layers)) // self.parts <= cache // 4:
            return 1
        rows, growth, fixed = _typical(self.layers[-1].y.shape[1]), 0, 0
        for layer in self.layers:
            size = 4 if layer.is_depthwise else layer.x.dtype.itemsize
            line = E.hint(padded_width(layer) * layer.inputs) * size
            growth += line * E.hint(layer.x.shape[1]) // rows
            fixed += line * (layer.window.span(0) - 1)
        most = max((thread_room(self.context, cache * 3 // 4) - fixed) // max(growth, 1), 1)
        return -(-height // -(-height // most))

    def emit(self) -> None:
        context, builder, last = self.context, self.context.builder, self.layers[-1]
        for producer in self.producers:
            if producer.ring is not None:
                producer.ring.prepare()
        extents, height = (last.y.shape[0], self.parts, self.bands), last.y.shape[1]
        self._tally = Tally(context, last, self.tasks, self.parts)

        def first_pixel(unit: Expr) -> Expr:
            return self._pixel(unit // self.bands, share(unit % self.bands, self.bands, height)[0])

        with self._tally.task_loop("unit", E.volume(extents), first_pixel) as unit:
            self._batch, part, band = E.unflatten(unit, E.exprs(extents))
            self.producers[-1].select(part)
            self._filled = [builder.register("filled", E.ZERO) for _ in self.producers]
            start, stop = share(band, self.bands, height)
            self._compute(len(self.producers) - 1, start, stop, last.store(context))
        names = [
            "pool" if n.is_pool else "depthwise" if n.is_depthwise else "conv" for n in self.layers
        ]
        comment = "\n".join(
            f"{name} {shape_text(producer.layer.window.size)} "
            f"to {shape_text(producer.layer.y.shape)}, {producer}"
            for name, producer in zip(names, self.producers, strict=True)
        )
        context.launch("_".join(names), comment + self._tally.remark, [self.tasks])

    def _pixel(self, batch: Expr, row: Expr) -> Expr:
        _, height, width, *_ = self.layers[-1].y.shape
        return (batch * height + row) * width

    def _compute(self, position: int, start: Expr, stop: Expr, sink: Sink) -> None:
        """Rows of one producer's output, with whatever they need of the producers before it."""
        builder, producer = self.context.builder, self.producers[position]
        window = producer.layer.window
        with builder.loop("top", stop, start=start, step=producer.rows) as top:
            end = top + 1 if producer.rows == 1 else E.minimum(top + producer.rows, stop)
            if producer.ring is not None:
                filled = self._filled[position]
                first = builder.let("first", E.maximum(filled, top * window.stride[0]))
                needed = (end - 1) * window.stride[0] + window.span(0)
                self._fill(position, first - window.before[0], needed - window.before[0])
                builder.assign(filled, needed)
            producer.emit(self._batch, top, end, sink)
            if producer is self.producers[-1]:
                self._tally.reach(self._pixel(self._batch, end))

    def _fill(self, position: int, start: Expr, stop: Expr) -> None:
        """Puts rows of a producer's input, which may reach into the padding, into its ring."""
        builder, ring, layer = (
            self.context.builder,
            self.producers[position].ring,
            self.layers[position],
        )
        assert ring is not None
        height, window = layer.x.shape[1], layer.window
        if E.as_expr(window.before[0]) is not E.ZERO:
            with builder.loop("above", E.minimum(stop, 0), start=start) as row:
                ring.pad_row(row)
        first, last = E.maximum(start, 0), E.minimum(stop, height)
        if position:
            before = self.layers[position - 1]

            def supply(point: P.Index, total: Expr) -> None:
                x = before.result(self.context, point, total)
                ring.put(point[1], point[2], sum(point[3:], E.ZERO), x)

            self._compute(position - 1, first, last, supply)
        else:
            with builder.loop("source", last, start=first) as row:
                ring.copy_row(self._batch, builder.let("source", row, below=height))
        if (E.as_expr(window.after(0, height, layer.y.shape[1])) <= 0) is not E.TRUE:
            with builder.loop("below", stop, start=E.maximum(start, height)) as row:
                ring.pad_row(row)
