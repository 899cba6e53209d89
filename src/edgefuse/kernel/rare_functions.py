"""The float32 functions that a processor takes from its C library, for a GPU that has none.

Vulkan's own may be thousands of units in the last place off. These are within a few, apart from
`pow`, whose error grows with the logarithm of its result. None needs float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32, U32
from edgefuse.expr import Expr
from edgefuse.kernel import functions
from edgefuse.kernel.functions import exp, expm1, log, log1p, polynomial

_TURN_WORDS = [(functions.TURNS >> n) % (1 << 32) for n in range(264, 0, -32)]
"""`1 / (2 * pi)`, from 96 bits before its point."""
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(9)]
_LARGE = 1 << 14
"""From here on, one is lost beside a square."""


def _signed_as(size: Expr, x: Expr) -> Expr:
    return E.select(E.bitcast(x, I32) < 0, -size, size)


def _parts(x: Expr) -> tuple[Expr, Expr]:
    """`(m, e)` with `abs(x) == m * 2**(e - 150)`."""
    bits = E.bitcast(x, U32)
    exponent, fraction = bits >> 23 & 255, bits & ((1 << 23) - 1)
    return E.select(exponent.eq(0), fraction, fraction | 1 << 23), E.maximum(exponent, 1)


def _scaled(x: Expr, n: Expr) -> Expr:
    """`x * 2**n`, for an int32 `n` from -252 to 254."""
    return x * functions.power_of_two(n >> 1) * functions.power_of_two(n - (n >> 1))


def _in_quadrant(x: Expr) -> tuple[Expr, Expr]:
    """`(r, n)` with `abs(x) == r + n * pi / 2`, but for whole turns, however large `x` is.

    Of `1 / (2 * pi)`, only the 64 bits count whose product with `x` is neither whole nor tiny.
    """
    m, e = _parts(x)
    first, words = E.maximum(e, 54) - 54, []
    for n in range(3):
        words.append(E.const(0, U32))
        for k in range(len(_TURN_WORDS) - 2):
            words[n] = E.select((first >> 5).eq(k), _TURN_WORDS[k + n], words[n])
    high, low = (words[n] << (first & 31) | words[n + 1] >> 1 >> (~first & 31) for n in (0, 1))
    carried = E.make("mul_hi", I32, (m.cast(I32), low.cast(I32))).cast(U32) + m * (low >> 31)
    turns = m * high + carried
    quadrant = (turns + (1 << 29)) >> 30
    whole, rest = (turns - (quadrant << 30)).cast(I32), (m * low).cast(I32)
    near = (whole - (rest >> 31)).cast(F32) + rest.cast(F32) * 2.0**-32
    r = E.select(abs(x) < math.inf, near * (math.pi * 2.0**-31), math.nan)
    is_small = abs(x) < 0.75
    return E.select(is_small, abs(x), r), E.select(is_small, 0, quadrant.cast(I32))


def sin(x: Expr) -> Expr:
    return _signed_as(functions.sine_in_quadrant(*_in_quadrant(x)), x)


def cos(x: Expr) -> Expr:
    r, quadrant = _in_quadrant(x)
    return functions.sine_in_quadrant(r, quadrant + 1)


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def atan2(y: Expr, x: Expr) -> Expr:
    a, b = abs(y), abs(x)
    ratio = E.select(a.eq(b), a.ne(0).cast(F32), E.minimum(a, b) / E.maximum(a, b))
    is_steep = ratio > math.tan(math.pi / 8)
    t = E.select(is_steep, (ratio - 1) / (ratio + 1), ratio)
    angle = t * polynomial(t * t, _ATAN) + is_steep.cast(F32) * (math.pi / 4)
    angle = E.select(a > b, math.pi / 2 - angle, angle)
    return _signed_as(E.select(E.bitcast(x, I32) < 0, math.pi - angle, angle), y)


def atan(x: Expr) -> Expr:
    return atan2(x, E.const(1, F32))


def _other_side(x: Expr) -> Expr:
    return E.select(abs(x) <= 1, E.unary("sqrt", (1 - x) * (1 + x)), math.nan)


def asin(x: Expr) -> Expr:
    return atan2(x, _other_side(x))


def acos(x: Expr) -> Expr:
    return atan2(_other_side(x), x)


def cosh(x: Expr) -> Expr:
    root = exp(abs(x) * 0.5)  # Its square may be too large, although half of that is not.
    return E.select(abs(x) > 20, root * 0.5 * root, (exp(x) + exp(-x)) * 0.5)


def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    return _signed_as(E.select(abs(x) > 20, cosh(x), (grown + grown / (grown + 1)) * 0.5), x)


def asinh(x: Expr) -> Expr:
    near = log1p(abs(x) + x * x / (E.unary("sqrt", x * x + 1) + 1))
    return _signed_as(E.select(abs(x) > _LARGE, log(abs(x)) + math.log(2), near), x)


def acosh(x: Expr) -> Expr:
    near = log1p(x - 1 + E.unary("sqrt", (x - 1) * (x + 1)))
    return E.select(x >= 1, E.select(x > _LARGE, log(x) + math.log(2), near), math.nan)


def atanh(x: Expr) -> Expr:
    size = E.select(abs(x) < 1, log1p(abs(x + x) / (1 - abs(x))) * 0.5, math.inf)
    return E.select(abs(x) <= 1, _signed_as(size, x), math.nan)


def power(x: Expr, y: Expr) -> Expr:
    # With x == 2**n * m, the large part y * n of the exponent is found without rounding.
    n = (E.bitcast(abs(x), I32) - E.bitcast(E.const(math.sqrt(0.5), F32), I32)) >> 23
    is_plain = (abs(x) >= 2.0**-126) & (abs(x) < math.inf) & (abs(y) < 1 << 20)
    n = E.select(is_plain, n, 0)
    small = y * log(E.bitcast(E.bitcast(abs(x), I32) - (n << 23), F32))
    coarse = E.bitcast(E.bitcast(y, I32) & -(1 << 12), F32)
    large, fine = coarse * n.cast(F32), (y - coarse) * n.cast(F32)
    whole = E.unary("rint", large + small * math.log2(math.e))
    rest = exp(E.clamp((large - whole + fine) * math.log(2) + small, -40, 40))
    size = E.select(is_plain, _scaled(rest, E.clamp(whole, -252, 254).cast(I32)), exp(small))
    return functions.signed_power(size, x, y)


def remainder(x: Expr, y: Expr) -> Expr:
    """Exact: the digits of `x` are divided eight at a time."""
    (rest, high), (divisor, low) = _parts(x), _parts(y)
    left, divisor = E.maximum(high, low) - low, E.maximum(divisor, 1)
    for _ in range(32):
        step = E.minimum(left, 8)
        rest, left = E.binary("rem", rest << step, divisor), left - step
    size = _signed_as(_scaled(rest.cast(F32), low.cast(I32) - 150), x)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)
    return E.select(is_defined, E.select(abs(x) < abs(y), x, size), math.nan)


_NAMED: tuple[Callable[..., Expr], ...] = (
    sin, cos, tan, asin, acos, atan, atan2, sinh, cosh, asinh, acosh, atanh
)  # fmt: skip
FUNCTIONS = {function.__name__: function for function in _NAMED} | {"pow": power, "rem": remainder}
