"""Quantization, as arithmetic in the graph."""

from __future__ import annotations

from typing import Literal

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32, DType
from edgefuse.graph import Like, Value, apply, as_value
from edgefuse.operators.elementwise import cast, clip, unary, widened


def rescale(x: Value, multiplier: Like, shift: Like, *, double: bool) -> Value:
    """int32 `x * multiplier / 2**shift`, rounded as `expr.rescale` says."""
    factors = as_value(multiplier, I32), as_value(shift, I32)
    return apply(lambda a, m, s: E.rescale(a, m, s, double=double), x, *factors)


def saturate(x: Value, dtype: DType) -> Value:
    """`x`, whose values are whole numbers, clamped to an integer type of under 32 bits."""
    return cast(clip(x, dtype.lowest, dtype.highest), dtype)


def quantize(
    scaled: Value, zero_point: Like, dtype: DType, *, ties: Literal["even", "away"]
) -> Value:
    """Rounds floats that are already divided by the scale, adds the zero point and saturates."""
    whole = unary("rint" if ties == "even" else "round", widened(scaled))
    return saturate(whole + cast(as_value(zero_point), whole.dtype), dtype)


def dequantize(x: Value, scale: Like, zero_point: Like = 0) -> Value:
    """`float32(x - zero_point) * scale`. Both broadcast against `x`."""
    return cast(cast(x, I32) - cast(as_value(zero_point), I32), F32) * scale
