"""Exporters often pad in a node of its own. A convolution's window can do that for nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P


def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    op = node.op
    if not isinstance(op, P.Contract) or not op.window.size:
        return None
    grouped, w = inputs
    image = grouped.inputs[0] if isinstance(grouped.op, P.Reshape) else grouped
    if E.exprs(image.shape[:-1]) != E.exprs(grouped.shape[:-2]):
        return None
    padded, perm = image, tuple(range(image.ndim))
    if isinstance(image.op, P.Transpose):
        padded, perm = image.inputs[0], image.op.perm
    if padded.node is None or not isinstance(padded.op, P.Pad) or padded.op.fill.value != op.x_zero:
        return None
    if any(padded.shape[n] != padded.inputs[0].shape[n] for n in (perm[0], perm[-1])):
        return None
    x = ops.transpose(padded.inputs[0], perm)
    x = ops.reshape(x, (*x.shape[:-1], *grouped.shape[-2:]))
    before = tuple(
        a + padded.op.before[n] for a, n in zip(op.window.before, perm[1:-1], strict=True)
    )
    folded = replace(op, window=replace(op.window, before=before))
    y = node.output
    return add_node(folded, [x, w], [(y.shape, y.dtype)], padded.node.origin + node.origin).outputs
