"""Passes the results of 16-bit float operators on in float32, as ONNX Runtime does on a processor.

Each operator widens its inputs and rounds its result. Between two operators that rounding costs
time, hides the pair from the compiler's patterns, and overflows: a layer norm that is written out
squares its input, and 400 squared is beyond float16. So each result gets an unrounded *twin*, and
the operators that follow read the twin:

    y = float16(float32(x) * float32(x))        y_twin = float32(x) * float32(x)
    z = float16(sum(float32(y)))                z_twin = sum(y_twin)

The rounded tensor is computed only if something needs it, such as an output of the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BF16, F16, F32
from edgefuse.expr import Expr
from edgefuse.graph import Graph, Node, Value, emit, rewrite
from edgefuse.graph import primitives as P
from edgefuse.importers.onnx.registry import Item

_SHORT = F16, BF16
_CONVERSIONS = frozenset({"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"})
"""Their own roundings are what the file asks for."""
_COUNTING = frozenset({"NonZero", "Unique"})
"""They have already counted their results from the rounded tensor."""


class ExcessPrecision:
    """The twins of one trace."""

    def __init__(self) -> None:
        self._twins: dict[Value, Value] = {}

    def apply(
        self, op_type: str, inputs: Sequence[Item], results: Sequence[Item]
    ) -> Sequence[Item]:
        """The results of a node, computed again from the twins of its inputs."""
        given, made = _tensors(inputs), _tensors(results)
        if not any(x.dtype in _SHORT for x in given) or _asks_to_round(op_type, made):
            return results
        new = dict(zip(made, rewrite(Graph(given, made), self._rule).outputs, strict=True))
        return [new[y] if isinstance(y, Value) else y for y in results]

    def _rule(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        op, y = node.op, node.output
        if isinstance(op, P.Host):  # The trace already lists it among its effects.
            return node.outputs
        if isinstance(op, P.Contract) and all(map(_is_widened_half, node.inputs)):
            return [emit(replace(op, of_halves=True), inputs, y.shape, y.dtype)]
        if isinstance(op, P.Map) and any(x.dtype in _SHORT for x in (*inputs, y)):
            return [self._map(op.expr, inputs, y)]
        if isinstance(op, P.View | P.Concat | P.Gather) and y.dtype in _SHORT:
            moving = [x for x in inputs if x.dtype in _SHORT and not x.is_constant]
            # A join with a tensor that is really short, such as a cache, stays short.
            if any(x in self._twins for x in inputs) and all(x in self._twins for x in moving):
                op = replace(op, fill=op.fill.cast(F32)) if isinstance(op, P.Pad) else op
                return [self._rounded(emit(op, list(map(self._wide, inputs)), y.shape, F32), y)]
        return None

    def _wide(self, x: Value) -> Value:
        if x in self._twins:
            return self._twins[x]
        return ops.widened(x) if x.dtype in _SHORT else x

    def _rounded(self, twin: Value, like: Value) -> Value:
        y = ops.cast(twin, like.dtype)
        self._twins[y], twin.is_half = twin, like.dtype is F16
        return y

    def _map(self, x: Expr, inputs: tuple[Value, ...], y: Value) -> Value:
        wide = [self._wide(value) for value in inputs]
        operands = {
            P.operand(n, value.dtype): P.operand(n, F32).cast(value.dtype)
            for n, value in enumerate(inputs)
            if value.dtype in _SHORT
        }
        x = E.transform(x.cast(F32) if y.dtype in _SHORT else x, operands, _unrounded)
        if x is P.operand(0, F32) and E.exprs(wide[0].shape) == E.exprs(y.shape):
            result = wide[0]
        else:
            result = emit(P.Map(x), wide, y.shape, x.dtype)
        return self._rounded(result, y) if y.dtype in _SHORT else result


def _tensors(items: Sequence[Item]) -> tuple[Value, ...]:
    return tuple(
        x
        for item in items
        for x in (item if isinstance(item, list) else [item])
        if isinstance(x, Value)
    )


def _asks_to_round(op_type: str, results: Sequence[Value]) -> bool:
    is_widening = op_type.startswith("Cast") and results[0].dtype not in _SHORT
    return op_type in _COUNTING or (op_type in _CONVERSIONS and not is_widening)


def _is_widened_half(x: Value) -> bool:
    return isinstance(x.op, P.Map) and x.op.expr is P.operand(0, F16).cast(F32)


def _unrounded(x: Expr) -> Expr:
    """`x` without a rounding to 16 bits that it only widens again."""
    if x.op != "cast" or x.args[0].dtype not in _SHORT:
        return x
    (short,) = x.args
    if short.op == "select":
        test, *sides = short.args
        return E.select(test, *(_unrounded(side.cast(x.dtype)) for side in sides))
    return short.args[0].cast(x.dtype) if short.op == "cast" and short.args[0].dtype is F32 else x
