"""Elementwise arithmetic, logic and comparisons."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, F64
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.onnx.registry import choose, operator

_SAME_NAME = (
    *("Abs", "Neg", "Not", "Ceil", "Floor", "Sqrt", "Exp", "Expm1", "Log1p", "Sigmoid"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    "Atanh",
)
_UNARY = {name: name.lower() for name in _SAME_NAME} | {"Round": "rint", "BitwiseNot": "not"}
_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": Expr.__add__,
    "Sub": Expr.__sub__,
    "Mul": Expr.__mul__,
    "Div": Expr.__truediv__,
    "Equal": Expr.eq,
    "Less": Expr.__lt__,
    "LessOrEqual": Expr.__le__,
    "Greater": Expr.__gt__,
    "GreaterOrEqual": Expr.__ge__,
    **dict.fromkeys(("And", "BitwiseAnd"), Expr.__and__),
    **dict.fromkeys(("Or", "BitwiseOr"), Expr.__or__),
    **dict.fromkeys(("Xor", "BitwiseXor"), Expr.__xor__),
}


def _unary(op: str) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        return ops.unary(op, x)

    return function


def _binary(combine: Callable[[Expr, Expr], Expr]) -> Callable[[Value, Value], Value]:
    def function(a: Value, b: Value) -> Value:
        return apply(combine, a, b)

    return function


for _name, _op in _UNARY.items():
    operator(_name)(_unary(_op))
for _name, _combine in _BINARY.items():
    operator(_name)(_binary(_combine))
operator("Sign")(ops.sign)


@operator("Erf")
def erf(x: Value) -> Value:
    return ops.cast(ops.unary("erf", x if x.dtype.is_float else ops.cast(x, F32)), x.dtype)


@operator("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@operator("Sum")
def add_all(first: Value, *others: Value) -> Value:
    return sum(others, first)


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))


@operator("Max")
def maximum(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.maximum, others, first)


@operator("Min")
def minimum(first: Value, *others: Value) -> Value:
    return functools.reduce(ops.minimum, others, first)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return ops.binary("rem", a, b) if fmod else a % b


@operator("Pow")
def power(x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        wide = x.dtype.wide
        exponent = ops.cast(y, wide)
        if exponent.is_constant:
            ops.data_of(exponent)  # Once folded, a square or a root is spelled as one.
        return ops.cast(ops.binary("pow", ops.cast(x, wide), exponent), x.dtype)
    if y.dtype.is_float:
        return ops.cast(ops.binary("pow", ops.cast(x, F64), ops.cast(y, F64)), x.dtype)
    return apply(_integer_power, x, y)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. Past its six lowest bits, an exponent overflows every base but 0, 1 and -1."""
    one = E.const(1, base.dtype)
    result, square = one, base
    for bit in range(6):
        result = result * E.select((exponent & (1 << bit)).ne(0), square, one)
        square = square * square
    vanishes = E.select(base.eq(0), exponent.ne(0), (exponent < 0) & (abs(base) > 1))
    return E.select(vanishes, 0, result)


@operator("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    op = choose("direction", direction, {"LEFT": "shl", "RIGHT": "shr"})

    def shift(a: Expr, count: Expr) -> Expr:
        bits = a.dtype.bits
        beyond = a >> (bits - 1) if op == "shr" and a.dtype.kind == "int" else E.const(0, a.dtype)
        return E.select((count >= 0) & (count < bits), E.binary(op, a, count), beyond)

    return apply(shift, x, y)


@operator("IsNaN")
def is_nan(x: Value) -> Value:
    return apply(E.is_nan, x)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if not x.dtype.is_float:
        raise ModelError(f"{x.dtype} has no infinity")
    signs = [1] * bool(detect_positive) + [-1] * bool(detect_negative)
    return apply(lambda a: sum((a.eq(sign * math.inf) for sign in signs), E.FALSE), x)


@operator("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@operator("Clip")
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return ops.clip(x, min, max)


@operator("Clip", since=11)
def clip(x: Value, low: Value | None, high: Value | None) -> Value:
    return ops.clip(x, *(None if end is None else ops.reshape(end, ()) for end in (low, high)))
