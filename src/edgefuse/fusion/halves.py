"""For `precision="fp16"`: which float32 tensors are stored as float16."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.fusion.group import Fused
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE
from edgefuse.reference import fold

_LARGEST_HALF = 65504


def stored_as_half(fused: Fused) -> set[Value]:
    """All intermediate ones, but for those that are likely to be beyond half's range."""
    masked: set[Value] = set()
    statistics: set[Value] = set()
    grown: set[Value] = set()
    for node in fused.nodes:
        op, y = node.op, node.output
        if y.is_constant or not isinstance(op, (*INLINABLE, P.Reduce)):
            continue
        parts = list(E.postorder([op.expr])) if isinstance(op, P.Map) else []
        if not any(part.op in ("exp", "sigmoid", "tanh") for part in parts) and (
            not masked.isdisjoint(node.inputs) or _has_large_constant(node, parts)
        ):
            masked.add(y)
        if isinstance(op, P.Reduce) or statistics.issuperset(
            x for x in node.inputs if not x.is_constant
        ):
            statistics.add(y)
        elif parts and _grows(parts[-1]):
            grown.add(y)
    full = {fused.root(x) for x in (*masked, *statistics, *grown, *fused.inputs, *fused.outputs)}
    return {
        x
        for x in fused.in_memory
        if x.dtype is F32 and x not in fused.sub_tensors and x not in full
    }


def _has_large_constant(node: Node, parts: list[E.Expr]) -> bool:
    """Attention masks do. A bound that only clamps does not reach the result."""
    numbers = [
        arg.value
        for part in parts
        if part.op not in ("min", "max")
        for arg in part.args
        if arg.is_const and arg.dtype is F32
    ]
    for x in node.inputs:
        if x.is_constant and x.dtype is F32:
            data = fold(x)
            numbers += [data.min(initial=0), data.max(initial=0)]
    return any(abs(number) > _LARGEST_HALF for number in numbers)


def _grows(x: E.Expr) -> bool:
    """Whether `x` is a square, a power or a wide integer, such as a norm or a scale follows."""
    if x.op == "cast":
        return x.args[0].dtype.is_integer and x.args[0].dtype.bits > 8
    return x.op in ("exp", "pow") or (x.op == "mul" and x.args[0] is x.args[1])
