"""The most that a size can be, as a formula, when only a range is known for some of its symbols.

With `s1` from 0 to `limit`, `s0 - s1 // 2` is at most `s0`, and `4 * s0 * s1` at most
`4 * s0 * limit`. Memory that is reserved for the bounds serves every run.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from itertools import product

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, INDEX
from edgefuse.expr import Expr
from edgefuse.expr.scalar import rebuild

Range = tuple[Expr, Expr]
_EXTREME_AT_CORNERS = {
    "add", "sub", "neg", "mul", "product", "min", "max", "floor", "ceil", "trunc", "rint", "round",
}  # fmt: skip
_FAR = 1 << 62
"""An end from here on is no bound, and to compute with it could overflow."""


class Bounds:
    def __init__(self, ranges: Mapping[Expr, Range] | None = None) -> None:
        self.ranges = dict(ranges or {})
        """Of symbols, and of all that has been asked for. Add a symbol's before it is needed."""

    def most(self, root: Expr) -> Expr:
        for x in E.postorder([root], self.ranges):
            self.ranges[x] = self._range(x, [self.ranges[arg] for arg in x.args])
        return self.ranges[root][1]

    def _range(self, x: Expr, args: list[Range]) -> Range:
        if all(low is high is arg for (low, high), arg in zip(args, x.args, strict=True)):
            return x, x
        least, most = _stated(x)
        is_open = any(end.is_const and abs(end.value) >= _FAR for pair in args for end in pair)
        found = None if is_open or x.dtype is BOOL else _derived(x, args)
        if found is None:
            return least, most
        return E.maximum(found[0], least), E.minimum(found[1], most)


def _stated(x: Expr) -> Range:
    """The range that every expression carries."""
    ends = (max(x.lo, -_FAR), min(x.hi, _FAR)) if x.dtype is INDEX else (x.lo, x.hi)
    return E.const(ends[0], x.dtype), E.const(ends[1], x.dtype)


def _derived(x: Expr, args: list[Range]) -> Range | None:
    if x.op == "sum":
        ends = [pair if k > 0 else pair[::-1] for pair, k in zip(args, x.attr[0], strict=True)]
        lows, highs = zip(*ends, strict=True)
        return rebuild(x, lows), rebuild(x, highs)
    if x.op == "mod" and x.args[1].lo > 0:
        return E.const(0, x.dtype), args[1][1] - 1
    if x.op == "select":
        corners = [*args[1], *args[2]]
    elif _is_extreme_at_corners(x):
        corners = [rebuild(x, corner) for corner in product(*map(dict.fromkeys, args))]
    else:
        return None
    return reduce(E.minimum, corners), reduce(E.maximum, corners)


def _is_extreme_at_corners(x: Expr) -> bool:
    """Whether `x` only rises or only falls with each argument, while the others stay."""
    if x.op == "cast":
        source = x.args[0]
        never_wraps = x.dtype.lowest <= source.lo and source.hi <= x.dtype.highest
        return never_wraps or (source.dtype.is_float and x.dtype.bits == 64)
    if x.dtype.is_integer and x.dtype.bits < 64 and x.op not in ("min", "max"):
        return False
    if x.op in ("div", "floordiv"):
        return bool(x.args[1].lo > 0)
    return x.op in _EXTREME_AT_CORNERS
