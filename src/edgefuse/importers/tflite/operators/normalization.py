"""Normalization along the last axis."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import U8
from edgefuse.errors import ModelError
from edgefuse.graph import Value, apply
from edgefuse.importers.expectations import shape_as
from edgefuse.importers.tflite import fixed_point
from edgefuse.importers.tflite.quantization import centered, require_output
from edgefuse.importers.tflite.registry import FLOAT, Options, operator
from edgefuse.importers.tflite.tracer import Node

_LEAST_NORM = 1e-6


@operator("L2_NORMALIZATION", types="float32 uint8 int8")
def l2_normalization(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return x / ops.maximum(ops.unary("sqrt", ops.reduce("add", x * x, [-1])), _LEAST_NORM)
    require_output(node.output, 1 / 128, 128 if x.dtype is U8 else 0)
    steps = centered(x, node.input(0))
    squares = ops.reduce("add", steps * steps, [-1])
    inverse = apply(lambda a: fixed_point.inverse_sqrt(a)[0], squares)
    shift = apply(lambda a: 31 + fixed_point.inverse_sqrt(a)[1], squares)
    # The two types apply the output's scale on different sides of the rounding.
    if x.dtype is U8:
        return ops.saturate(ops.rescale(steps << 7, inverse, shift, double=True) + 128, U8)
    return ops.saturate(ops.rescale(steps, inverse, shift - 7, double=True), x.dtype)


@operator(
    "LOCAL_RESPONSE_NORMALIZATION",
    Options("LocalResponseNormalizationOptions", 13, "radius:i32 bias:f32 alpha:f32 beta:f32"),
    types=FLOAT,
)
def local_response_normalization(node: Node, x: Value) -> Value:
    options = node.options
    if options.radius < 0:
        raise ModelError(f"the radius {options.radius} is negative")
    radius = int(E.smaller(options.radius, shape_as(x, "... channels")[-1]))
    return ops.local_response(x, (radius, radius), options.alpha, options.bias, options.beta)
