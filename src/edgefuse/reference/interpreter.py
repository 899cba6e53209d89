"""Runs graphs in NumPy, one primitive at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse import limits
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.graph import Graph, Node, Value, ancestors
from edgefuse.graph import primitives as P
from edgefuse.reference.primitives import Sizes, compute, extents

_KEPT_ELEMENTS = 4096
"""Larger constants are computed again on demand, so that weights are not held twice."""


def run_node(node: Node, inputs: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
    op = node.op
    if isinstance(op, P.Bind):
        return ()
    if isinstance(op, P.Host):
        return op.function(*inputs)
    if isinstance(op, P.Loop):
        return _run_loop(node, op, inputs, sizes)
    return (compute(node, inputs, sizes),)


def _run_loop(node: Node, op: P.Loop, inputs: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
    carried = list(inputs[: op.carried])
    stacks = [np.zeros(extents(y.shape, sizes), y.dtype.numpy) for y in node.outputs[op.carried :]]
    step, count = 0, None if op.count is None else extents([op.count], sizes)[0]
    while (count is None or step < count) and (not op.conditional or carried[0].all()):
        feeds = [np.array(step, np.int32), *carried, *inputs[op.carried :]]
        results = run_graph(op.body, feeds, sizes)
        carried = results[: op.carried]
        for stack, row in zip(stacks, results[op.carried :], strict=True):
            stack[step] = row
        step += 1
    return carried + stacks


def _run_nodes(
    nodes: Sequence[Node], known: dict[Value, Array], wanted: Sequence[Value], sizes: Sizes
) -> list[Array]:
    readers = Counter([*wanted, *(x for node in nodes for x in node.inputs)])
    for node in nodes:
        if node.outputs and node.output.folded is not None:
            results: Sequence[Array] = [node.output.folded]
        else:
            results = run_node(node, [known[x] for x in node.inputs], sizes)
        for value, data in zip(node.outputs, results, strict=True):
            known[value] = data
            if value.is_constant and data.size <= _KEPT_ELEMENTS:
                value.folded = data
        for value in node.inputs:
            readers[value] -= 1
            if not readers[value]:
                del known[value]
    return [known[value] for value in wanted]


def run_graph(graph: Graph, inputs: Sequence[Array], sizes: Sizes | None = None) -> list[Array]:
    """The graph's outputs. They may be read-only views of inputs and constants."""
    known = dict(zip(graph.inputs, inputs, strict=True))
    return _run_nodes(graph.nodes, known, graph.outputs, sizes or {})


class _Folded:
    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value.folded is not None


def fold(value: Value) -> Array:
    """The data of a constant tensor. It may be a read-only view."""
    if value.folded is not None:
        return value.folded
    assert value.is_constant
    nodes = ancestors([value], stop=_Folded())
    for node in nodes:
        if E.hint(node.output.nbytes) > limits.MAX_FOLDED_BYTES:
            raise ModelError(
                f"a constant {node.output} is over the limit of "
                f"{limits.MAX_FOLDED_BYTES >> 30} GiB for tensors computed while loading"
            )
    known = {x: x.folded for node in nodes for x in node.inputs if x.folded is not None}
    return _run_nodes(nodes, known, [value], {})[0]
