"""float32 functions as vector arithmetic, for targets whose own take one lane at a time.

Each is within a few units in the last place, and keeps infinities and NaN. Listed coefficients
are minimax fits for relative error over the stated ranges.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from edgefuse import expr as E
from edgefuse.dtypes import F32, F64, I32, I64
from edgefuse.expr import Expr

_LN2_HIGH = 0.693359375
"""Has few enough bits that its product with any exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_LEAST = -87.33655
"""The logarithm of the smallest normal float."""
_MOST = 88.72283
"""And of the largest."""
_ROUNDER = 1.5 * 2**23
"""Adding it leaves a small number's nearest integer in the low bits of the sum."""
_WIDE_ROUNDER = 1.5 * 2**52 + 1023
"""The same for float64, with the bias of its exponent."""
_EXP = (0.49999998150753083, 0.16666543466889522, 0.041667200434059054, 0.008366541406275558,
        0.0013882526036604736)  # fmt: skip
"""`(e**r - 1 - r) / r**2` for `|r| <= ln(2) / 2`."""
_SHORT_EXP = (1.0, 0.9999997070137889, 0.4999914919144995, 0.16667636582029777,
              0.04189797556228173, 0.008290306227560086)  # fmt: skip
"""`e**r` over the same range, within 1e-7."""
_ERF_ABOVE = (1.1283791461248223, 0.19040819889003624, 0.052748937849546235, 0.003765687768655847,
              0.00028488368872272814, 2.0500652475465005e-06)  # fmt: skip
_ERF_BELOW = (1.0, 0.5020776133015228, 0.11410981483668317, 0.01496935828010908,
              0.0011625515522925515, 3.8091538337428073e-05)  # fmt: skip
