"""Makes one concatenation of a tree of them on one axis, as appending in a loop leaves behind."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P


def flatten_concats(graph: Graph) -> Graph:
    inner: dict[Value, list[Value]] = {}
    """The pieces of each concatenation that exists only to be a piece of another."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        y = node.output
        if not isinstance(node.op, P.Concat) or y.is_constant:
            return None
        pieces = inner.pop(node.inputs[0], [inputs[0]])
        for old, x in zip(node.inputs[1:], inputs[1:], strict=True):
            pieces += inner.pop(old, [x])
        if graph.is_private(y) and graph.readers[y][0].op == node.op:
            inner[y] = pieces
        elif len(pieces) > len(inputs):
            return add_node(node.op, pieces, [(y.shape, y.dtype)], node.origin).outputs
        return None

    return rewrite(graph, rule)
