"""Folds the per-channel scales and shifts after a float convolution or matmul, batch norm among
them, into its weights and one bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, Array
from edgefuse.graph import Graph, Node, Value, add_node, clone, constant, rewrite
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import by_channel
from edgefuse.reference import fold

_SAFE_SCALE = 1e12
"""Beyond it, scaled weights could overflow where the scaled sum does not."""


@dataclass(frozen=True)
class _Affine:
    """A tensor that is `views(contract * scale + bias)`, with both `(G, M)`."""

    contract: Node
    index: P.Index
    """The tensor's index, in terms of the axes of the contraction's output."""
    scale: Array | None = None
    bias: Array | None = None
    views: tuple[Node, ...] = ()
    origin: tuple[str, ...] = ()


def fold_affine(graph: Graph) -> Graph:
    known: dict[Value, _Affine] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        op = node.op
        if isinstance(op, P.Contract):
            has_weights = inputs[1].is_constant and not inputs[0].is_constant
            if node.output.dtype is F32 and has_weights and not op.is_exact:
                known[node.output] = _Affine(clone(node, inputs), P.axes_of(node.output.shape))
            return None
        moving = [x for x in node.inputs if not x.is_constant]
        if len(moving) != 1 or moving[0] not in known or not graph.is_private(moving[0]):
            return None
        (x,), y = moving, node.output
        form = known[x]
        if isinstance(op, P.Rearrangement) and len(form.views) < 8:
            index = op.destination(form.index, x.shape, y.shape)
            known[y] = replace(form, index=index, views=(*form.views, node))
        elif isinstance(op, P.Map) and E.exprs(x.shape) == E.exprs(y.shape):
            followed = _follow(form, op.expr, node)
            if followed is not None:
                known[y] = replace(followed, origin=(*form.origin[-16:], *node.origin))
                return [_build(known[y])]
        return None

    return rewrite(graph, rule)


def _per_channel(x: E.Expr, node: Node, form: _Affine) -> Array | None:
    """The data of a literal or constant operand that varies only with the output channel."""
    shape = form.contract.output.shape
    channels = E.hints(shape[-2:])
    if x.is_const:
        return np.full(channels, x.value, np.float64)
    for n, value in enumerate(node.inputs):
        if x is P.operand(n, F32) and value.is_constant:
            places = by_channel(P.broadcast_index(form.index, value.shape), shape)
            if places is not None:
                return np.broadcast_to(fold(value)[places], channels).astype(np.float64)
    return None


def _follow(form: _Affine, x: E.Expr, node: Node) -> _Affine | None:
    """`form` after the expression `x`, if that only scales and shifts by constants."""
    if x.op == "var":
        moving = [P.operand(n, F32) for n, value in enumerate(node.inputs) if not value.is_constant]
        return form if x in moving else None
    if x.op not in ("add", "sub", "mul", "div"):
        return None
    inner, other = x.args
    amount = _per_channel(other, node, form)
    if amount is None and x.op in ("add", "mul"):
        inner, amount = other, _per_channel(inner, node, form)
    before = None if amount is None else _follow(form, inner, node)
    if before is None or amount is None or not np.isfinite(amount).all():
        return None
    if x.op in ("add", "sub"):
        amount = amount if x.op == "add" else -amount
        return replace(before, bias=amount if before.bias is None else before.bias + amount)
    with np.errstate(all="ignore"):
        amount = amount if x.op == "mul" else 1 / amount
    scale = amount if before.scale is None else before.scale * amount
    if not (np.abs(scale) < _SAFE_SCALE).all():
        return None
    return replace(before, scale=scale, bias=None if before.bias is None else before.bias * amount)


def _build(form: _Affine) -> Value:
    origin = tuple(dict.fromkeys(form.contract.origin + form.origin))

    def combine(op: str, a: Value, data: Array) -> Value:
        expr = E.binary(op, P.operand(0, F32), P.operand(1, F32))
        return add_node(
            P.Map(expr), [a, constant(data.astype(np.float32))], [(a.shape, F32)], origin
        ).output

    (x, w), y = form.contract.inputs, form.contract.output
    if form.scale is not None:
        w = combine("mul", w, form.scale.reshape(*form.scale.shape, *[1] * (w.ndim - 2)))
    y = add_node(form.contract.op, [x, w], [(y.shape, F32)], origin).output
    if form.bias is not None:
        y = combine("add", y, form.bias)
    for view in form.views:
        y = add_node(view.op, [y], [(view.output.shape, F32)], view.origin).output
    return y
