"""For `fast_math`: a fixed-point `rescale` by constants becomes `cast(rint(f32(x) * scale))`.

That is three vector instructions in place of 64-bit products. Its error is within one step only
for results of a few bits, so a rescale whose 32-bit result is seen in full stays as it is.
"""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32
from edgefuse.expr import Expr
from edgefuse.graph import Graph, Node, Value, add_node, apply, rewrite
from edgefuse.graph import primitives as P

_LINEAR = frozenset({"var", "const", "add", "sub", "min", "max", "cast", "rescale"})


def requantize_in_float(graph: Graph) -> Graph:
    exact = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not _is_linear(node) or (node.output in exact and node.output.dtype.bits > 16):
            exact.update(node.inputs)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        y = node.output
        if not isinstance(node.op, P.Map) or y.is_constant or not _is_linear(node):
            return None
        if y in exact and y.dtype.bits > 16:
            return None
        operands = list(inputs)
        expr = E.transform(node.op.expr, {}, lambda x: _in_float(x, operands))
        if expr is node.op.expr:
            return None
        return add_node(P.Map(expr), operands, [(y.shape, y.dtype)], node.origin).outputs

    return rewrite(graph, rule)


def _is_linear(node: Node) -> bool:
    if isinstance(node.op, P.Map):
        return all(part.op in _LINEAR for part in E.postorder([node.op.expr]))
    return isinstance(node.op, P.View | P.Concat)


def _in_float(x: Expr, operands: list[Value]) -> Expr:
    """A scale that varies by channel is added to `operands`."""
    if x.op != "rescale":
        return x
    value, multiplier, shift = x.args
    scale = multiplier.cast(F32) * E.bitcast((127 - shift) << 23, F32)
    if not scale.is_const:
        constants = {P.operand(n, y.dtype): y for n, y in enumerate(operands) if y.is_constant}
        names, formula = E.variables(scale), scale
        if not constants.keys() >= set(names):
            return x
        operands.append(
            apply(
                lambda *parts: E.substitute(formula, dict(zip(names, parts, strict=True))),
                *(constants[name] for name in names),
                widen=False,
            )
        )
        scale = P.operand(len(operands) - 1, F32)
    return E.unary("rint", value.cast(F32) * scale).cast(I32)
