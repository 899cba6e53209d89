"""Rewrites of the graph that hold for every target. Each is a function from graph to graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.passes.fold_affine import fold_affine
from edgefuse.passes.fold_padding import fold_padding
from edgefuse.passes.nest_concats import nest_concats


def simplify(graph: Graph, options: Options) -> Graph:
    def inside_loops(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if not isinstance(node.op, P.Loop):
            return None
        op = replace(node.op, body=simplify(node.op.body, options))
        return add_node(op, inputs, [(y.shape, y.dtype) for y in node.outputs], node.origin).outputs

    if not options.fuse:
        return graph
    graph = rewrite(graph, inside_loops)
    graph = fold_padding(graph)
    graph = fold_affine(graph)
    return nest_concats(graph)
