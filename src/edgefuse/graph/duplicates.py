"""Recognises tensors that a graph computes twice, as exporters and importers often make it do."""

from __future__ import annotations

from collections.abc import Hashable

from edgefuse import expr as E
from edgefuse.graph import primitives as P
from edgefuse.graph.graph import ancestors
from edgefuse.graph.trace import current_trace
from edgefuse.graph.value import Node, Value

_LARGEST_COMPARED = 4096
"""Bytes. Larger constants are the same only if they are one tensor."""


def signature(node: Node, inputs: tuple[Value, ...]) -> Hashable:
    """What is equal for two nodes only if they give equal results from these inputs."""
    op = node.op
    is_large = isinstance(op, P.Constant) and op.data.nbytes > _LARGEST_COMPARED
    if is_large or isinstance(op, P.Loop | P.Host):
        return node
    what = op.data.tobytes() if isinstance(op, P.Constant) else op
    return what, inputs, E.exprs(node.output.shape), node.output.dtype


def original(x: Value) -> Value:
    """One tensor that stands for all those of this trace that are computed just as `x` is."""
    trace = current_trace()
    known = trace.originals
    for node in ancestors([x], stop=known):
        inputs = tuple([known.get(value, value) for value in node.inputs])
        first = trace.signatures.setdefault(signature(node, inputs), node)
        known.update(zip(node.outputs, first.outputs, strict=True))
    return known.get(x, x)
