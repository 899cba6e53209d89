"""Decodes a detector's boxes from their anchors.

LiteRT does that in float64, and a last bit can decide whether two boxes overlap. Many GPUs have no
float64, so each number here is the sum of two float32, which carries about 44 bits.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, Array
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply, constant

Pair = tuple[Expr, Expr]
"""A float32, and what it lacks of the exact value."""

_STEPS = 128
"""`exp` is looked up at whole numbers and at this many steps between them."""
_LARGEST_POWER = 88


def decode(encodings: Value, anchors: Value, scales: Sequence[float]) -> Value:
    """Rows of `(ymin, xmin, ymax, xmax)`.

    `anchors` has rows of `(y, x, height, width)`. A row of `encodings` moves its anchor by
    fractions of its sides and gives the logarithms of its growth, each multiplied by its scale.
    """
    shape = (anchors.shape[0], 2)

    def columns(x: Value, first: int) -> Value:
        return ops.gather(x, shape, [], lambda at, _: (at[0], first + at[1]))

    def doubled(x: Value) -> Value:
        return ops.gather(x, anchors.shape, [], lambda at, _: (at[0], at[1] % 2))

    divisors, sides = np.array(scales, np.float32), columns(anchors, 2)
    centers = apply(_center, columns(encodings, 0), divisors[:2], sides, columns(anchors, 0))
    growth = columns(encodings, 2)
    step = apply(_nearest_step, growth, divisors[2:])
    wholes = np.exp(np.arange(-_LARGEST_POWER, _LARGEST_POWER + 1))
    parts = np.exp(np.arange(_STEPS) / _STEPS)
    powers = *_look_up(wholes, step // _STEPS + _LARGEST_POWER), *_look_up(parts, step % _STEPS)
    halves = apply(_half_side, growth, divisors[2:], sides, step, *powers)
    return apply(
        lambda center, half, n: E.select(n < 2, center - half, center + half),
        *(doubled(centers), doubled(halves), ops.iota(anchors.shape, 1, I32)),
    )


def _center(shift: Expr, scale: Expr, side: Expr, origin: Expr) -> Expr:
    high, low = _times(_quotient(shift, scale), (side, E.const(0, F32)))
    total, error = _sum(high, origin)
    return _rounded((total, error + low), shift / scale * side + origin)


def _nearest_step(growth: Expr, scale: Expr) -> Expr:
    power = growth / scale
    return E.unary("rint", E.select(abs(power) < _LARGEST_POWER, power, 0) * _STEPS).cast(I32)


def _look_up(table: Array, position: Value) -> list[Value]:
    high = table.astype(np.float32)
    columns = high, (table - high).astype(np.float32)
    return [ops.take(constant(column), position, 0, negative="clamp") for column in columns]


def _half_side(growth: Expr, scale: Expr, side: Expr, step: Expr, *powers: Expr) -> Expr:
    power, power_low = _quotient(growth, scale)
    rest = power - step.cast(F32) / _STEPS
    one_plus, error = _sum(E.const(1, F32), rest)
    higher_terms = rest * rest * (rest * (rest * (1 / 24) + 1 / 6) + 0.5)
    near = _sum(one_plus, error + power_low * one_plus + higher_terms)
    far = _times((powers[0], powers[1]), (powers[2], powers[3]))
    half = _times(_times(far, near), (side * 0.5, E.const(0, F32)))
    plain = E.unary("exp", growth / scale) * 0.5 * side
    return E.select(abs(growth / scale) < _LARGEST_POWER, _rounded(half, plain), plain)


def _rounded(x: Pair, plain: Expr) -> Expr:
    """An infinity on the way leaves a NaN in a pair. `plain` then has the answer."""
    total = x[0] + x[1]
    return E.select(E.is_nan(total), plain, total)


def _sum(a: Expr, b: Expr) -> Pair:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _product(a: Expr, b: Expr) -> Pair:
    """Halves of 12 bits multiply exactly, so this needs no fused multiply-add."""
    a_high, b_high = (E.bitcast(E.bitcast(x, I32) & -(1 << 12), F32) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _times(a: Pair, b: Pair) -> Pair:
    product, error = _product(a[0], b[0])
    return product, error + (a[0] * b[1] + a[1] * b[0])


def _quotient(a: Expr, b: Expr) -> Pair:
    quotient = a / b
    product, error = _product(quotient, b)
    return quotient, (a - product - error) / b
