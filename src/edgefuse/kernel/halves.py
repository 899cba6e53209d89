"""Elementwise work whose result is held as a half, done in halves where that needs no conversion.

Before, a convolution's half sums are widened, and a conversion takes the time of two products:

    float16(min(max(float32(sum) + float32(residual), 0), 6))

After:

    min(max(sum + residual, 0), 6)

Each step is then rounded to a half, as it would be if it were a tensor in memory.
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F16, F32
from edgefuse.expr import Expr
from edgefuse.expr.scalar import rebuild

RANGE = (-65504, 65504)
"""The bounds of a float32 value that may be rounded to a half."""
_LEAST = 2.0**-14
"""The least half that has all its digits."""
_OPERATIONS = frozenset({"add", "sub", "mul", "fma", "neg", "abs", "min", "max", "select"})
_TESTS = frozenset({"lt", "le", "eq", "not"})


def roundable(x: Expr) -> Expr:
    """Says that the float32 `x` is no more exact, and no larger, than a half."""
    return x.cast(F32) if x.dtype is F16 else E.make("within", F32, (x,), RANGE, bounds=RANGE)


def narrowed(x: Expr) -> Expr:
    """The float `x` as a half."""
    if x.dtype is F16:
        return x
    halves: dict[Expr, Expr] = {}
    for part in E.postorder([x]):
        if (half := _in_halves(part, halves)) is not None:
            halves[part] = half
    if x in halves:
        return halves[x]
    if x.op in ("min", "max") and x.args[1].is_const:  # Rounding keeps the order of numbers.
        return E.binary(x.op, narrowed(x.args[0]), x.args[1].cast(F16))
    return x.cast(F16)


def _in_halves(x: Expr, known: dict[Expr, Expr]) -> Expr | None:
    if x.dtype is BOOL:
        is_of_halves = x.op in _TESTS and all(arg in known for arg in x.args)
        return rebuild(x, tuple(known[arg] for arg in x.args)) if is_of_halves else x
    if x.dtype is not F32:
        return None
    if x.op == "cast" and x.args[0].dtype is F16:
        return x.args[0]
    if x.op in _OPERATIONS:
        whole = all(arg in known for arg in x.args)
        return rebuild(x, tuple(known[arg] for arg in x.args)) if whole else None
    is_tiny = x.is_const and 0 < abs(x.value) < _LEAST
    return x.cast(F16) if RANGE[0] <= x.lo <= x.hi <= RANGE[1] and not is_tiny else None
