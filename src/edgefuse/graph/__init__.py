"""The graph: tensors, the primitives, and the trace that builds them."""

from edgefuse.graph.graph import Graph, ancestors, clone, detach, rewrite
from edgefuse.graph.trace import (
    NotInLoopError,
    Trace,
    Variable,
    current_trace,
    model_node,
    tracing,
)
from edgefuse.graph.value import (
    Like,
    Node,
    Value,
    add_node,
    apply,
    as_value,
    broadcast_shapes,
    constant,
    emit,
    stretch,
)

__all__ = [
    "Graph", "Like", "Node", "NotInLoopError", "Trace", "Value", "Variable",
    "add_node", "ancestors", "apply", "as_value", "broadcast_shapes", "clone", "constant",
    "current_trace", "detach", "emit", "model_node", "rewrite", "stretch", "tracing",
]  # fmt: skip
