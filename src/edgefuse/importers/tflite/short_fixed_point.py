"""Tables of the int16 sigmoid and tanh of integer LSTMs.

Each entry follows gemmlowp's method step by step, because every rounding on the way shows in the
result. Qn has n integer bits: the integer r stands for r / 2**(15 - n). Results are Q0.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from edgefuse.dtypes import I16, Array
from edgefuse.importers.tflite.lookup import levels

ONE = (1 << 15) - 1
"""The nearest that Q0 comes to 1."""


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 15 - integer_bits))


def _multiply(a: Array | int, b: Array | int) -> Array:
    return np.asarray((np.multiply(a, b) + (1 << 14)) >> 15)


def _shift_right(x: Array, count: int) -> Array:
    return np.asarray((x + (1 << count >> 1) - (x < 0)) >> count)


def _shift_left(x: Array, count: int) -> Array:
    return np.asarray(np.clip(x << count, -ONE - 1, ONE))


def _exp_of_negative(x: Array, integer_bits: int) -> Array:
    """A Taylor series on the last quarter, and a factor for each higher bit."""
    point = 15 - integer_bits
    quarter = 1 << (point - 2)
    fraction = (x & (quarter - 1)) - quarter
    t = _shift_left(fraction, integer_bits) + _fixed(1 / 8)
    square = _multiply(t, t)
    higher = _shift_right(_multiply(square, square), 2) + _multiply(square, t)
    series = _shift_right(_multiply(higher, _fixed(1 / 3)) + square, 1)
    center = _fixed(math.exp(-1 / 8))
    result = np.minimum(center + _multiply(center, t + series), ONE)
    for power in range(-2, min(integer_bits, 5)):
        present = (fraction - x) >> (point + power) & 1
        result = np.where(present, _multiply(result, _fixed(math.exp(-(2.0**power)))), result)
    return np.select([x == 0, x < -32 << point], [ONE, 0], result)


def _two_over_one_plus(x: Array) -> Array:
    """From Q0 to Q2, by three Newton steps."""
    half = (x + ONE + 1) >> 1
    guess = _fixed(48 / 17, 2) + _multiply(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        guess += _shift_left(_multiply(guess, _fixed(1, 2) - _multiply(half, guess)), 2)
    return guess


@cache
def sigmoid_table() -> Array:
    """For Q3."""
    x = levels(I16)
    y = _shift_left(_two_over_one_plus(_exp_of_negative(-abs(x), 3)), 1)
    return np.select([x > 0, x < 0], [y, ONE - y], _fixed(1 / 2)).astype(np.int16)


@cache
def tanh_table(integer_bits: int) -> Array:
    x = levels(I16)
    # Read with one more integer bit, the same integer is twice the number.
    y = _two_over_one_plus(_exp_of_negative(-abs(x), integer_bits + 1)) - _fixed(1, 2)
    return np.asarray(np.sign(x) * _shift_left(y, 2), np.int16)
