"""From one type to another."""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, DType
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tflite.quantization import (
    centered,
    parameters,
    real_value,
    requantize,
    round_away,
    scale_ratio,
)
from edgefuse.importers.tflite.registry import FLOAT, FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.tensors import COMPLEX_PARTS
from edgefuse.importers.tflite.tracer import Node


@operator("QUANTIZE", types=f"{FLOAT_OR_QUANTIZED} int32")
def quantize(node: Node, x: Value) -> Value:
    source, output = node.input(0), node.output
    if x.dtype.is_float:
        scale, zero_point = parameters(output, x.ndim)
        return ops.quantize(x / scale, zero_point, output.dtype, ties="away")
    if source.scale == output.scale:
        return ops.saturate(centered(x, source) + output.zero_point, output.dtype)
    return requantize(centered(x, source), scale_ratio(source, output), output)


@operator("DEQUANTIZE", types="float16 bfloat16 int2 int4 uint4 uint8 int8 int16")
def dequantize(node: Node, x: Value) -> Value:
    return ops.cast(x, F32) if x.dtype.is_float else real_value(x, node.input(0))


@operator("DENSIFY")
def densify(node: Node, x: Value) -> Value:
    return x  # A sparse constant is expanded when it is first read.


@operator(
    "FAKE_QUANT",
    Options("FakeQuantOptions", 58, "min:f32 max:f32 num_bits:i32 narrow_range:bool"),
    types=FLOAT,
)
def fake_quant(node: Node, x: Value) -> Value:
    options = node.options
    if not 2 <= options.num_bits <= 16 or not options.min < options.max:
        raise ModelError(f"cannot fit {options.min} to {options.max} in {options.num_bits} bits")
    first, last = np.float32(options.narrow_range), np.float32((1 << options.num_bits) - 1)
    scale = (np.float32(options.max) - np.float32(options.min)) / (last - first)
    # The range moves so that 0.0 is one of its levels.
    zero_point = np.float32(round_away(np.clip(first - options.min / scale, first, last)))
    low, high = float((first - zero_point) * scale), float((last - zero_point) * scale)

    def snap(a: Expr) -> Expr:
        level = E.unary("round", (E.clamp(a, low, high) - low) * float(1 / scale))
        return level * float(scale) + low

    return apply(snap, x)


def _truncated(a: Expr, dtype: DType) -> Expr:
    """Saturated, with NaN as the greatest. Not a clamp: floats cannot hold the greatest int32."""
    low, high = float(dtype.lowest), float(dtype.highest + 1)
    return E.select(a < high, E.select(a > low, a.cast(dtype), dtype.lowest), dtype.highest)


@operator("CAST")
def cast(node: Node, x: Value) -> Value:
    dtype = node.output.dtype
    if x.dtype.is_float and dtype.is_integer:
        return apply(lambda a: _truncated(a, dtype), x)
    y = ops.cast(x, dtype)
    if node.output.type in COMPLEX_PARTS and node.input(0).type not in COMPLEX_PARTS:
        return ops.stack([y, ops.full(y.shape, 0, y.dtype)], -1)
    return y
