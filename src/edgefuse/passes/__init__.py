"""Rewrites of the graph that keep its meaning. Each is a function from graph to graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.passes.crop_windows import crop_windows
from edgefuse.passes.flatten_concats import flatten_concats
from edgefuse.passes.fold_affine import fold_affine
from edgefuse.passes.fold_padding import fold_padding
from edgefuse.passes.keep_exact_sums import keep_exact_sums
from edgefuse.passes.map_before_concat import map_before_concat
from edgefuse.passes.merge_duplicates import merge_duplicates
from edgefuse.passes.merge_siblings import merge_siblings
from edgefuse.passes.multiply_by_reciprocals import multiply_by_reciprocals
from edgefuse.passes.nest_concats import nest_concats
from edgefuse.passes.pack_weights import pack_weights
from edgefuse.passes.prune_loops import prune_loops
from edgefuse.passes.requantize_in_float import requantize_in_float
from edgefuse.passes.tabulate import tabulate
from edgefuse.passes.unfold_depth import unfold_depth
from edgefuse.target import Target


def simplify(graph: Graph, target: Target, options: Options) -> Graph:
    def inside_loops(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if not isinstance(node.op, P.Loop):
            return None
        body = replace(node.op.body, handed_on=node.op.body.outputs)
        op = replace(node.op, body=simplify(body, target, options))
        return add_node(op, inputs, [(y.shape, y.dtype) for y in node.outputs], node.origin).outputs

    graph = rewrite(prune_loops(graph), inside_loops)
    graph = keep_exact_sums(graph)
    graph = pack_weights(graph)
    if not options.fuse:
        return graph
    graph = merge_duplicates(graph)
    graph = fold_padding(graph)
    graph = crop_windows(graph)
    graph = fold_affine(graph)
    graph = merge_siblings(graph)
    if not target.has_work_groups:
        graph = unfold_depth(graph)
    graph = tabulate(graph)
    graph = multiply_by_reciprocals(graph)
    if options.fast_math:
        graph = requantize_in_float(graph)
    graph = flatten_concats(graph)
    graph = map_before_concat(graph)
    return nest_concats(graph)
