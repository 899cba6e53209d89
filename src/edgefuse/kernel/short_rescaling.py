"""`rescale` for GPUs on which 64-bit products are slow. Its results are the same to the bit.

Each form finds `high`, which is `x * multiplier / 2**31` as a whole number, and then shifts it.
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32, U32
from edgefuse.expr import Expr

_EXACT_HIGH = 1 << 21
"""Below this, the four roundings on the way to `high` in float32 add up to less than a half."""
_UNITS = E.const(1.5 * 2**23, F32)
"""Added to a small float, it leaves the nearest integer in the low bits."""


def saturated(x: Expr) -> Expr | None:
    """`clamp(rescale(...) + zero, low, high)`, with one integer multiplication.

    That gives the product's low 32 bits. Floats estimate the rest, which is a whole number, well
    enough to round to it wherever the clamp does not decide the result.
    """
    if not (x.op == "min" and x.args[0].op == "max"):
        return None
    (inner, least), most, zero = x.args[0].args, x.args[1], 0
    if inner.op == "add" and inner.args[1].is_const:
        inner, zero = inner.args[0], inner.args[1].value
    if not (inner.op == "rescale" and least.is_const and most.is_const):
        return None
    total, multiplier, shift = inner.args
    double = inner.attr or shift.hi == 31
    reach = max(abs(least.value - zero), abs(most.value - zero), abs(zero)) + 1
    if shift.lo < 32 - double or shift.hi > 62 or reach << (shift.hi - 31) > _EXACT_HIGH:
        return None
    # Taken as signed, the low bits round the rest to nearest. Unsigned, they round it down.
    low = E.bitcast(total * (multiplier + multiplier), I32 if double else U32)
    estimate = E.fma(total.cast(F32), multiplier.cast(F32) * 2.0**-31, low.cast(F32) * -(2.0**-32))
    high = E.unary("rint", estimate)
    # A last bit in the power of two takes halves away from zero.
    scale = E.bitcast(((127 + 31 - shift) << 23) + int(double), F32)
    bits = E.bitcast(E.fma(high if double else high + 0.5, scale, _UNITS + zero), I32)
    origin = E.bitcast(_UNITS, I32)
    return E.clamp(bits, origin + least, origin + most) - origin


def low_byte(x: Expr) -> Expr | None:
    """A cast of what `saturated` gives to a byte, for which its last subtraction does nothing."""
    whole = x.args[0]
    is_last = whole.op == "sub" and whole.args[1] is E.bitcast(_UNITS, I32)
    return whole.args[0].cast(x.dtype) if is_last else None


def expand(x: Expr, multiplier: Expr, shift: Expr, double: bool) -> Expr | None:
    """Any `rescale` by less than one."""
    if shift.lo < 31 or (shift.lo == 31 < shift.hi and not double):
        return None
    high = _high(x, multiplier, rounds=double or shift.hi == 31)
    nudged = high + (x >> 31) if double and x.lo < 0 else high
    return E.select(shift > 31, (nudged >> (shift - 32)) + 1 >> 1, high)


def _high(x: Expr, multiplier: Expr, *, rounds: bool) -> Expr:
    is_whole = x.lo > I32.lowest and x.hi < I32.highest
    if x.op == "shl" and is_whole and x.args[1].is_const and 0 < x.args[1].value < 31:
        # An operand of a quantized sum is a few bits, moved up. It needs two short products.
        short, cut = x.args[0], 31 - int(x.args[1].value)
        if max(-short.lo, short.hi) << cut < 1 << 30:
            rest = short * (multiplier & ((1 << cut) - 1)) + (rounds << (cut - 1))
            return short * (multiplier >> cut) + (rest >> cut)
    upper, lower = E.make("mul_hi", I32, (x, multiplier)), E.bitcast(x * multiplier, U32)
    return upper + upper + E.bitcast(((lower >> 30) + int(rounds)) >> 1, I32)
