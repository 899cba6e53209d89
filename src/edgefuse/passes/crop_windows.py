"""Drops the taps of a filter that only ever meet padding, as on a very small image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse import operators as ops
from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P


def crop_windows(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    op, y = node.op, node.output
    if not isinstance(op, P.Contract):
        return None
    x, w = inputs
    window, taps = op.window.cropped(x.shape[1:-2], y.shape[1:-2])
    if window.size == op.window.size:
        return None
    w = ops.strided_slice(w, [slice(None)] * 2 + [slice(kept.start, kept.stop) for kept in taps])
    return add_node(replace(op, window=window), [x, w], [(y.shape, y.dtype)], node.origin).outputs
