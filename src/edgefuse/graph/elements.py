"""The expression for one element of a tensor, in terms of its inputs' elements."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import Array
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.graph.value import Node, Value

Load = Callable[[Value, P.Index, Expr], Expr]
"""Gives a tensor's element. Where the last argument is false, the index may be out of range."""

INLINABLE = (P.Map, P.View, P.Concat, P.Gather)


def bindings(
    node: Node, first: int, index: P.Index, shape: E.Shape, valid: Expr, load: Load
) -> dict[Expr, Expr]:
    """What the axes, and the operands from `first` on, stand for at `index` of `shape`."""
    result = P.bind_axes(shape, index)
    for n, x in enumerate(node.inputs[first:], first):
        result[P.operand(n, x.dtype)] = load(x, P.broadcast_index(index, x.shape), valid)
    return result


def element(node: Node, index: P.Index, valid: Expr, load: Load) -> Expr:
    """The output of an `INLINABLE` node at `index`."""
    op, shape = node.op, node.output.shape
    if isinstance(op, P.Map):
        known = bindings(node, 0, index, shape, valid, load)
        if _falls_back_on_gather(node):
            last, is_needed = node.inputs[-1], ~E.transform(op.expr.args[0], known)
            at = P.broadcast_index(index, last.shape)
            known[op.expr.args[2]] = load(last, at, valid & is_needed)
        return E.transform(op.expr, known)
    if isinstance(op, P.Gather):
        known = bindings(node, 1, index, shape, valid, load)
        return load(node.inputs[0], tuple(E.transform(x, known) for x in op.index), valid)
    if isinstance(op, P.View):
        source, inside = op.source(index, node.inputs[0].shape, shape)
        if isinstance(op, P.Pad) and inside is E.FALSE:
            return op.fill
        result = load(node.inputs[0], source, valid & inside)
        return E.select(inside, result, op.fill) if isinstance(op, P.Pad) else result
    assert isinstance(op, P.Concat)
    position, start = index[op.axis], E.ZERO
    pieces = []
    for n, x in enumerate(node.inputs):
        end = start + x.shape[op.axis]
        below = E.TRUE if n == len(node.inputs) - 1 else position < end
        inside = below & (position >= start) if n else below
        if inside is not E.FALSE:
            source = (*index[: op.axis], position - start, *index[op.axis + 1 :])
            pieces.append((below, load(x, source, valid & inside)))
        start = end
    result = pieces.pop()[1] if pieces else E.const(0, node.output.dtype)
    for below, piece in reversed(pieces):
        result = E.select(below, piece, result)
    return result


def _falls_back_on_gather(node: Node) -> bool:
    """Whether one number chooses between two tensors, of which the second is gathered. That one is
    then read only if it is chosen, since it must wait for its positions."""
    assert isinstance(node.op, P.Map)
    choice, inputs = node.op.expr, node.inputs
    if choice.op != "select" or len(inputs) != 3 or not isinstance(inputs[2].op, P.Gather):
        return False
    flag, *sides = (P.operand(n, x.dtype) for n, x in enumerate(inputs))
    is_by_flag = set(E.variables(choice.args[0])) == {flag} and inputs[0].size == 1
    return is_by_flag and list(choice.args[1:]) == sides


def by_channel(index: P.Index, shape: E.Shape) -> tuple[Array, ...] | None:
    """An index in terms of `axes_of` a contraction's output, as arrays over its `(G, M)` channels.

    None if it depends on anything else, or the channels are symbols.
    """
    axes, sizes = P.axes_of(shape)[-2:], E.exprs(shape[-2:])
    if not set(E.variables(*index)) <= set(axes) or not all(n.is_const for n in sizes):
        return None
    grid = dict(zip(axes, np.indices([n.value for n in sizes]), strict=True))
    return tuple(E.evaluate(position, grid) for position in index)
