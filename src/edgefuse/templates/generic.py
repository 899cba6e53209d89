"""Plain loop nests that run any group, correctly, on any target."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.fusion.inlining import operations
from edgefuse.graph import Node
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import bindings
from edgefuse.kernel import ir
from edgefuse.operators import with_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.rows import emit_rows
from edgefuse.templates.sort import emit_sort
from edgefuse.templates.sweep import sweep


def emit(context: KernelContext) -> None:
    match context.group.op:
        case None:
            _elementwise(context)
        case P.Reduce():
            emit_rows(context)
        case P.Contract() | P.Pool():
            _windows(context, context.group.anchors[0])
        case P.Scan():
            _scan(context, context.group.anchors[0])
        case P.Scatter():
            _scatter(context, context.group.anchors[0])
        case _:
            emit_sort(context)


def _elementwise(context: KernelContext) -> None:
    group = context.group
    cost = sum(map(operations, group.nodes))
    order = context.storage.order(group.stored[-1])
    lanes = context.target.lanes
    sweep(
        context,
        "map" if cost else "copy",
        group.domain,
        context.store,
        order=order,
        lanes=lanes,
        cost=cost + 2,
    )


def window_taps(
    window: P.Window, x_shape: E.Shape, point: P.Index, taps: P.Index
) -> tuple[P.Index, Expr]:
    """The input's batch and spatial coordinates under `taps`, and whether they are inside it."""
    places = [window.position(n, point[1 + n], tap) for n, tap in enumerate(taps)]
    valid = E.TRUE
    for place, extent in zip(places, x_shape[1:], strict=False):
        valid &= (place >= 0) & (place < extent)
    return (point[0], *places), valid


def _windows(context: KernelContext, node: Node) -> None:
    op, x, dtype = node.op, node.inputs[0], node.output.dtype
    assert isinstance(op, P.Contract | P.Pool)
    kind = op.kind if isinstance(op, P.Pool) else "add"
    depth = 1 if isinstance(op, P.Pool) else x.shape[-1]

    def body(point: P.Index) -> None:
        builder = context.builder
        total = builder.register("total", E.identity(kind, dtype))
        with builder.loops("tap", op.window.size) as taps:
            place, valid = window_taps(op.window, x.shape, point, taps)
            with builder.when(valid), builder.loop("channel", depth) as c:
                if isinstance(op, P.Pool):
                    builder.assign(
                        total, E.binary(kind, total, context.load(x, (*place, point[-1])))
                    )
                else:
                    a = context.load(x, (*place, point[-2], c)).cast(dtype) - op.x_zero
                    b = (
                        context.load(node.inputs[1], (*point[-2:], *taps, c)).cast(dtype)
                        - op.w_zero
                    )
                    builder.assign(total, E.fma(a, b, total))
        context.store(point, builder.let("result", total))

    name = "pool" if isinstance(op, P.Pool) else "contract"
    sweep(context, name, node.output.shape, body, cost=E.hint(E.volume(op.window.size) * depth))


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
    rows, cost = with_axis(x.shape, op.axis, 1), E.hint(x.shape[op.axis])
    lanes = context.target.vector_bytes // 2 if across else 1
    sweep(context, "scan", rows, body, order=order, lanes=lanes, cost=cost)


def _scatter(context: KernelContext, node: Node) -> None:
    op, (data, updates, *_), y = node.op, node.inputs, node.output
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
    sweep(context, "scatter", parallel, body, cost=4 * E.hint(E.volume(serial)))
