"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I16, Array
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tflite import lookup
from edgefuse.importers.tflite.fixed_point import shift_right
from edgefuse.importers.tflite.quantization import (
    Multiplier,
    centered,
    quantized_range,
    require_output,
    rescale,
    saturate,
    scale_ratio,
)
from edgefuse.importers.tflite.registry import FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.tracer import Node

_FLOAT_OR_BYTES = "float32 uint8 int8"
_CLAMPS = {
    "RELU": (0, None, FLOAT_OR_QUANTIZED),
    "RELU6": (0, 6, FLOAT_OR_QUANTIZED),
    "RELU_N1_TO_1": (-1, 1, _FLOAT_OR_BYTES),
    "RELU_0_TO_1": (0, 1, _FLOAT_OR_BYTES),
}


def _register_clamp(name: str, low: int, high: int | None, types: str) -> None:
    @operator(name, types=types)
    def clamp(node: Node, x: Value) -> Value:
        if x.dtype.is_float:
            return ops.clip(x, low, high)
        source, output = node.input(0), node.output
        if not source.is_quantized_like(output):
            x = rescale(centered(x, source), scale_ratio(source, output)) + output.zero_point
        return ops.cast(ops.clip(x, *quantized_range(output, low, high)), output.dtype)


for _name, _parameters in _CLAMPS.items():
    _register_clamp(_name, *_parameters)


def _two_slopes(node: Node, x: Value, slopes: Value | int, slope_scale: float) -> Value:
    """`x` where it is not negative, and elsewhere `x * slopes * slope_scale`."""
    source, output = node.input(0), node.output
    x, real = centered(x, source), float(source.scale) * slope_scale / float(output.scale)
    steps = ops.where(x >= 0, rescale(x, scale_ratio(source, output)), rescale(x * slopes, real))
    return saturate(steps + output.zero_point, output)


@operator("LEAKY_RELU", Options("LeakyReluOptions", 75, "alpha:f32"), types=FLOAT_OR_QUANTIZED)
def leaky_relu(node: Node, x: Value) -> Value:
    alpha = node.options.alpha
    if x.dtype.is_float:
        return ops.leaky_relu(x, alpha)
    return _two_slopes(node, x, -1 if alpha < 0 else 1, abs(alpha))


@operator("PRELU", types=FLOAT_OR_QUANTIZED)
def prelu(node: Node, x: Value, alpha: Value) -> Value:
    if x.dtype.is_float:
        return ops.leaky_relu(x, alpha)
    return _two_slopes(node, x, centered(alpha, node.input(1)), float(node.input(1).scale))


@operator("LOGISTIC", types=f"{FLOAT_OR_QUANTIZED} float16")
def logistic(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.unary("sigmoid", x)
    if x.dtype is I16:
        require_output(node.output, 2**-15, 0)
        return lookup.sigmoid_int16(x, node.input(0))

    def sigmoid(reals: Array) -> Array:
        return 1 / (1 + np.exp(-reals).astype(np.float32))

    return lookup.through_reals(sigmoid, x, node.input(0), node.output)


@operator("TANH", types=f"{FLOAT_OR_QUANTIZED} float16")
def tanh(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.unary("tanh", x)
    if x.dtype is I16:
        require_output(node.output, 2**-15, 0)
        return lookup.tanh_int16(x, node.input(0))
    return lookup.through_reals(np.tanh, x, node.input(0), node.output)


@operator("ELU", types="float32 int8")
def elu(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.elu(x)
    return lookup.through_reals(
        lambda reals: np.where(reals < 0, np.expm1(reals), reals), x, node.input(0), node.output
    )


@operator(
    "GELU", Options("GeluOptions", 116, "approximate:bool"), types=f"{FLOAT_OR_QUANTIZED} float16"
)
def gelu(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.gelu(x, approximate=node.options.approximate)

    def function(reals: Array) -> Array:
        if node.options.approximate:
            gate = 1 + np.tanh(math.sqrt(2 / math.pi) * (reals + 0.044715 * reals**3))
        else:
            gate = np.vectorize(math.erfc)(-reals * math.sqrt(0.5))
        return np.asarray(reals / 2 * gate)

    return lookup.through_reals(function, x, node.input(0), node.output)


@operator("HARD_SWISH", types=_FLOAT_OR_BYTES)
def hard_swish(node: Node, x: Value) -> Value:
    if x.dtype.is_float:  # In LiteRT's order: 16x8 models quantize the result, so each bit counts.
        return x * ops.clip(x + 3, 0, 6) / 6
    source, output = node.input(0), node.output
    fine_scale = source.scale / 128
    to_output = Multiplier.of(fine_scale / output.scale)
    to_gate = Multiplier.of(fine_scale / np.float32(3 / 32768))
    if to_output.exponent.item() > 0:
        raise ModelError("its output's scale must be over 1/128 of its input's")

    def times(a: Expr, multiplier: Multiplier) -> Expr:
        return (a * int(multiplier.short_mantissa) + (1 << 14)) >> 15

    def doubled(a: Expr, count: int) -> Expr:
        return E.clamp(a << min(count, 15), I16.lowest, I16.highest)

    def in_16_bits(a: Expr) -> Expr:
        fine, exponent = a << 7, to_gate.exponent.item()
        if exponent > 0:
            gate = doubled(times(doubled(fine, exponent - 1), to_gate), 1)
        else:
            gate = shift_right(times(fine, to_gate), -exponent)
        product = ((gate + (1 << 15)) >> 1) * times(fine, to_output) / (1 << 15)
        return shift_right(product, -to_output.exponent.item()) + output.zero_point

    return lookup.tabulated(lambda q: saturate(apply(in_16_bits, centered(q, source)), output), x)
