"""Applies a function of a concatenation to its pieces, where it joins their producers' kernels.

Detectors end so: each head is concatenated, and one sigmoid or dequantization follows. A function
that narrows its type moves even without such kernels, because less is then stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P

_MOST_PIECES = 32
_MOST_VIEWS = 4


def map_before_concat(graph: Graph) -> Graph:
    anchored: set[Value] = set()
    """Tensors that an anchor's kernel can store."""
    joins: dict[Value, int] = {}
    """Concatenations and their rearrangements, with the number of views since the former."""

    final = set(graph.outputs)
    narrowest: dict[Value, int] = {}
    """The fewest bits in the run of functions that follows a tensor."""
    for node in reversed(graph.nodes):
        y, position = node.output, _only_operand(node)
        if position is not None and graph.is_private(x := node.inputs[position]):
            narrowest[x] = min(y.dtype.bits, narrowest.get(y, 64))
            if y in final:
                final.add(x)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        op, y = node.op, node.output
        if isinstance(op, P.Contract | P.Pool):
            anchored.add(y)
        elif isinstance(op, P.Concat):
            narrows = narrowest.get(y, 64) < y.dtype.bits
            if len(inputs) <= _MOST_PIECES and (narrows or anchored.issuperset(node.inputs)):
                joins[y] = 0
        elif (position := _only_operand(node)) is not None and node.inputs[position] in joins:
            x = node.inputs[position]
            if graph.is_private(x) and isinstance(op, P.Rearrangement):
                if joins[x] < _MOST_VIEWS:
                    joins[y] = joins[x] + 1
            elif graph.is_private(x) and (y in final or narrowest[x] <= x.dtype.bits):
                joins[y] = joins[x]
                return [_on_pieces(node, inputs, position, inputs[position])]
        elif isinstance(op, P.Map | P.Gather | P.Rearrangement):
            operands = node.inputs[isinstance(op, P.Gather) :]
            if any(x in anchored and E.hint(x.size) == E.hint(y.size) for x in operands):
                anchored.add(y)
        return None

    return rewrite(graph, rule)


def _only_operand(node: Node) -> int | None:
    """Which input a rearrangement, a table look-up or a function of one element applies to."""
    op = node.op
    if isinstance(op, P.Rearrangement):
        return 0
    if isinstance(op, P.Map) and len(node.inputs) == 1:
        parts: Sequence[E.Expr] = [op.expr]
    elif isinstance(op, P.Gather) and len(node.inputs) == 2 and node.inputs[0].is_constant:
        parts = op.index
    else:
        return None
    position, x = len(node.inputs) - 1, node.inputs[-1]
    alone = E.variables(*parts) == [P.operand(position, x.dtype)]
    return position if alone and E.exprs(x.shape) == E.exprs(node.output.shape) else None


def _on_pieces(function: Node, inputs: tuple[Value, ...], position: int, x: Value) -> Value:
    node, dtype = x.node, function.output.dtype
    assert node is not None
    if isinstance(node.op, P.Concat):
        parts = [
            add_node(
                function.op, [*inputs[:position], piece], [(piece.shape, dtype)], function.origin
            ).output
            for piece in node.inputs
        ]
    else:
        parts = [_on_pieces(function, inputs, position, node.inputs[0])]
    return add_node(node.op, parts, [(x.shape, dtype)], node.origin).output
