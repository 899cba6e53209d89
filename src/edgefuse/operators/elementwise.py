"""Elementwise operators and activations. Arithmetic and comparisons are operators of `Value`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from edgefuse import expr as E
from edgefuse.dtypes import DType
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Like, Value, apply, emit
from edgefuse.graph import primitives as P


def unary(op: str, x: Value) -> Value:
    """One of `expr.scalar.UNARY`: exp, log, sqrt, tanh, erf, sigmoid, floor, sin and so on."""
    return apply(lambda a: E.unary(op, a), x)


def binary(op: str, x: Like, y: Like) -> Value:
    """One of `expr.scalar.BINARY`: min, max, pow, rem, atan2 and so on."""
    return apply(lambda a, b: E.binary(op, a, b), x, y)


def cast(x: Value, dtype: DType) -> Value:
    return apply(lambda a: a.cast(dtype), x, widen=False)


def widened(x: Value) -> Value:
    """`x` in the type that it is computed in: float32 for float16, for one."""
    return cast(x, x.dtype.wide)


def bitcast(x: Value, dtype: DType) -> Value:
    if x.dtype.itemsize != dtype.itemsize:
        raise ModelError(f"cannot reinterpret {x.dtype} as {dtype}: their sizes differ")
    return apply(lambda a: E.bitcast(a, dtype), x, widen=False)


def generate(shape: Sequence[Dim], function: Callable[..., Expr]) -> Value:
    """The tensor whose element is `function` of its coordinates."""
    element = function(*P.axes_of(tuple(shape)))
    return emit(P.Map(element), [], shape, element.dtype)


def full(shape: Sequence[Dim], value: Dim | float, dtype: DType) -> Value:
    return generate(shape, lambda *_: E.as_expr(value, dtype))


def iota(shape: Sequence[Dim], axis: int, dtype: DType) -> Value:
    """The coordinate along `axis`, shaped to broadcast against `shape`."""
    axis %= len(shape)
    line = [size if n == axis else 1 for n, size in enumerate(shape)]
    return generate(line, lambda *index: index[axis].cast(dtype))


def where(condition: Value, x: Like, y: Like) -> Value:
    return apply(E.select, condition, x, y, widen=False)


def equal(x: Like, y: Like) -> Value:
    return apply(lambda a, b: a.eq(b), x, y)


def minimum(x: Like, y: Like) -> Value:
    return binary("min", x, y)


def maximum(x: Like, y: Like) -> Value:
    return binary("max", x, y)


def clip(x: Value, low: Like | None, high: Like | None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def relu(x: Value) -> Value:
    return maximum(x, 0)


def leaky_relu(x: Value, slope: Like) -> Value:
    return apply(lambda a, k: E.select(a < 0, a * k, a), x, slope)


def elu(x: Value, alpha: float = 1.0) -> Value:
    return apply(lambda a: E.select(a < 0, E.unary("expm1", a) * alpha, a), x)


def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return apply(lambda a: E.clamp(a * alpha + beta, 0, 1), x)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


def softplus(x: Value) -> Value:
    return apply(lambda a: E.maximum(a, 0) + E.unary("log1p", E.unary("exp", -abs(a))), x)


def gelu(x: Value, *, approximate: bool = False) -> Value:
    def exact(a: Expr) -> Expr:
        return a * 0.5 * (E.unary("erf", a * math.sqrt(0.5)) + 1)

    def by_tanh(a: Expr) -> Expr:
        # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative u.
        return a * E.unary("sigmoid", (a + a * a * a * 0.044715) * math.sqrt(8 / math.pi))

    return apply(by_tanh if approximate else exact, x)


def sign(x: Value) -> Value:
    return apply(
        lambda a: E.select(E.is_nan(a), a, (a > 0).cast(a.dtype) - (a < 0).cast(a.dtype)), x
    )
