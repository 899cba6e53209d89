"""Computes once what the graph computes twice, as exporters and per-operator importers often do."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from edgefuse.graph import Graph, Node, Value, clone, rewrite
from edgefuse.graph.duplicates import signature


def merge_duplicates(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        y, key = node.output, signature(node, inputs)
        if key is node:
            return None
        kept = first.get(key)
        if kept is None:
            kept = first[key] = node if inputs == node.inputs else clone(node, inputs)
        elif not y.is_constant and len(kept.origin) < 16:
            kept.origin = tuple(dict.fromkeys(kept.origin + node.origin))
        return kept.outputs

    return rewrite(graph, rule)
