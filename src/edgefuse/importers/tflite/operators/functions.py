"""Mathematical functions of one tensor."""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I16, Array
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tflite import fixed_point, lookup
from edgefuse.importers.tflite.quantization import centered, real_value, requantize, scale_ratio
from edgefuse.importers.tflite.registry import FLOAT, operator
from edgefuse.importers.tflite.tracer import Node

_SIGNED = "float32 int8 int16"
_PLAIN = {
    "SIN": ("sin", f"{FLOAT} float16"),
    "COS": ("cos", f"{FLOAT} float16"),
    "FLOOR": ("floor", f"{FLOAT} float16"),
    "CEIL": ("ceil", f"{FLOAT} float16"),
    "ROUND": ("rint", f"{FLOAT} float16"),
    "NEG": ("neg", f"{FLOAT} float16 int8 int16 int32 int64"),
}


def _register(name: str, function: str, types: str) -> None:
    @operator(name, types=types)
    def plain(node: Node, x: Value) -> Value:
        return ops.unary(function, x)


for _name, _parameters in _PLAIN.items():
    _register(_name, *_parameters)


@operator("SIGN", types="float32 float64 int32")
def sign(node: Node, x: Value) -> Value:
    return ops.sign(x)


@operator("SQUARE", types=FLOAT)
def square(node: Node, x: Value) -> Value:
    return x * x


@operator("ABS", types=f"{_SIGNED} int32")
def absolute(node: Node, x: Value) -> Value:
    source, output = node.input(0), node.output
    if not source.holds_steps:
        return abs(x)
    return requantize(abs(centered(x, source)), scale_ratio(source, output), output)


@operator("EXP", types=_SIGNED)
def exp(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.unary("exp", x)
    return lookup.through_reals(np.exp, x, node.input(0), node.output)


@operator("LOG", types=_SIGNED)
def log(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.unary("log", x)
    least = (x.dtype.lowest - node.output.zero_point) * node.output.scale
    return lookup.through_reals(
        lambda reals: np.where(reals > 0, np.log(reals), least), x, node.input(0), node.output
    )


@operator("SQRT", types=_SIGNED)
def sqrt(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.unary("sqrt", x)
    source, output = node.input(0), node.output

    def quantized(q: Value) -> Value:
        root = ops.unary("sqrt", ops.relu(real_value(q, source)))
        steps = ops.unary("trunc", root / output.scale)
        return ops.saturate(steps + output.zero_point, output.dtype)

    return lookup.tabulated(quantized, x)


@operator("RSQRT", types=_SIGNED)
def rsqrt(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return 1 / ops.unary("sqrt", x)
    source, output = node.input(0), node.output
    if x.dtype is I16:

        def function(reals: Array) -> Array:
            return np.where(reals > 0, 1 / np.sqrt(reals).astype(np.float32), 32767 * output.scale)

        return lookup.through_reals(function, x, source, output)

    def in_20_bits(a: Expr) -> Expr:
        root, shift = fixed_point.inverse_sqrt(a)
        return E.rescale(E.const(1, a.dtype), root, 11 + shift, double=True)

    def quantized(q: Value) -> Value:
        real = 2.0**-20 / float(np.sqrt(source.scale) * output.scale)
        result = requantize(apply(in_20_bits, centered(q, source)), real, output)
        return ops.where(q > source.zero_point, result, output.dtype.highest)

    return lookup.tabulated(quantized, x)
