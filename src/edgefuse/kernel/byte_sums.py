"""The quantized sum of two 8-bit tensors, as two multiplications. No bit changes.

Before, each operand is rescaled and so is their sum, with two roundings each time:

    rescale(rescale(a << 20) + rescale(b << 20))

After, there is one rounding:

    (a * A + b * B + C) >> 22

There are only 65,536 pairs of operands. Constants near the true scales are tried on all of them,
and some usually give every answer. If none do, the sum stays as it is.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.expr import Expr
from edgefuse.expr.evaluate import evaluate
from edgefuse.expr.node import remembered

_NUDGES = (0, -1, 1, -2, 2)
_FRACTIONS = range(24, 16, -1)
"""Bits below the point. With more than 16, the low halves of the words can be dropped first."""


class Line(NamedTuple):
    """`(factors[0] * a + factors[1] * b + constant) >> shift`."""

    factors: tuple[int, ...]
    constant: int
    shift: int


def operands(x: Expr) -> list[Expr] | None:
    """The parts of `x` that have at most 256 values, if it only scales those and adds them."""
    if x.is_const:
        return []
    if 0 < x.hi - x.lo < 256:
        return [x]
    if x.op in ("shl", "rescale") and all(arg.is_const for arg in x.args[1:]):
        return operands(x.args[0])
    if x.op in ("add", "sub"):
        left, right = map(operands, x.args)
        return None if left is None or right is None else left + right
    return None


def as_line(x: Expr, pair: list[Expr], offset: int, low: int, high: int) -> Line | None:
    """What equals the rescale `x` plus `offset`, once both are clamped from `low` to `high`."""
    names = tuple(E.var(f"byte{n}", I32, bounds=(a.lo, a.hi)) for n, a in enumerate(pair))
    return _fit(E.substitute(x, dict(zip(pair, names, strict=True))), names, offset, low, high)


@remembered
def _fit(x: Expr, names: tuple[Expr, ...], offset: int, low: int, high: int) -> Line | None:
    a, b = np.ix_(*(np.arange(name.lo, name.hi + 1) for name in names))
    values = dict(zip(names, (a, b), strict=True))
    total, wanted = (evaluate(part, values).astype(np.int64) for part in (x.args[0], x))
    wanted += offset
    shift = next((n for n in _FRACTIONS if abs(wanted).max() + 2 << n <= I32.highest), None)
    if shift is None:
        return None
    scale = x.args[1].value * 2.0 ** (shift - x.args[2].value)
    rises = total[-1, 0] - total[0, 0], total[0, -1] - total[0, 0]
    slopes = [round(scale * rise / (n - 1)) for rise, n in zip(rises, total.shape, strict=True)]
    least = np.where(wanted > low, np.minimum(wanted, high) << shift, I32.lowest)
    most = np.where(wanted < high, (np.maximum(wanted, low) + 1 << shift) - 1, I32.highest)
    for nudges in itertools.product(_NUDGES, repeat=2):
        factors = tuple(slope + nudge for slope, nudge in zip(slopes, nudges, strict=True))
        products = a * factors[0] + b * factors[1]
        if (constant := int((least - products).max())) <= (most - products).min():
            return Line(factors, constant, shift)
    return None
