"""StableHLO's arithmetic and shape operators. A result's shape comes from its declaration."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.expectations import exactly
from edgefuse.importers.tflite.registry import operator, stablehlo_options
from edgefuse.importers.tflite.tracer import Node

FLOATS = "float32 float16 bfloat16 float64"
_INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
NUMBERS = f"{FLOATS} {_INTEGERS}"


def _shift_left(x: Value, count: Value) -> Value:
    return ops.where((count < 0) | (count >= x.dtype.bits), 0, x << (count & (x.dtype.bits - 1)))


_ELEMENTWISE: dict[str, tuple[Callable[..., Value], int, str]] = {
    "ADD": (Value.__add__, 2, NUMBERS),
    "SUBTRACT": (Value.__sub__, 2, NUMBERS),
    "MULTIPLY": (Value.__mul__, 2, NUMBERS),
    "DIVIDE": (Value.__truediv__, 2, NUMBERS),
    "REMAINDER": (partial(ops.binary, "rem"), 2, NUMBERS),
    "POWER": (partial(ops.binary, "pow"), 2, FLOATS),
    "MAXIMUM": (ops.maximum, 2, NUMBERS),
    "MINIMUM": (ops.minimum, 2, NUMBERS),
    "CLAMP": (lambda low, x, high: ops.clip(x, low, high), 3, NUMBERS),
    "AND": (Value.__and__, 2, f"bool {_INTEGERS}"),
    "OR": (Value.__or__, 2, f"bool {_INTEGERS}"),
    "SHIFT_LEFT": (_shift_left, 2, _INTEGERS),
    "ABS": (abs, 1, NUMBERS),
    "NEGATE": (Value.__neg__, 1, NUMBERS),
    "FLOOR": (partial(ops.unary, "floor"), 1, FLOATS),
    "EXPONENTIAL": (partial(ops.unary, "exp"), 1, FLOATS),
    "LOG": (partial(ops.unary, "log"), 1, FLOATS),
    "COSINE": (partial(ops.unary, "cos"), 1, FLOATS),
    "TANH": (partial(ops.unary, "tanh"), 1, FLOATS),
    "LOGISTIC": (partial(ops.unary, "sigmoid"), 1, FLOATS),
    "RSQRT": (lambda x: 1 / ops.unary("sqrt", x), 1, FLOATS),
    "CBRT": (lambda x: ops.sign(x) * ops.binary("pow", abs(x), 1 / 3), 1, FLOATS),
}
"""Each operator's function, the number of its operands, and their types."""


def _elementwise(function: Callable[..., Value], count: int, node: Node, *operands: Value) -> Value:
    if node.output.is_quantized:
        raise ModelError("quantized StableHLO arithmetic is not supported")
    return function(*exactly(count, operands, "inputs"))


for _name, (_function, _count, _types) in _ELEMENTWISE.items():
    operator(f"STABLEHLO_{_name}", types=_types)(partial(_elementwise, _function, _count))


@operator("STABLEHLO_COMPARE", stablehlo_options("Compare", 8, "comparison_direction:u32"))
def compare(node: Node, a: Value, b: Value) -> Value:
    equal = ops.equal(a, b)
    results = [equal, ~equal, a >= b, a > b, a <= b, a < b]
    direction = int(node.options.comparison_direction)
    if direction >= len(results):
        raise ModelError(f"its direction {direction} is unknown")
    return results[direction]


@operator("STABLEHLO_CONVERT")
def convert(node: Node, x: Value) -> Value:
    return ops.cast(x, node.output.dtype)


@operator("STABLEHLO_IOTA", stablehlo_options("Iota", 11, "iota_dimension:i64"))
def iota(node: Node) -> Value:
    shape = node.output.shape
    return ops.broadcast_to(ops.iota(shape, node.options.iota_dimension, node.output.dtype), shape)


@operator("STABLEHLO_RESHAPE")
def reshape(node: Node, x: Value) -> Value:
    return ops.reshape(x, node.output.shape)


@operator("STABLEHLO_TRANSPOSE", stablehlo_options("Transpose", 17, "permutation:[i64]"))
def transpose(node: Node, x: Value) -> Value:
    return ops.transpose(x, node.options.permutation.tolist())


@operator("STABLEHLO_CONCATENATE", stablehlo_options("Concatenate", 1, "dimension:i64"))
def concatenate(node: Node, *parts: Value) -> Value:
    return ops.concat(parts, node.options.dimension)


@operator(
    "STABLEHLO_BROADCAST_IN_DIM",
    stablehlo_options("BroadcastInDim", 2, "broadcast_dimensions:[i64]"),
)
def broadcast(node: Node, x: Value) -> Value:
    places, shape = node.options.broadcast_dimensions, node.output.shape
    added = [axis for axis in range(len(shape)) if axis not in places]
    ordered = ops.transpose(x, places.argsort().tolist())
    return ops.broadcast_to(ops.expand_dims(ordered, added), shape)


@operator(
    "STABLEHLO_DOT_GENERAL",
    stablehlo_options(
        "DotGeneral",
        12,
        "lhs_batching_dimensions:[i64] rhs_batching_dimensions:[i64] "
        "lhs_contracting_dimensions:[i64] rhs_contracting_dimensions:[i64]",
    ),
    types=FLOATS,
)
def dot_general(node: Node, a: Value, b: Value) -> Value:
    def as_matrices(x: Value, side: str) -> tuple[Value, E.Shape]:
        """`(*batch, free, contracted)`, and the extents of the free axes."""
        batch = getattr(node.options, f"{side}_batching_dimensions").tolist()
        contracted = getattr(node.options, f"{side}_contracting_dimensions").tolist()
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
        x = ops.transpose(x, (*batch, *free, *contracted))
        extents = x.shape[len(batch) : len(batch) + len(free)]
        return ops.reshape(x, (*x.shape[: len(batch)], E.volume(extents), -1)), extents

    (left, rows), (right, columns) = as_matrices(a, "lhs"), as_matrices(b, "rhs")
    product = ops.matmul(left, ops.move_axis(right, -1, -2), dtype=node.output.dtype)
    return ops.reshape(product, (*product.shape[:-2], *rows, *columns))
