"""A dense block concatenates ever longer prefixes of one list. Building each on the one before
lets all of them be sub-tensors of the last, so that nothing is stored twice."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse.graph import Graph, Node, Value, clone, rewrite
from edgefuse.graph import primitives as P


def nest_concats(graph: Graph) -> Graph:
    longest: dict[tuple[int, Value], tuple[tuple[Value, ...], Value]] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if not isinstance(node.op, P.Concat):
            return None
        key, parts = (node.op.axis, inputs[0]), inputs
        if key in longest:
            prefix, joined = longest[key]
            if len(prefix) < len(inputs) and inputs[: len(prefix)] == prefix:
                parts = (joined, *inputs[len(prefix) :])
        longest[key] = inputs, clone(node, parts).output
        return [longest[key][1]]

    return rewrite(graph, rule)
