"""Runs of scalar operations that one TOSA operator does: a bias, a clamp, a whole RESCALE.

Accelerators look for these forms, and for 48-bit sums there is no other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgefuse.dtypes import I8, I16, I32, I64, Array
from edgefuse.exporters.tosa import steps as S
from edgefuse.exporters.tosa.steps import Ref
from edgefuse.exporters.tosa.storage import fits
from edgefuse.expr import Expr
from edgefuse.importers.tosa.records import DTYPES, encode

Lower = Callable[[Expr], Ref]
_CONVOLUTIONS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D")


@dataclass(frozen=True)
class _Clamped:
    """`clamp(base + offset, low, high)`."""

    base: Expr
    offset: int = 0
    low: float = -math.inf
    high: float = math.inf


def _peeled(x: Expr) -> _Clamped:
    """An integer, apart from the constants that are added to it and that bound it."""
    offset, low, high = 0, -math.inf, math.inf
    while True:
        number = x.args[1].value if len(x.args) == 2 and x.args[1].is_const else None
        if x.op == "sum" and x.attr[0] == (1,):
            offset += x.attr[1]
        elif x.op in ("add", "sub") and number is not None and x.dtype.bits >= 32:
            offset += number if x.op == "add" else -number
        elif x.op == "max" and number is not None:
            low = min(max(low, number + offset), high)
        elif x.op == "min" and number is not None:
            high = max(min(high, number + offset), low)
        elif not (x.op == "cast" and x.args[0].dtype.is_integer and fits(x.args[0], x.dtype)):
            return _Clamped(x, offset, low, high)
        x = x.args[0]


def _clamp(x: Ref, low: float, high: float) -> Ref:
    dtype = DTYPES[x.type]
    if low <= dtype.lowest and high >= dtype.highest:
        return x
    ends = (encode(np.clip(end, dtype.lowest, dtype.highest), x.type) for end in (low, high))
    return S.step(
        "CLAMP", [x], x.type, x.shape, min_val=next(ends), max_val=next(ends), nan_mode="PROPAGATE"
    )


def narrowed(x: Expr, type: str, lower: Lower) -> Ref | None:
    """`x` in INT8 or INT16, if it can get there with no arithmetic in INT32."""
    parts = _peeled(x)
    base = lower(parts.base)
    if base.type == type and not parts.offset:
        return _clamp(base, parts.low, parts.high)
    rescale = S.before_reshape(base).made_by("RESCALE")
    zero_points = range(-128, 128) if type == "INT8" else (0,)
    if not rescale or base.type != "INT32" or parts.offset not in zero_points:
        return None
    inputs = [*rescale.inputs[:4], S.single(parts.offset, type)]
    result = S.step("RESCALE", inputs, type, inputs[0].shape, **rescale.attributes)
    return S.reshape(_clamp(result, parts.low, parts.high), base.shape)


def is_whole(x: Expr) -> bool:
    """Whether a float is plainly a whole number."""
    while x.op in ("add", "min", "max") and x.args[1].is_const and x.args[1].value.is_integer():
        x = x.args[0]
    return x.op in ("floor", "ceil", "trunc", "rint", "round")


def _per_channel(x: Ref, *factors: Ref) -> list[Array] | None:
    """Constants that vary at most along the last axis of `x`, as vectors of one length."""
    arrays = [factor.data for factor in factors if factor.data is not None]
    if len(arrays) < len(factors):
        return None
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if math.prod(shape) != 1 and (math.prod(shape), shape[-1]) != x.shape[-1:] * 2:
        return None
    return [np.broadcast_to(array, shape).reshape(-1) for array in arrays]


def _biased(node: Expr, lower: Lower) -> Ref | None:
    for total, bias in (map(lower, order) for order in (node.args, node.args[::-1])):
        conv = S.before_reshape(total, same_channels=True).made_by(*_CONVOLUTIONS)
        vectors = _per_channel(total, bias)
        room = 1 << (47 if total.type == "INT48" else 31)
        if node.dtype is I64 and max(-node.lo, node.hi) >= room:
            return None
        if conv and vectors and not np.any(conv.inputs[2].data):
            inputs = [*conv.inputs[:2], S.constant(vectors[0], total.type), *conv.inputs[3:]]
            shape = conv.outputs[0].shape
            return S.reshape(
                S.step(conv.operator, inputs, total.type, shape, **conv.attributes), total.shape
            )
    return None


def _float_clamp(node: Expr, lower: Lower) -> Ref | None:
    x, bound = node.args
    if not bound.is_const or math.isnan(bound.value):
        return None
    if node.op == "max":
        return _clamp(lower(x), bound.value, math.inf)
    if x.op == "max" and x.args[1].is_const and x.args[1].value <= bound.value:
        return _clamp(lower(x.args[0]), x.args[1].value, bound.value)
    return _clamp(lower(x), -math.inf, bound.value)


def _rescale(node: Expr, lower: Lower) -> Ref | None:
    x, multiplier, shift = node.args
    ref = lower(x)
    factors = _per_channel(ref, lower(multiplier), lower(shift))
    if not factors:
        return None
    shifts = np.where(factors[0] == 0, 62, factors[1])
    least = int(shifts.min())
    # RESCALE leaves its result undefined unless the input is under half of the divisor.
    if least < 2 or x.lo < -(1 << (least - 1)) or x.hi >= 1 << (least - 1):
        return None
    parts, x_zero = _peeled(x), 0
    plain = (parts.low, parts.high) == (-math.inf, math.inf)
    if plain and lower(parts.base).type == "INT8" and I8.lowest <= -parts.offset <= I8.highest:
        ref, x_zero = lower(parts.base), -parts.offset
    return S.rescale(
        S.convert(ref, "INT32") if ref.type == "INT48" else ref,
        S.constant(factors[0], "INT32"),
        S.constant(shifts, "INT8"),
        double=node.attr and int(shifts.max()) > 31,
        x_zero=x_zero,
    )


def _rounded_product(x: Expr, lower: Lower) -> tuple[Expr, Ref] | None:
    """The product and the count, if `x` is an int64 product shifted right with rounding."""
    if x.op != "shr" or x.args[0].op != "add":
        return None
    inner, half, count = x.args[0].args[0], lower(x.args[0].args[1]).data, lower(x.args[1]).data
    if half is None or count is None or (count < 1).any() or (half != 1 << (count - 1)).any():
        return None
    if inner.op == "shr" and (earlier := lower(inner.args[1]).data) is not None:
        inner, count = inner.args[0], count + earlier
    return (inner, S.constant(count, "INT8")) if inner.op == "mul" else None


def _wide_rescale(node: Expr, lower: Lower) -> Ref | None:
    found = _rounded_product(node.args[0], lower)
    if found is None:
        return None
    (a, b), count = found[0].args, found[1]
    assert count.data is not None
    factors = _per_channel(lower(a), lower(b), count)
    if factors and b.lo >= 0 and fits(b, I16) and 2 <= count.data.min() <= count.data.max() <= 62:
        return S.rescale(lower(a), S.constant(factors[0], "INT16"), S.constant(factors[1], "INT8"))
    if fits(a) and fits(b) and count.data.size == 1 and count.data.max() <= 63:
        operands = [S.convert(lower(x), "INT32") for x in (a, b)]
        return S.elementwise("MUL", operands, "INT32", S.reshape(count, (1,)))
    return None


def match(node: Expr, lower: Lower) -> Ref | None:
    """`node` by one of the patterns, if it ends one."""
    if node.op == "add":
        return _biased(node, lower)
    if node.op in ("min", "max") and node.dtype.is_float and node.dtype.bits <= 32:
        return _float_clamp(node, lower)
    if node.op == "rescale":
        return _rescale(node, lower)
    if node.op == "cast" and node.dtype is I32 and node.args[0].dtype is I64:
        return _wide_rescale(node, lower)
    return None
