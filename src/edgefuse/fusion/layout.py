"""Chooses each tensor's strides and storage type.

Anchors write channels innermost. That order follows a tensor through transposes and elementwise
work, so a channels-first model is stored channels-last and its transposes cost nothing.

On a processor, a layer that works on each channel alone is the exception. If its input lies channel
by channel, or has too few channels for a vector, it writes **planes**: one whole image for each.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import F16, DType
from edgefuse.expr import Expr
from edgefuse.fusion.group import Fused
from edgefuse.fusion.halves import stored_as_half
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import Load
from edgefuse.options import Options
from edgefuse.target import Target

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost. Constants are always row-major."""
_NARROWEST_PLANE = 16
_WORTH_ENLARGING_ROWS = 2


@dataclass(frozen=True)
class Storage:
    fused: Fused
    orders: dict[Value, Order]
    halves: set[Value]
    """The float32 tensors that are stored as float16."""

    def order(self, value: Value) -> Order:
        """The order that `value` has in memory or, if virtual, is cheapest to read in."""
        root = self.fused.root(value)
        return self.orders.get(root if root.ndim == value.ndim else value, tuple(range(value.ndim)))

    def dtype(self, value: Value) -> DType:
        return F16 if self.fused.root(value) in self.halves else value.dtype

    def address(self, value: Value, index: P.Index, load: Load) -> tuple[Value, Expr]:
        """The tensor that owns the memory, and the element's position in it."""
        while value in self.fused.sub_tensors:
            sub_tensor = self.fused.sub_tensors[value]
            value, index = sub_tensor.parent, sub_tensor.place(index, load)
        order, shape = self.order(value), E.exprs(value.shape)
        return value, E.flatten([index[n] for n in order], [shape[n] for n in order])


def choose_storage(fused: Fused, target: Target, options: Options) -> Storage:
    orders = natural_orders(fused.nodes, target)
    for value in _ends(fused):
        orders.pop(value, None)
    return Storage(fused, orders, stored_as_half(fused, options))


def _ends(fused: Fused) -> set[Value]:
    """What is row-major whatever it follows from: the outputs, and what an enlargement has made on
    the way to them alone. The transposing is then done while there is least to move."""
    readers: dict[Value, list[Node]] = {}
    enlarged = set[Value]()
    for node in fused.nodes:
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
        enlarges = isinstance(node.op, P.Gather) and _growth(node) >= _WORTH_ENLARGING_ROWS
        if enlarges or (isinstance(node.op, P.Map) and not enlarged.isdisjoint(node.inputs)):
            enlarged.add(node.output)
    ends = set(fused.outputs)
    for node in reversed(fused.nodes):
        for y in enlarged.intersection(node.outputs):
            uses = readers.get(y, ())
            if all(isinstance(x.op, P.Gather | P.Map) and x.output in ends for x in uses):
                ends.add(y)
    return ends


def _growth(node: Node) -> float:
    return E.hint(node.output.size) / max(E.hint(node.inputs[0].size), 1)


def natural_orders(nodes: Iterable[Node], target: Target) -> dict[Value, Order]:
    """The order that is cheapest to write, for each tensor that follows from an anchor's."""
    orders: dict[Value, Order] = {}
    every: dict[Value, Order] = {}
    """Also for those that follow from the inputs."""
    for node in nodes:
        if isinstance(node.op, P.Loop):
            carried = zip(node.inputs[: node.op.carried], node.outputs, strict=False)
            orders.update((y, orders[x]) for x, y in carried if x in orders)
        elif not (y := node.output).is_constant:
            for x in node.inputs:
                if x not in every and not x.is_constant:
                    every[x] = orders.get(x, tuple(range(x.ndim)))
            if planes := _order_of_planes(node, every, target):
                orders[y] = planes
            elif (order := _order_after(node, orders)) is not None:
                orders[y] = order
            every[y] = orders.get(y) or _order_after(node, every) or tuple(range(y.ndim))
    return orders


def planar_order(node: Node) -> Order | None:
    """With the channels outside the image, for a layer that may work so."""
    op, x, y = node.op, node.inputs[0], node.output
    if not isinstance(op, P.Pool | P.Contract) or not (rank := len(op.window.size)):
        return None
    if isinstance(op, P.Contract):
        is_channelwise = E.exprs((x.shape[-1], y.shape[-1])) == (E.ONE, E.ONE)
        if not (is_channelwise and node.inputs[1].is_constant):
            return None
    if (
        E.hint(y.shape[rank]) < _NARROWEST_PLANE
        or (E.as_expr(op.window.before[-1]) >= 0) is not E.TRUE
    ):
        return None
    return (0, *range(1 + rank, y.ndim), *range(1, 1 + rank))


def has_few_channels(node: Node, target: Target) -> bool:
    """Whether it writes planes, whatever the order of its input."""
    order = planar_order(node)
    return order is not None and 2 * E.hint(node.output.shape[order[1]]) < target.lanes


def _order_of_planes(node: Node, orders: dict[Value, Order], target: Target) -> Order | None:
    if target.has_work_groups or not node.inputs or (order := planar_order(node)) is None:
        return None
    x = node.inputs[0]
    inner = [axis for axis in orders.get(x, ()) if x.shape[axis] != 1][-1:]
    return order if inner == [order[-1]] or has_few_channels(node, target) else None


def _order_after(node: Node, orders: dict[Value, Order]) -> Order | None:
    op, y = node.op, node.output
    if isinstance(op, P.Contract | P.BlockProduct | P.Pool | P.Update):
        return tuple(range(y.ndim))
    known = [x for x in node.inputs if x in orders]
    if not known:
        return None
    # Of equals it takes the latest, whose kernel is the one that a sum of them joins.
    x = max(known, key=lambda x: (E.hint(x.size), x.node.serial if x.node else 0))
    if isinstance(op, P.Transpose):
        return tuple(op.perm.index(axis) for axis in orders[x])
    if isinstance(op, P.Reshape):
        depth = dict.fromkeys(range(y.ndim), -1)
        inward = [axis for axis in orders[x] if x.shape[axis] != 1]
        for ours, theirs in P.matching_axes(E.exprs(x.shape), E.exprs(y.shape)):
            if ours and inward[inward.index(ours[0]) :][: len(ours)] != list(ours):
                return _order_of_strides(y, orders)
            depth.update(dict.fromkeys(theirs, orders[x].index(ours[-1]) if ours else -1))
        return tuple(sorted(depth, key=depth.__getitem__))
    if x.ndim != y.ndim or (isinstance(op, P.Map) and E.hint(x.size) < E.hint(y.size)):
        return None
    return orders[x]


def _order_of_strides(y: Value, orders: dict[Value, Order]) -> Order:
    """For a reshape that joins axes which lie apart, as where an image is cut into patches. It
    follows a step along each axis back through the views, to see how far that moves."""
    x, steps = y, [[int(n == axis) for n in range(y.ndim)] for axis in range(y.ndim)]
    while isinstance(x.op, P.Rearrangement) and x.inputs[0] in orders:
        before, after = (tuple(max(n, 1) for n in E.hints(each.shape)) for each in (x.inputs[0], x))
        steps = [[n.value for n in x.op.source(E.exprs(step), before, after)[0]] for step in steps]
        x = x.inputs[0]
    extents = E.exprs(E.hints([x.shape[n] for n in orders[x]]))
    strides = [E.flatten(E.exprs([step[n] for n in orders[x]]), extents).value for step in steps]
    return tuple(
        sorted(range(y.ndim), key=lambda axis: -strides[axis] if strides[axis] else -math.inf)
    )
