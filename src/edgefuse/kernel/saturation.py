"""A clamp that ends in a narrow integer, as NEON's saturating narrows. No bit changes.

Before, every four lanes take each step in 32 bits:

    int8(min(max(rescale(sum) - 128, -128), 127))

After, narrowing does the clamp, and what is left of the work takes eight or sixteen lanes at once:

    saturate(saturate(rescale(sum), int16), uint8) - 128
"""

from __future__ import annotations

import math

from edgefuse import expr as E
from edgefuse.dtypes import I16, I32, U8, U16, DType
from edgefuse.expr import Expr
from edgefuse.kernel import byte_sums, ir, rescaling


def narrow(cast: Expr) -> Expr | None:
    """What replaces the cast of an int32 vector, if that is clamped to fit."""
    x, low, high, offset = _as_clamp(cast.args[0])
    dtype, lanes = cast.dtype, cast.lanes
    if not (
        dtype.lowest <= low + offset <= high + offset <= dtype.highest
        and I16.lowest <= min(low, offset) <= max(high, offset) <= I16.highest
    ):
        return None
    low, high = int(low), int(high)
    if dtype.bits == 16:
        y = E.clamp(_in_16_bits(x, low, high, U16 if low >= 0 else I16), low, high) + offset
    elif (total := _sum_of_bytes(x, offset, low + offset, high + offset)) is not None:
        y = E.clamp(_saturated(total, dtype), low + offset, high + offset)
    elif low >= 0 and high <= U8.highest:
        y = E.clamp(_saturated(_in_16_bits(x, low, high), U8), low, high) + offset
    else:
        moved = _in_16_bits(x, low, high)
        if offset:
            term = E.const(offset, I16)
            moved = ir.by_registers(lambda a: E.make("saturating_add", I16, (a, term)), 8, moved)
        y = E.clamp(_saturated(moved, dtype), low + offset, high + offset)
    if lanes * dtype.itemsize == 4:  # LLVM would hold four bytes as four halves.
        y = ir.shuffle(E.bitcast(y, I32), [0])
    return ir.shuffle(E.bitcast(y, dtype), range(lanes))


def _in_16_bits(x: Expr, low: int, high: int, dtype: DType = I16) -> Expr:
    """`x` if that is from `low` to `high`, and otherwise a number that is clamped alike."""
    if x.op != "rescale":
        return _saturated(x, dtype)
    total, multiplier, shift = x.args
    # Where the clamp starts at zero, how a negative sum is rounded makes no difference.
    product = rescaling.high_product(total, multiplier, shift, x.attr, negatives=low < 0)
    if product is None:
        return _saturated(x, dtype)
    # Narrowing can drop bits at no cost, if it is as many in every lane. The one that decides the
    # rounding must stay, and the rest of the shift then takes eight lanes at once.
    count, spare = shift - 31, 15 - max(-low, high).bit_length()
    dropped = max(count.hi - spare, 0)
    if count.is_const or spare < 1 or dropped > min(max(count.lo - 1, 0), 16):
        return _saturated(rescaling.rounding_shift(product, count), dtype)
    short = ir.shuffle(_saturated(product >> dropped, I16), range(product.lanes))
    result = rescaling.rounding_shift(short, count - dropped)
    return result if dtype is I16 else E.maximum(result, 0).cast(dtype)


def _sum_of_bytes(x: Expr, offset: int, low: int, high: int) -> Expr | None:
    """`x + offset` in int16, or what is clamped alike, if `byte_sums` has a form for it."""
    pair = byte_sums.operands(x) if x.op == "rescale" else None
    if pair is None or len(pair) != 2 or pair[0] is pair[1]:
        return None
    if (line := byte_sums.as_line(x, pair, offset, low, high)) is None:
        return None
    parts = [_as_clamp(operand) for operand in pair]
    offsets = sum(factor * part[3] for factor, part in zip(line.factors, parts, strict=True))
    total = E.const(line.constant + offsets, I32)
    for factor, (value, least, most, _) in zip(line.factors, parts, strict=True):
        total += E.clamp(value, max(least, I32.lowest), min(most, I32.highest)) * factor
    return (total >> 16).cast(I16) >> line.shift - 16


def _saturated(x: Expr, dtype: DType) -> Expr:
    """In a type of half the width. Lanes are added up to a whole register."""
    lanes = 16 // x.dtype.itemsize
    return ir.by_registers(lambda part: E.make("saturate", dtype, (part,)), lanes, x)


def _as_clamp(x: Expr) -> tuple[Expr, float, float, int]:
    """`x` as `clamp(value, low, high) + offset`."""
    low, high, offset = -math.inf, math.inf, 0
    while x.op in ("add", "sub", "min", "max") and x.args[1].is_const:
        inner, number = x.args[0], x.args[1].value
        if x.op in ("add", "sub"):
            if _reach(inner) + abs(number) > I32.highest:
                break
            number = number if x.op == "add" else -number
            low, high, offset = low - number, high - number, offset + number
        elif x.op == "min" and number >= low:
            high = min(high, number)
        elif x.op == "max" and number <= high:
            low = max(low, number)
        else:
            break
        x = inner
    return x, low, high, offset


def _reach(x: Expr) -> int:
    """A bound of the magnitude."""
    if x.op == "rescale" and x.args[2].lo > 0:
        return (_reach(x.args[0]) * int(x.args[1].hi) >> int(x.args[2].lo)) + 2
    return int(max(-x.lo, x.hi))
