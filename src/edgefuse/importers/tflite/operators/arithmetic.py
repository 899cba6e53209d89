"""Elementwise arithmetic on two or more tensors."""

from __future__ import annotations

import math
from collections.abc import Callable

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I16, I32
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.expectations import exactly
from edgefuse.importers.tflite import fixed_point
from edgefuse.importers.tflite.quantization import (
    Multiplier,
    activate,
    centered,
    requantize,
    rescale,
    saturate,
)
from edgefuse.importers.tflite.registry import FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.tracer import Node

_ACTIVATION = "fused_activation_function:i8"
_ADDITION = f"{_ACTIVATION} pot_scale_int16:bool=1"
_NUMBERS = f"{FLOAT_OR_QUANTIZED} float16 int32 int64"


def _aligned(node: Node, a: Value, b: Value, headroom: int) -> tuple[Value, Value, float]:
    """Both inputs in int32 at one scale, and that scale times `2**headroom`."""
    shared = 2 * float(max(node.input(0).scale, node.input(1).scale))
    a, b = (
        rescale(centered(x, tensor) << headroom, float(tensor.scale) / shared)
        for x, tensor in ((a, node.input(0)), (b, node.input(1)))
    )
    return a, b, shared


def _power_of_two_shifts(node: Node) -> list[int] | None:
    """For int16 at scales that are powers of two: how far right each input moves."""
    logs = [math.log2(tensor.scale) for tensor in (node.input(0), node.input(1), node.output)]
    if node.output.dtype is not I16 or any(abs(log - round(log)) >= 1e-3 for log in logs):
        return None
    shifts = [round(logs[2]) - round(log) for log in logs[:2]]
    return shifts if node.options.pot_scale_int16 and min(shifts) == 0 else None


def _add_or_subtract(
    node: Node, combine: Callable[[Value, Value], Value], a: Value, b: Value
) -> Value:
    activation, output = node.options.fused_activation_function, node.output
    if not node.output.holds_steps:
        return activate(combine(a, b), activation)
    shifts = _power_of_two_shifts(node)
    if shifts is not None:
        a, b = (
            apply(fixed_point.shift_right, ops.cast(x, I32), min(shift, 30))
            for x, shift in zip((a, b), shifts, strict=True)
        )
        return saturate(combine(a, b), output, activation)
    headroom = 15 if output.dtype is I16 else 20
    a, b, scale = _aligned(node, a, b, headroom)
    return requantize(combine(a, b), scale / 2**headroom / float(output.scale), output, activation)


@operator("ADD", Options("AddOptions", 11, _ADDITION), types=_NUMBERS)
def add(node: Node, a: Value, b: Value) -> Value:
    return _add_or_subtract(node, Value.__add__, a, b)


@operator("SUB", Options("SubOptions", 28, _ADDITION), types=_NUMBERS)
def subtract(node: Node, a: Value, b: Value) -> Value:
    return _add_or_subtract(node, Value.__sub__, a, b)


@operator("MUL", Options("MulOptions", 21, _ACTIVATION), types=f"{_NUMBERS} uint32 complex64")
def multiply(node: Node, a: Value, b: Value) -> Value:
    activation = node.options.fused_activation_function
    if node.output.type == "complex64":
        if {node.input(0).type, node.input(1).type} != {"complex64"}:
            raise ModelError("a complex product needs two complex inputs")
        (p, q), (r, s) = (exactly(2, ops.unstack(x, -1), "complex parts") for x in (a, b))
        return ops.stack([p * r - q * s, p * s + q * r], -1)
    if not node.output.holds_steps:
        return activate(a * b, activation)
    left, right, output = node.input(0), node.input(1), node.output
    real = float(left.scale) * float(right.scale) / float(output.scale)
    return requantize(centered(a, left) * centered(b, right), real, output, activation)


