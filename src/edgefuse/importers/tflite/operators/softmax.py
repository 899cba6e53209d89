"""Softmax and its logarithm, along the last axis."""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I16, I32, U8, Array
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply, constant
from edgefuse.importers.tflite import fixed_point, lookup
from edgefuse.importers.tflite.quantization import Multiplier, require_output, rescale
from edgefuse.importers.tflite.registry import FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.tracer import Node
from edgefuse.reference import fold


def _below_maximum(x: Value) -> Value:
    """How many steps each element is under the greatest of its row."""
    return ops.cast(ops.reduce("max", x, [-1]), I32) - ops.cast(x, I32)


def _tables(step: float) -> tuple[Array, Array]:
    """For 0 to 255 steps under the maximum: the real difference in Q5, and its exponential in Q0.

    Differences that Q5 cannot hold count as -16, and their exponential as 0.
    """
    multiplier = Multiplier.of(min(step * 2**26, 2.0**30 - 1))
    steps = np.arange(256, dtype=np.int32)
    counted = steps <= (31 << 26) >> max(multiplier.exponent.item(), 0)
    differences = apply(multiplier.times, constant(np.where(counted, -steps, 0)))
    powers = apply(fixed_point.exp_of_negative, differences)
    return (
        np.where(counted, np.maximum(fold(differences), -1 << 30), -1 << 30),
        np.where(counted, fold(powers), 0),
    )


def _sum_of_powers(powers: Array, steps: Value) -> Value:
    """In Q12."""
    terms = ((powers.astype(np.int64) + (1 << 11)) >> 12).astype(np.int32)
    return ops.reduce("add", lookup.entry(terms, steps), [-1])


@operator(
    "SOFTMAX", Options("SoftmaxOptions", 9, "beta:f32"), types=f"{FLOAT_OR_QUANTIZED} float16"
)
def softmax(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.softmax(x * node.options.beta)
    step = float(node.input(0).scale) * node.options.beta
    if x.dtype is I16:
        require_output(node.output, 2**-15, 0)
        return _softmax_int16(x, step)
    steps, dtype = _below_maximum(x), node.output.dtype
    if x.dtype is not U8:  # LiteRT lets uint8 models declare anything.
        require_output(node.output, 2**-dtype.bits, dtype.lowest)
    _, powers = _tables(step)
    total = _sum_of_powers(powers, steps)
    inverse = apply(lambda a: fixed_point.reciprocal(a, 12)[0], total)
    shift = apply(lambda a: fixed_point.reciprocal(a, 12)[1] + 62 - dtype.bits, total)

    def share(power: Expr, inverse: Expr, shift: Expr) -> Expr:
        scaled = E.select(
            shift > 62, 0, E.rescale(power, inverse, E.minimum(shift, 62), double=True)
        )
        return E.minimum(scaled + dtype.lowest, dtype.highest).cast(dtype)

    return apply(share, lookup.entry(powers, steps), inverse, shift)


def _softmax_int16(x: Value, step: float) -> Value:
    """By two interpolated tables: `exp` from -10 to 0, and `1 / (1 + x)` from 0 to 1."""
    unit = np.float64(1 / 65535)
    exp_table = lookup.segment_table(np.exp, 10 * unit, 32767, 2 * unit)
    inverse_table = lookup.segment_table(lambda a: 1 / (1 + a), unit, -32768, 2 * unit)
    differences = rescale(-_below_maximum(x), step / (10 / 65535))
    powers = ops.cast(lookup.interpolate(exp_table, ops.saturate(differences + 32767, I16)), I32)
    total = ops.reduce("add", powers, [-1])
    zeros = ops.unary("clz", total)
    mantissa = (((total << (zeros - 1)) >> 13) + 1) >> 1
    inverse = lookup.interpolate(inverse_table, ops.saturate(mantissa - (3 << 15), I16))
    shares = (((powers * ops.cast(inverse, I32)) >> (30 - zeros)) + 1) >> 1
    return ops.saturate(shares, I16)


@operator("LOG_SOFTMAX", types="float32 uint8 int8")
def log_softmax(node: Node, x: Value) -> Value:
    if x.dtype.is_float:
        return ops.log_softmax(x)
    require_output(node.output, 1 / 16, x.dtype.highest)
    differences, powers = _tables(float(node.input(0).scale))
    steps = _below_maximum(x)
    log_total = apply(fixed_point.log_of_sum, _sum_of_powers(powers, steps))
    sixteenths = apply(fixed_point.shift_right, lookup.entry(differences, steps) - log_total, 22)
    return ops.saturate(sixteenths + x.dtype.highest, x.dtype)
