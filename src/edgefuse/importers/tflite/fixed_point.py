"""The int32 fixed-point functions behind LiteRT's quantized softmax, norms and division.

Qn is a number with n integer bits: the integer r stands for r / 2**(31 - n). Each function follows
gemmlowp's method step by step, because every rounding on the way shows in the result.
"""

from __future__ import annotations

import math

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.expr import Expr, Operand

_LARGEST = (1 << 31) - 1


def _fixed(real: float, integer_bits: int = 0) -> Expr:
    return E.const(round(real * 2 ** (31 - integer_bits)), I32)


def multiply(a: Expr, b: Operand) -> Expr:
    """Qm times Qn, as Q(m + n), with halves rounded up. `b` is not negative."""
    return E.rescale(a, b, 31, double=False)


def shift_right(x: Expr, count: Operand) -> Expr:
    """`x / 2**count`, with halves rounded away from zero."""
    mask = (E.const(1, x.dtype) << count) - 1
    return (x >> count) + ((x & mask) > (mask >> 1) + (x < 0).cast(x.dtype)).cast(x.dtype)


def shift_left(x: Expr, count: Operand) -> Expr:
    """`x * 2**count`, saturated."""
    limit = E.const(_LARGEST, I32) >> count
    return E.select(x > limit, _LARGEST, E.select(x < -limit, -_LARGEST - 1, x << count))


def leading_zeros(x: Expr) -> Expr:
    return E.unary("clz", x)


def exp_of_negative(x: Expr) -> Expr:
    """From Q5 to Q0: a Taylor series on the last quarter, and a factor for each higher bit."""
    quarter = 1 << 24
    fraction = (x & (quarter - 1)) - quarter
    t = (fraction << 5) + _fixed(1 / 8)
    square = multiply(abs(t), abs(t))
    cube, fourth = multiply(t, square), multiply(square, square)
    series = shift_right(multiply(shift_right(fourth, 2) + cube, _fixed(1 / 3)) + square, 1)
    center = _fixed(math.exp(-1 / 8))
    result = center + multiply(t + series, center)
    for power in range(-2, 5):
        present = ((fraction - x) & (1 << (26 + power))).ne(0)
        result = E.select(present, multiply(result, _fixed(math.exp(-(2.0**power)))), result)
    return E.select(x.eq(0), _LARGEST, result)


def _one_over_one_plus(x: Expr) -> Expr:
    """From Q0 to Q0, for `x >= 0`, by three Newton steps."""
    half = (x >> 1) + _fixed(1 / 2)
    guess = _fixed(48 / 17, 2) + multiply(_fixed(-32 / 17, 2), half)
    for _ in range(3):
        guess += multiply(_fixed(1, 2) - multiply(guess, half), guess) << 2
    return shift_left(guess, 1)


def reciprocal(x: Expr, integer_bits: int) -> tuple[Expr, Expr]:
    """`1 / x` for a positive `x`: a Q0 number, and how far right it must still be shifted."""
    zeros = leading_zeros(x)
    return _one_over_one_plus((x << zeros) & _LARGEST), integer_bits - zeros


def inverse_sqrt(x: Expr) -> tuple[Expr, Expr]:
    """`1 / sqrt(x)` for an integer: a Q0 number, and how far right it must still be shifted."""
    large = (x >= 1 << 29).cast(I32)
    reduced = x >> 2 * large
    pairs = ((leading_zeros(reduced) - 1) >> 1) - 1
    half = shift_right((reduced << 2 * pairs) >> 1, 1)
    guess = _fixed(1, 3)
    for _ in range(5):
        cube = shift_left(multiply(multiply(guess, guess), guess), 6)
        guess = shift_left(multiply(guess, _fixed(3 / 2, 3)) - multiply(half, cube), 3)
    root, shift = multiply(guess, _fixed(math.sqrt(1 / 2))), 11 + large - pairs
    tiny = x <= 1
    return (
        E.select(tiny, _LARGEST, root << E.maximum(-shift, 0)),
        E.select(tiny, 0, E.maximum(shift, 0)),
    )


def log_of_sum(x: Expr) -> Expr:
    """The natural logarithm from Q12 to Q5, for `x >= 1`, by a rational function near 2**-0.25."""
    root_half, fourth_root_two = _fixed(math.sqrt(1 / 2)), 2**0.25
    quarter = _fixed(1 / 4, 6)
    zeros, lowered_zeros = leading_zeros(x), leading_zeros(multiply(x, root_half)) - 1
    mantissa = E.minimum(
        shift_left(multiply(x << (zeros - 1), root_half), 1), shift_left(x, lowered_zeros)
    )
    power = E.maximum(((12 - zeros) << 25) + quarter, ((12 - lowered_zeros) << 25) - quarter)

    center = _fixed(1 / fourth_root_two)
    middle = (mantissa >> 1) + (center >> 1) + ((mantissa | center) & 1)
    t = (mantissa - center) * 2
    square = multiply(abs(t), abs(t))
    numerator = multiply(t, mantissa) + multiply(
        multiply(t, square), _fixed(11 / 240 * fourth_root_two)
    )
    inner = _fixed(2 / fourth_root_two - fourth_root_two) + t
    inner += multiply(square, _fixed(fourth_root_two / 20))
    denominator = multiply(inner, middle) + multiply(t, _fixed(fourth_root_two / 4))
    ratio = multiply(shift_right(numerator, 6), _one_over_one_plus(denominator))
    return shift_left(multiply(power, _fixed(math.log(2))) + ratio, 1)
