"""Plain loop nests that run any group, correctly, on any target.

Before, each node of `y = relu(a * b + c)` is a loop with a tensor of its own:

    for i: t[i] = a[i] * b[i]
    for i: u[i] = t[i] + c[i]
    for i: y[i] = max(u[i], 0)

After, the group is one loop, in the order that `y` lies in memory:

    for i: y[i] = max(a[i] * b[i] + c[i], 0)

An anchor, such as a convolution, a scan or a scatter, adds its own loops inside that one, just as
its definition reads.
"""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.fusion.inlining import operations
from edgefuse.graph import Node
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import bindings
from edgefuse.kernel import ir
from edgefuse.operators import with_axis
from edgefuse.templates.blocks import emit_blocks
from edgefuse.templates.compaction import emit_compaction
from edgefuse.templates.context import KernelContext
from edgefuse.templates.layer import Layer
from edgefuse.templates.rows import emit_rows
from edgefuse.templates.sort import emit_sort
from edgefuse.templates.sweep import sweep

_MOST_PLANES = 4
_SHORT_LINE = 64


def emit(context: KernelContext) -> None:
    match context.group.op:
        case None:
            _elementwise(context)
        case P.Reduce():
            emit_rows(context)
        case P.Contract() | P.Pool():
            _windows(context, Layer(context.group))
        case P.BlockProduct():
            emit_blocks(context)
        case P.Scan():
            _scan(context, context.group.anchors[0])
        case P.Scatter():
            _scatter(context, context.group.anchors[0])
        case P.Compact():
            emit_compaction(context)
        case _:
            emit_sort(context)


def _elementwise(context: KernelContext) -> None:
    group = context.group
    cost = sum(map(operations, group.nodes))
    order = context.storage.order(group.stored[-1])
    name, lanes = "map" if cost else "copy", context.target.lanes
    if (axis := _sharing_axis(context, order)) is None:
        sweep(context, name, group.domain, context.store, order=order, lanes=lanes, cost=cost + 2)
        return

    def body(point: P.Index) -> None:
        if count > _MOST_PLANES:
            with context.builder.loop("repeat", count) as at:
                context.store((*point[:axis], at, *point[axis + 1 :]))
            return
        for plane in range(count):  # A loop would have to keep every lane's address.
            context.store((*point[:axis], plane, *point[axis + 1 :]))

    count, shape = int(group.domain[axis]), with_axis(group.domain, axis, 1)
    sweep(context, name, shape, body, order=order, lanes=lanes, cost=count * (cost + 2))


def _sharing_axis(context: KernelContext, order: Sequence[int]) -> int | None:
    """An outer axis that a processor takes innermost, so that slow loads are shared along it.

    That is one of a few planes which are gathered at the same positions, as the colours of a warped
    image are, or one that repeats a short line of scattered elements.
    """
    group, domain = context.group, context.group.domain
    axes = [axis for axis in order if domain[axis] != 1]
    if context.target.has_work_groups or len(axes) < 2:
        return None
    point = list(P.axes_of(domain))
    point[axes[-1]] = E.lane(2) + 2 * E.coordinate("probe", E.as_expr(domain[axes[-1]] // 2 + 1))
    loads = ir.loads(context.evaluate(group, group.stored[-1], point, {}))
    scattered = [load for load in loads if not ir.is_contiguous(load)]
    positions = [each for load in scattered for each in ir.loads(load.args[0])]
    for axis in axes[:-1]:
        if not isinstance(count := domain[axis], int):
            continue
        is_short = axis == axes[-2] and E.hint(domain[axes[-1]]) <= _SHORT_LINE
        shared = scattered if is_short and not positions else positions * (count <= _MOST_PLANES)
        if shared and point[axis] not in E.variables(*shared):
            return axis
    return None


def _windows(context: KernelContext, layer: Layer) -> None:
    x, kind, dtype = layer.x, layer.kind, layer.dtype

    def body(point: P.Index) -> None:
        builder = context.builder
        total = builder.register("total", E.identity(kind, dtype))
        with builder.loops("tap", layer.window.size) as taps:
            place, valid = layer.under(point, taps)
            with (
                builder.when(valid),
                builder.loop("channel", 1 if layer.is_pool else x.shape[-1]) as c,
            ):
                if layer.is_pool:
                    term = context.load(x, (*place, point[-1]))
                    builder.assign(total, E.binary(kind, total, term))
                else:
                    a = context.load(x, (*place, point[-2], c)).cast(dtype) - layer.x_zero
                    b = context.load(layer.w, (*point[-2:], *taps, c)).cast(dtype) - layer.w_zero
                    builder.assign(total, E.fma(a, b, total))
        context.store(point, builder.let("result", total))

    name = "pool" if layer.is_pool else "contract"
    sweep(context, name, layer.y.shape, body, cost=layer.depth)


def _scan(context: KernelContext, node: Node) -> None:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, P.Scan)

    def body(row: P.Index) -> None:
        lanes = max(position.lanes for position in row)
        total = context.builder.register("total", E.identity(op.kind, x.dtype), lanes)
        with context.builder.loop("at", x.shape[op.axis]) as n:
            point = (*row[: op.axis], n, *row[op.axis + 1 :])
            context.builder.assign(total, E.binary(op.kind, total, context.load(x, point)))
            context.store(point, total)

    order = [n for n in context.storage.order(node.output) if x.shape[n] != 1]
    across = order[-1:] != [op.axis] and not context.target.has_work_groups
    rows, cost = with_axis(x.shape, op.axis, 1), x.shape[op.axis]
    lanes = min(16 * context.target.lanes, 128) if across else 1
    sweep(context, "scan", rows, body, order=order, lanes=lanes, cost=cost)


def _scatter(context: KernelContext, node: Node) -> None:
    op, (data, updates, *indices), y = node.op, node.inputs, node.output
    assert isinstance(op, P.Scatter)
    sweep(
        context,
        "scatter_start",
        y.shape,
        lambda point: context.store(point, context.load(data, point)),
        order=context.storage.order(y),
        lanes=context.target.lanes,
    )
    # Updates that differ on an axis which the index merely copies cannot collide.
    free = [op.unique or axis in op.index for axis in P.axes_of(updates.shape)]
    serial = [1 if is_free else size for is_free, size in zip(free, updates.shape, strict=True)]

    def body(outer: P.Index) -> None:
        with context.builder.loops("update", serial) as inner:
            point = tuple(a + b for a, b in zip(outer, inner, strict=True))
            known = bindings(node, 2, point, updates.shape, E.TRUE, context.load)
            buffer, position = context.address(
                y, [E.transform(n, known) for n in op.index], writable=True
            )
            value = context.load(updates, point)
            if op.kind != "set":
                value = E.binary(op.kind, ir.load(buffer, position).cast(y.dtype), value)
            context.builder.store(buffer, position, value.cast(buffer.dtype))

    parallel = tuple(
        size if is_free else 1 for is_free, size in zip(free, updates.shape, strict=True)
    )
    # Where whole lines move, they move in vectors.
    in_lines = op.index[-1:] == P.axes_of(updates.shape)[-1:] and all(
        E.volume(x.shape[-1:]) == 1 for x in indices
    )
    lanes = context.target.lanes if in_lines and not context.target.has_work_groups else 1
    sweep(context, "scatter", parallel, body, lanes=lanes, cost=4 * E.volume(serial))