@operator("DIV", Options("DivOptions", 29, _ACTIVATION), types=f"{FLOAT_OR_QUANTIZED} int32")
def divide(node: Node, a: Value, b: Value) -> Value:
    activation = node.options.fused_activation_function
    if not node.output.holds_steps:
        return activate(a / _nonzero(b), activation)
    left, right, output = node.input(0), node.input(1), node.output
    multiplier = Multiplier.of(float(left.scale) / (float(right.scale) * float(output.scale)))

    def quotient(x: Expr, y: Expr) -> Expr:
        x = E.select(y < 0, -x, x)
        inverse, inverse_shift = fixed_point.reciprocal(abs(y), 31)
        headroom = fixed_point.leading_zeros(x ^ (x >> 31)) - 1
        ratio = fixed_point.multiply(x << headroom, inverse)
        shift = 31 + inverse_shift + headroom - multiplier.exponent.item()
        scaled = E.rescale(ratio, multiplier.mantissa.item(), E.clamp(shift, 31, 62), double=True)
        return E.select(shift > 62, 0, scaled)

    steps = apply(quotient, centered(a, left), _nonzero(centered(b, right)))
    return saturate(steps + output.zero_point, output, activation)


def _nonzero(divisor: Value) -> Value:
    if divisor.dtype.is_integer:
        ops.check(ops.equal(divisor, 0), "an integer is divided by zero")
    return divisor


@operator("FLOOR_DIV", types="float32 int8 int16 int32")
def floor_divide(node: Node, a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return a // _nonzero(b)

    def floor(x: Expr, y: Expr) -> Expr:
        # LiteRT divides in float64, where a quotient just under a whole number stays under it.
        quotient, rest = x / y, E.binary("rem", x, y)
        whole = E.unary("floor", quotient)
        negative, half = (x < 0) ^ (y < 0), abs(y) * 0.5
        under = E.select(negative, (abs(rest) < half) & (half < math.inf), abs(rest) > half)
        return E.select(whole.eq(quotient) & rest.ne(0) & under, whole - 1, whole)

    return apply(floor, a, b)


@operator("FLOOR_MOD", types="float32 int8 int16 int32 int64")
def floor_modulo(node: Node, a: Value, b: Value) -> Value:
    return a % _nonzero(b)


@operator("SQUARED_DIFFERENCE", types="float32 int8 int32")
def squared_difference(node: Node, a: Value, b: Value) -> Value:
    if not node.output.holds_steps:
        return apply(lambda x, y: (x - y) * (x - y), a, b)
    a, b, scale = _aligned(node, a, b, 7)
    square = apply(lambda x, y: (x - y) * (x - y), a, b)
    return requantize(square, scale * scale / 2**14 / float(node.output.scale), node.output)


@operator("POW", types="float32 int32")
def power(node: Node, a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return ops.binary("pow", a, b)
    ops.check(b < 0, "an integer is raised to a negative power")

    def by_squaring(base: Expr, exponent: Expr) -> Expr:
        result = E.const(1, I32)
        for bit in range(31):
            result, base = (
                E.select(((exponent >> bit) & 1).ne(0), result * base, result),
                base * base,
            )
        return result

    return apply(by_squaring, a, b)


@operator("ATAN2", types="float16 float32 float64")
def atan2(node: Node, a: Value, b: Value) -> Value:
    return ops.binary("atan2", a, b)


@operator("MAXIMUM", types=_NUMBERS)
def maximum(node: Node, a: Value, b: Value) -> Value:
    return ops.maximum(a, b)


@operator("MINIMUM", types=_NUMBERS)
def minimum(node: Node, a: Value, b: Value) -> Value:
    return ops.minimum(a, b)


@operator("ADD_N", types="float32 int32")
def add_n(node: Node, first: Value, *others: Value) -> Value:
    if not all(E.shapes_agree(x.shape, first.shape) for x in others):
        raise ModelError("its inputs have different shapes")
    return sum(others, first)


@operator("BITWISE_XOR", types="int8 uint8 int16 uint16 int32 uint32")
def bitwise_xor(node: Node, a: Value, b: Value) -> Value:
    return a ^ b


@operator("RIGHT_SHIFT", types="int8 uint8 int16 uint16 int32 uint32")
def right_shift(node: Node, a: Value, b: Value) -> Value:
    return a >> ops.clip(b, 0, a.dtype.bits - 1)
