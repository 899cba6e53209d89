"""Pooling over two dimensions."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.graph import Value, apply
from edgefuse.graph.primitives import ReduceKind
from edgefuse.importers.tflite.quantization import Activation, activate, saturate
from edgefuse.importers.tflite.registry import FLOAT, FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.schema import padding_named
from edgefuse.importers.tflite.tracer import Node

_POOL = Options(
    "Pool2DOptions",
    5,
    "padding:i8 stride_w:i32 stride_h:i32 filter_width:i32 filter_height:i32 "
    "fused_activation_function:i8",
)


def _pool(node: Node, kind: ReduceKind, x: Value) -> tuple[Value, Value]:
    """Each window reduced, and how many of its elements are not padding."""
    options = node.options
    size = options.filter_height, options.filter_width
    stride = options.stride_h, options.stride_w
    padding = padding_named(options.padding)
    window, outputs = ops.sliding_window(x.shape[1:-1], size, stride, None, padding)
    counts = ops.window_counts(window, x.shape[1:-1], outputs, x.dtype)
    return ops.pool(kind, x, size, stride=stride, padding=padding), counts


def _finish(node: Node, y: Value) -> Value:
    activation = node.options.fused_activation_function
    if y.dtype.is_float or (y.dtype is node.output.dtype and activation == Activation.NONE):
        return activate(y, activation)
    return saturate(y, node.output, activation)


@operator("MAX_POOL_2D", _POOL, types=FLOAT_OR_QUANTIZED)
def max_pool(node: Node, x: Value) -> Value:
    return _finish(node, _pool(node, "max", x)[0])


@operator("AVERAGE_POOL_2D", _POOL, types=FLOAT_OR_QUANTIZED)
def average_pool(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        total, counts = _pool(node, "add", x)
        return _finish(node, total / counts)
    total, counts = _pool(node, "add", ops.cast(x, I32))
    rounded = apply(lambda a, n: E.select(a > 0, a + (n >> 1), a - (n >> 1)) / n, total, counts)
    return _finish(node, rounded)


@operator("L2_POOL_2D", _POOL, types=FLOAT)
def l2_pool(node: Node, x: Value) -> Value:
    total, counts = _pool(node, "add", x * x)
    return _finish(node, ops.unary("sqrt", total / counts))
