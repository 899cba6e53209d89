"""Conversions of the types that hardware lacks, in integer arithmetic on their bits.

They give what `ml_dtypes` gives, whose description of each format they are driven by.
"""

from __future__ import annotations

import math

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, I8, I32, U8, DType, unsigned
from edgefuse.expr import Expr


def bits_of(value: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(value).astype(dtype.numpy).view(unsigned(dtype.itemsize).numpy))


class _Format:
    def __init__(self, dtype: DType) -> None:
        import ml_dtypes

        info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        self.mantissa, self.least = int(info.nmant), int(info.minexp)
        self.is_signed = bool(info.min < 0)
        self.bias = (1 if self.is_signed else 0) - self.least
        self.sign = 1 << (dtype.bits - self.is_signed)
        self.largest = bits_of(float(info.max), dtype)
        self.overflow, self.nan = bits_of(math.inf, dtype), bits_of(math.nan, dtype)
        self.has_infinity = math.isinf(E.const(math.inf, dtype).value)
        self.has_negative_zero = bits_of(-0.0, dtype) == self.sign


def decode(bits: Expr, dtype: DType) -> Expr:
    """The stored bits of a narrow type, as its wide type."""
    if not dtype.is_float:
        spare = 8 - dtype.bits
        return ((bits << spare).cast(I8) if dtype.kind == "int" else bits << spare) >> spare
    form, code = _Format(dtype), bits.cast(I32)
    if form.bias == 127 and form.is_signed:
        return E.bitcast(code << (23 - form.mantissa), F32)
    size = code & (form.sign - 1)
    value = E.bitcast((size << (23 - form.mantissa)) + ((127 - form.bias) << 23), F32)
    if form.is_signed:
        subnormal = size.cast(F32) * 2.0 ** (form.least - form.mantissa)
        value = E.select(size < (1 << form.mantissa), subnormal, value)
    else:
        value = E.select(size.eq(0), 2.0**form.least, value)
    value = E.select(size > form.largest, math.nan, value)
    if form.has_infinity:
        value = E.select(size.eq(form.overflow), math.inf, value)
    if form.is_signed and not form.has_negative_zero:
        value = E.select(code.eq(form.sign), math.nan, value)
    return E.select((code & form.sign).ne(0), -value, value)


def encode(x: Expr, dtype: DType) -> Expr:
    """The bits that store `x` as a narrow type, rounded to nearest even."""
    if not dtype.is_float:
        return x.cast(I32).cast(U8) & ((1 << dtype.bits) - 1)
    form, x = _Format(dtype), x.cast(F32)
    bits, dropped = E.bitcast(abs(x), I32), 23 - form.mantissa
    odd = (bits >> dropped) & 1 if form.mantissa else 1
    code = ((bits + ((1 << (dropped - 1)) - 1) + odd) >> dropped) - (
        (127 - form.bias) << form.mantissa
    )
    if form.bias != 127:
        steps = E.unary(
            "rint", E.minimum(abs(x), 2.0**form.least) * 2.0 ** (form.mantissa - form.least)
        )
        code = E.select(abs(x) < 2.0**form.least, steps.cast(I32), code)
    code = E.select(code > form.largest, form.overflow, code)
    negative = E.bitcast(x, I32) < 0
    if not form.is_signed:
        code = E.select(x > 0, E.select(x < 1.5 * 2.0**form.least, 0, code), form.nan)
    else:
        code = E.select(
            negative if form.has_negative_zero else negative & code.ne(0), code | form.sign, code
        )
    return E.select(E.is_nan(x), form.nan, code).cast(unsigned(dtype.itemsize))
