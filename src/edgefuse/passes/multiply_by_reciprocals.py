"""Turns float division by a constant into multiplication, which may differ in the last bit.

That is allowed only where the last bit decides nothing: no integer, comparison or rounding may
follow, unless a float contraction, whose own last bits differ between backends, comes first.
What follows an output that is handed on is out of sight, so it counts as deciding.
"""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P

_STEPPED = frozenset({"floor", "ceil", "trunc", "rint", "round", "rem", "sin", "cos", "tan"})


def multiply_by_reciprocals(graph: Graph) -> Graph:
    strict = set(graph.handed_on)
    relaxed: dict[Node, E.Expr] = {}
    for node in reversed(graph.nodes):
        op = node.op
        if isinstance(op, P.Contract | P.BlockProduct):
            continue
        if node.output in strict or not _is_smooth(node):
            strict.update(node.inputs)
        elif isinstance(op, P.Map) and not node.output.is_constant:
            expr = E.transform(op.expr, {}, _by_reciprocal)
            if expr is not op.expr:
                relaxed[node] = expr

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node not in relaxed:
            return None
        y = node.output
        return add_node(P.Map(relaxed[node]), inputs, [(y.shape, y.dtype)], node.origin).outputs

    return rewrite(graph, rule) if relaxed else graph


def _is_smooth(node: Node) -> bool:
    """Whether a small change of a float input changes the output only a little."""
    if isinstance(node.op, P.Loop) or node.output.dtype is not F32:
        return False
    return not isinstance(node.op, P.Map) or not any(
        part.op in _STEPPED or (part.dtype is not F32 and any(x.dtype is F32 for x in part.args))
        for part in E.postorder([node.op.expr])
    )


def _by_reciprocal(x: E.Expr) -> E.Expr:
    if x.op == "div" and x.dtype is F32 and x.args[1].is_const:
        divisor = x.args[1].value
        if 1e-30 < abs(divisor) < 1e30:
            return x.args[0] * float(1 / divisor)
    return x
