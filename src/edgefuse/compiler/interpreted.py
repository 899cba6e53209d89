"""A stage for the `reference` backend, which has no kernels to compile."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.graph import Graph
from edgefuse.program import GroupRecord, Interpreted, Launch, Program, TensorRecord


def interpreted(graph: Graph, symbols: tuple[E.Expr, ...]) -> Program:
    """One launch runs the whole graph. Each node is a group, so that the plan lists it."""
    ends = (*graph.inputs, *graph.outputs)
    groups = tuple(
        GroupRecord(type(node.op).__name__.lower(), node.origin, E.ZERO, E.ZERO, "float")
        for node in graph.nodes
        if not all(y.is_constant for y in node.outputs)
    )
    whole = 0, len(groups) - 1
    tensors = tuple(
        TensorRecord(x.name, "user", x.dtype, E.exprs(x.shape), E.as_expr(x.nbytes), whole)
        for x in ends
    )
    counts = len(ends), len(symbols)
    code = Interpreted("interpret", "", (), *counts, (1,), True, graph=graph, variables=symbols)
    numbers, fed = tuple(range(len(ends))), len(graph.inputs)
    launch = Launch(0, numbers, symbols, (E.ONE,), 0)
    return Program((code,), (launch,), tensors, groups, {}, numbers[:fed], numbers[fed:])
