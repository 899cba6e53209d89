"""`rescale` in plain integer operations. The forms differ in cost, never in a single bit."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import I32, I64, U64
from edgefuse.expr import Expr
from edgefuse.expr.node import remembered
from edgefuse.kernel import ir, short_rescaling
from edgefuse.target import Target


def clamp_first(x: Expr) -> Expr | None:
    """`max(rescale(a) + zero, zero)` as `rescale(max(a, 0)) + zero`, which rounds more cheaply."""
    inner, floor = x.args
    zero = 0
    if inner.op == "add" and inner.args[1].is_const:
        inner, zero = inner.args[0], inner.args[1].value
    if inner.op != "rescale" or not floor.is_const or floor.value < zero:
        return None
    total, multiplier, shift = inner.args
    if total.lo >= 0 or shift.lo < 32 or abs(zero) >= 1 << 30:
        return None
    scaled = E.rescale(E.maximum(total, 0), multiplier, shift, double=inner.attr)
    return E.maximum(_within(scaled, 0, 1 << 30), floor.value - zero) + zero


def _within(x: Expr, low: int, high: int) -> Expr:
    """`x`, which is known to be in this range."""
    return E.make("within", x.dtype, (x,), (low, high), bounds=(low, high))


def expand(x: Expr, multiplier: Expr, shift: Expr, double: bool, target: Target) -> Expr:
    if shift.is_const and multiplier.is_const and x.op == "shl" and x.args[1].is_const:
        # The operands of a quantized sum are scaled up first, and one is then exactly halved.
        scale, rest = divmod(multiplier.value << x.args[1].value, 1 << shift.value)
        if not rest and x.lo > I32.lowest and x.hi < I32.highest:
            return x.args[0] * int(scale)
    lanes = max(x.lanes, multiplier.lanes, shift.lanes)
    if target.has_feature("neon"):
        if (high := high_product(x, multiplier, shift, double)) is not None:
            return rounding_shift(high, shift - 31)
    elif target.has_feature("sse4.1") and lanes % 2 == 0 and shift.lo >= 32:
        return _high_halves(ir.splat(x, lanes), multiplier, shift, double)
    short = None if target.has_fast_int64 else short_rescaling.expand(x, multiplier, shift, double)
    if short is not None:
        return short
    count = shift.cast(I64)
    half = 1 << (count - 1)
    if double:
        nudge = E.select(x < 0, E.const(-(1 << 30), I32), 1 << 30)
        half += E.select(shift > 31, nudge, 0).cast(I64)
    return ((x.cast(I64) * multiplier.cast(I64) + half) >> count).cast(I32)


def high_product(
    x: Expr, multiplier: Expr, shift: Expr, double: bool, *, negatives: bool = True
) -> Expr | None:
    """For Arm, which has both as instructions: what a `rounding_shift` by `shift - 31` finishes.

    Without `negatives`, the result for a negative `x` is only sure not to be positive.
    """
    lanes = max(x.lanes, multiplier.lanes, shift.lanes)
    if lanes == 1 or shift.lo < 31 or (shift.lo == 31 < shift.hi and not double):
        return None

    def scaled(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
        rounds = double or shift.hi == 31
        high = E.make("doubling_multiply", I32, (ir.splat(x, 4), multiplier), rounds)
        if double and negatives and x.lo < 0 and shift.hi > 31:
            # A half goes down, in the lanes that are shifted.
            high += (x if shift.lo > 31 else x & (31 - shift)) >> 31
        return high

    return ir.shuffle(ir.by_registers(scaled, 4, x, multiplier, shift), range(lanes))


def rounding_shift(x: Expr, count: Expr) -> Expr:
    """The vector `x` over `2**count`, with halves rounded up."""
    if count.hi == 0:
        return x

    def shifted(*parts: Expr) -> Expr:
        return E.make("rounding_shift", x.dtype, parts)

    whole = ir.by_registers(shifted, 16 // x.dtype.itemsize, x, (0 - count).cast(x.dtype))
    return ir.shuffle(whole, range(x.lanes))


def _high_halves(x: Expr, multiplier: Expr, shift: Expr, double: bool) -> Expr:
    """x86 multiplies the even lanes into 64 bits; the odd ones are moved there for a second go."""
    lanes = x.lanes
    products = [_widened(x, odd) * _widened(multiplier, odd) for odd in (0, 1)]
    picks = [n // 2 * 2 + 1 + n % 2 * lanes for n in range(lanes)]
    if double and x.lo < 0:
        even, odd = (product + (1 << 30) for product in products)
        halves = E.bitcast(E.bitcast(even, U64) >> 31, I32), E.bitcast(odd << 1, I32)
        high = ir.shuffle(halves[0], [n + n % 2 * lanes for n in range(lanes)], halves[1])
        return ((high + (x >> 31)) >> (shift - 32)) + 1 >> 1
    rounding = _rounding(shift, double)
    even, odd = (E.bitcast(a + b, I32) for a, b in zip(products, rounding, strict=True))
    return ir.shuffle(even, picks, odd) >> (shift - 32)


@remembered
def _widened(x: Expr, odd: int) -> Expr:
    """The even or the odd lanes, in 64 bits."""
    if x.lanes == 1:
        return x.cast(I64)
    moved = ir.shuffle(x, [n | 1 for n in range(x.lanes)]) if odd else x
    return E.bitcast(moved, I64) << 32 >> 32


@remembered
def _rounding(shift: Expr, double: bool) -> tuple[Expr, ...]:
    """For even and odd lanes. It is known ahead of the sums, and so costs nothing to make."""
    return tuple((1 << (_widened(shift, odd) - 1)) + (double << 30) for odd in (0, 1))
