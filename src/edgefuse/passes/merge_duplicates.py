"""Computes once what the graph computes twice, as exporters and per-operator importers often do."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from edgefuse import expr as E
from edgefuse.graph import Graph, Node, Value, clone, rewrite
from edgefuse.graph import primitives as P

_LARGEST_COMPARED = 4096
"""Bytes. Larger constants are the same only if they are one tensor."""


def merge_duplicates(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        op, y = node.op, node.output
        if isinstance(op, P.Loop) or (
            isinstance(op, P.Constant) and op.data.nbytes > _LARGEST_COMPARED
        ):
            return None
        what = op.data.tobytes() if isinstance(op, P.Constant) else op
        key = (what, inputs, E.exprs(y.shape), y.dtype)
        kept = first.get(key)
        if kept is None:
            kept = first[key] = node if inputs == node.inputs else clone(node, inputs)
        elif not y.is_constant and len(kept.origin) < 16:
            kept.origin = tuple(dict.fromkeys(kept.origin + node.origin))
        return kept.outputs

    return rewrite(graph, rule)