"""`erf(x) / x` as a ratio of polynomials in `x**2`, for `|x| <= 3.92`; beyond that erf is 1."""
TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F
"""`2**200 / (2 * pi)`"""
_TURN_PARTS = [math.ldexp((TURNS >> n) % (1 << 29), n - 200) for n in range(169, 52, -29)]
"""Its leading bits, 29 at a time, so that a product with any float32 is exact in float64."""
_TURN_REST = math.ldexp(TURNS % (1 << 53), -200)
_SINE = [(-1) ** (n // 2) / math.factorial(n) for n in range(3, 11, 2)]
_COSINE = [(-1) ** (n // 2) / math.factorial(n) for n in range(0, 12, 2)]


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = E.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = E.fma(result, x, coefficient)
    return result


def power_of_two(n: Expr) -> Expr:
    return E.bitcast((n + 127) << 23, F32)


def _split_exponential(x: Expr, bias: int = 127) -> tuple[Expr, Expr]:
    """`(n, r)` with `e**x == 2**n * e**r`. It gives `n + bias` in the place of a float's exponent,
    which with the usual bias makes the float `2**n`."""
    rounded = E.fma(x, math.log2(math.e), _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    r = E.fma(n, -_LN2_LOW, E.fma(n, -_LN2_HIGH, x))
    return E.bitcast(E.bitcast(rounded, I32) << 23, F32), r


def exp(x: Expr) -> Expr:
    # The power is added to the exponent, because 2**128 is no float although results just under it
    # are. Results that would be subnormal are zero: some processors take far longer over those.
    power, r = _split_exponential(x, bias=0)
    y = E.bitcast(E.bitcast(polynomial(r, (1, 1, *_EXP)), I32) + E.bitcast(power, I32), F32)
    return E.select(x <= _MOST, E.select(x < _LEAST, 0, y), x + math.inf)


def exp_up_to_one(x: Expr) -> Expr:
    """As `exp`, for `x <= 0`. A result that is a normal float has the same bits."""
    power, r = _split_exponential(x)
    return E.select(x < _LEAST, 0, polynomial(r, (1, 1, *_EXP)) * power)


def softmax_power(x: Expr) -> Expr:
    """`e**x` for `x <= 0`. Under 1e-30 it is zero, so that products with it are not subnormal."""
    power, r = _split_exponential(x)
    return E.select(x < -69, 0, polynomial(r, _SHORT_EXP) * power)


def _expm1_in_range(x: Expr) -> Expr:
    power, r = _split_exponential(x)
    return E.fma(power, E.fma(r * r, polynomial(r, _EXP), r), power - 1)


def expm1(x: Expr) -> Expr:
    return E.select(x > 20, exp(x), _expm1_in_range(E.clamp(x, -20, 20)))


def tanh(x: Expr) -> Expr:
    grown = _expm1_in_range(E.clamp(x + x, -20, 20))
    return grown / (grown + 2)


def sigmoid(x: Expr) -> Expr:
    """At its lower limit the power is infinite, and so the result is zero."""
    power, r = _split_exponential(-E.clamp(x, -88.8, 20))
    return 1 / E.fma(polynomial(r, _SHORT_EXP), power, 1)


def erf(x: Expr) -> Expr:
    x = E.clamp(x, -3.92, 3.92)
    return E.clamp(x * polynomial(x * x, _ERF_ABOVE) / polynomial(x * x, _ERF_BELOW), -1, 1)


def _split_logarithm(x: Expr) -> tuple[Expr, Expr]:
    """`(n, m)` with `x == 2**n * m`, and `m` from `sqrt(1/2)` to `sqrt(2)`."""
    subnormal = x < 2.0**-126
    bits = E.bitcast(E.select(subnormal, x * 2.0**23, x), I32)
    n = (bits - E.bitcast(E.const(math.sqrt(0.5), F32), I32)) >> 23
    return n.cast(F32) - E.select(subnormal, E.const(23, F32), 0), E.bitcast(bits - (n << 23), F32)


def log(x: Expr) -> Expr:
    n, m = _split_logarithm(x)
    s = (m - 1) / (m + 1)  # ln(m) == 2 * atanh(s)
    series = s * polynomial(s * s, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9))
    finite = E.fma(n, _LN2_HIGH, E.fma(n, _LN2_LOW, series))
    edge = E.select(x.eq(0), -math.inf, E.select(x < 0, math.nan, x))
    return E.select((x > 0) & (x < math.inf), finite, edge)


def log1p(x: Expr) -> Expr:
    rounded = x + 1  # The ratio below undoes this sum's rounding error.
    return E.select(rounded.eq(1) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


def power(x: Expr, y: Expr) -> Expr:
    """In float64, so that a power which is a float32 comes out as just that."""
    n, m = _split_logarithm(abs(x))
    n = E.select(x.eq(0), -math.inf, E.select(abs(x) < math.inf, n, abs(x)))
    s = (m.cast(F64) - 1) / (m.cast(F64) + 1)
    series = polynomial(s * s, [2 / math.log(2) / k for k in range(1, 16, 2)])
    exponent = E.clamp(y.cast(F64) * E.fma(s, series, n.cast(F64)), -200, 200)
    rounded = exponent + _WIDE_ROUNDER
    taylor = [math.log(2) ** k / math.factorial(k) for k in range(11)]
    size = polynomial(exponent - (rounded - _WIDE_ROUNDER), taylor)
    size *= E.bitcast(E.bitcast(rounded, I64) << 52, F64)
    return signed_power(size.cast(F32), x, y)


def signed_power(size: Expr, x: Expr, y: Expr) -> Expr:
    """`x**y` with C's special cases, where `size` is `abs(x)**y` in the ordinary ones."""
    size, is_whole = E.select(abs(x).eq(1), 1, size), E.unary("floor", y).eq(y)
    is_odd = is_whole & E.unary("floor", y * 0.5).ne(y * 0.5)
    signed = E.select(is_odd & (E.bitcast(x, I32) < 0), -size, size)
    return E.select(y.eq(0), 1, E.select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed))


def _sine_ahead(x: Expr, quarters: int) -> Expr:
    """`sin(x + quarters * pi / 2)`. Whole turns are dropped exactly, however large `x` is."""
    wide = x.cast(F64)
    turns = wide * _TURN_REST
    for part in reversed(_TURN_PARTS):
        turns += wide * part - E.unary("rint", wide * part)
    nearest = E.unary("rint", turns * 4)
    r = ((turns * 4 - nearest) * (math.pi / 2)).cast(F32)
    return sine_in_quadrant(r, E.bitcast(nearest.cast(F32) + _ROUNDER, I32) + quarters)


def sine_in_quadrant(r: Expr, quadrant: Expr) -> Expr:
    """`sin(r + quadrant * pi / 2)`, for `|r| <= pi / 4`."""
    sine = E.fma(r * r * r, polynomial(r * r, _SINE), r)
    size = E.select((quadrant & 1).eq(0), sine, polynomial(r * r, _COSINE))
    return E.select((quadrant & 2).eq(0), size, -size)


def sin(x: Expr) -> Expr:
    return E.select(x.eq(0), x, _sine_ahead(x, 0))


def cos(x: Expr) -> Expr:
    return _sine_ahead(x, 1)


_NAMED: tuple[Callable[..., Expr], ...] = (exp, expm1, tanh, sigmoid, erf, log, log1p, sin, cos)
FUNCTIONS = {function.__name__: function for function in _NAMED} | {"pow": power}
