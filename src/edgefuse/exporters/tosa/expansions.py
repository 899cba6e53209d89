"""Scalar operations that TOSA lacks, in terms of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX
from edgefuse.expr import Expr

_LARGEST_UNROLLED_POWER = 16


def rsqrt(x: Expr) -> Expr:
    """An operation that only the exporter has."""
    return E.make("rsqrt", x.dtype, (x,))


def _exp(x: Expr) -> Expr:
    return E.unary("exp", x)


def _log(x: Expr) -> Expr:
    return E.unary("log", x)


def _odd(x: Expr, of_magnitude: Expr) -> Expr:
    return E.select(x < 0, -of_magnitude, of_magnitude)


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Two floats of 12 bits that add up to `x`, so that their products are exact."""
    scaled = x * 4097
    high = scaled - (scaled - x)
    return high, x - high


def _before_rounding(x: Expr) -> Expr:
    """A quotient is corrected by its exact remainder: by a reciprocal, 41 / 41 is under 1."""
    if x.op in ("add", "sub", "min", "max") and x.args[1].is_const:
        inner = _before_rounding(x.args[0])
        return x if inner is x.args[0] else E.binary(x.op, inner, x.args[1])
    if x.op != "div":
        return x
    a, b = x.args
    (p, q), (r, s), product = _halves(x), _halves(b), x * b
    remainder = (a - product) - (((p * r - product) + p * s + q * r) + q * s)
    corrected = x + remainder / b
    return E.select(E.is_nan(corrected), x, corrected)


def _trunc(x: Expr) -> Expr:
    x = _before_rounding(x)
    return _odd(x, E.unary("floor", abs(x)))


def _round(x: Expr) -> Expr:
    x = _before_rounding(x)
    return _odd(x, E.unary("floor", abs(x) + (0.5 - 2.0**-25)))


def _rint(x: Expr) -> Expr:
    x = _before_rounding(x)
    # From 2**23 up, float32 holds only whole numbers, and a cast might not hold them.
    nearest = E.make("nearest", I32, (E.clamp(x, -(2.0**23), 2.0**23),))
    return E.select(abs(x) < 2.0**23, nearest.cast(x.dtype), x)


_FLOAT: dict[str, Callable[..., Expr]] = {
    "sqrt": lambda x: 1 / rsqrt(x),
    "trunc": _trunc,
    "round": _round,
    "rint": _rint,
    "fma": lambda a, b, c: a * b + c,
    "expm1": lambda x: _exp(x) - 1,
    "log1p": lambda x: _log(x + 1),
    "tan": lambda x: E.unary("sin", x) / E.unary("cos", x),
    "sinh": lambda x: (_exp(x) - _exp(-x)) * 0.5,
    "cosh": lambda x: (_exp(x) + _exp(-x)) * 0.5,
    "asinh": lambda x: _odd(x, _log(abs(x) + E.unary("sqrt", x * x + 1))),
    "acosh": lambda x: _log(x + E.unary("sqrt", x * x - 1)),
    "atanh": lambda x: _log((1 + x) / (1 - x)) * 0.5,
}


def _power(base: Expr, exponent: Expr) -> Expr | None:
    """TOSA's POW takes no negative base, which only whole exponents give a meaning."""
    if not exponent.is_const or not exponent.value.is_integer():
        return None
    count = int(exponent.value)
    if abs(count) <= _LARGEST_UNROLLED_POWER:
        product = math.prod([base] * abs(count), start=E.const(1, base.dtype))
        return product if count >= 0 else 1 / product
    if base.op == "abs":
        return None
    magnitude = E.binary("pow", abs(base), exponent)
    return _odd(base, magnitude) if count % 2 else magnitude


def _float(node: Expr) -> Expr | None:
    if node.op == "div":
        a, b = node.args
        if not (a.is_const and a.value == 1):
            return a * (1 / b)
        return rsqrt(b.args[0]) if b.op == "sqrt" else None
    if node.op in ("floor", "ceil"):
        x = _before_rounding(node.args[0])
        return None if x is node.args[0] else E.unary(node.op, x)
    if node.op == "pow":
        return _power(*node.args)
    return _FLOAT[node.op](*node.args) if node.op in _FLOAT else None


def _index(node: Expr) -> Expr | None:
    args = [arg.cast(I32) for arg in node.args]
    if node.op == "sum":
        terms = [x * k for x, k in zip(args, node.attr[0], strict=True)]
        return E.binary("add", reduce(Expr.__add__, terms), node.attr[1])
    if node.op == "product":
        return math.prod(args[1:], start=args[0])
    if node.op in ("floordiv", "mod"):
        return args[0] // args[1] if node.op == "floordiv" else args[0] % args[1]
    return None


def _integer(node: Expr) -> Expr | None:
    if node.op == "neg":
        return 0 - node.args[0]
    if node.op in ("shl", "shr"):
        x, count = node.args
        if count.lo < 0 or count.hi >= node.dtype.bits:
            return E.binary(node.op, x, count & (node.dtype.bits - 1))
        return x >> E.minimum(count, 31) if node.op == "shr" and count.hi > 31 else None
    if node.op in ("div", "rem"):
        a, b = node.args
        if b.lo <= 0 <= b.hi and not (b.op == "select" and b.args[0] is b.args[2].eq(0)):
            return E.select(b.eq(0), 0, E.binary(node.op, a, E.select(b.eq(0), 1, b)))
        return a - a / b * b if node.op == "rem" else None
    return None


def expand(node: Expr) -> Expr | None:
    """What to compute in place of `node`, if not itself."""
    if node.dtype.is_float:
        return _float(node)
    return _index(node) if node.dtype is INDEX else _integer(node)


def rounding_shift(x: Expr, count: Expr) -> Expr:
    """ARITHMETIC_RIGHT_SHIFT with `round`: another operation that only the exporter has."""
    return E.make("rounding_shift", I32, (x, count))


def high_product(a: Expr, b: Expr) -> Expr:
    """MUL with a shift of 31."""
    return E.make("high_product", I32, (a, b))


def general_rescale(node: Expr) -> Expr:
    """A `rescale` whose factors vary or whose input is too large for RESCALE, exactly."""
    x, multiplier, shift = node.args
    rounded, low = high_product(x, multiplier), x * multiplier
    high = rounded - ((low >> 30) & 1)  # The product is `high * 2**31`, and 31 bits of `low`.
    upper = rounded - (x < 0).cast(I32) if node.attr else high
    right = rounding_shift(upper, E.clamp(shift - 31, 1, 31))
    few = E.clamp(shift, 1, 30)
    left = (high << (31 - few)) + ((low & 0x7FFFFFFF) >> few) + ((low >> (few - 1)) & 1)
    return E.select(shift > 31, right, E.select(shift < 31, left, rounded))
