"""Conversions between element types."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, U8, DType, dtype_named
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.onnx.registry import choose, operator
from edgefuse.importers.onnx.tensors import element_type

_POWERS_OF_TWO = dtype_named("float8_e8m0fnu")
_MANTISSA_BITS = 23
_ROUNDING_BIAS = {"up": (1 << _MANTISSA_BITS) - 1, "nearest": 1 << (_MANTISSA_BITS - 1), "down": 0}


def convert(x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """With `saturate`, what is too large for an 8-bit float becomes its largest number."""
    if x.dtype is dtype:
        return x
    if dtype is _POWERS_OF_TWO:
        bias = choose("round_mode", round_mode, _ROUNDING_BIAS)
        return apply(lambda a: _power_of_two(a, bias, saturate), ops.cast(x, F32), widen=False)
    if saturate and dtype.is_float and dtype.bits == 8:
        import ml_dtypes

        largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        x = ops.clip(ops.cast(x, x.dtype.wide if x.dtype.is_float else F32), -largest, largest)
    if x.dtype.is_float and dtype.is_integer and dtype.is_narrow:
        # The standard leaves the result open for a number out of range; its reference gives 0.
        x = ops.where((x > dtype.lowest - 1) & (x < dtype.highest + 1), x, 0)
    return ops.cast(x, dtype)


def _power_of_two(x: Expr, bias: int, saturate: int) -> Expr:
    """The type is a float32's exponent alone, and 255 is its NaN."""
    bits = E.bitcast(x, I32) & 0x7FFFFFFF
    exponent = (E.minimum(bits, 0xFF << _MANTISSA_BITS) + bias) >> _MANTISSA_BITS
    code = E.select(E.is_nan(x), 255, E.minimum(exponent, 254 if saturate else 255))
    return E.bitcast(code.cast(U8), _POWERS_OF_TWO)


@operator("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, element_type(to), saturate, round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, like.dtype, saturate, round_mode)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    return ops.bitcast(x, element_type(to))
