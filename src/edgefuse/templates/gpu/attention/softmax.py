"""A softmax over keys that arrive a few at a time, and the merging of several such.

Before, all the scores of a row must be known:

    y = sum(exp(s - max(s)) * v) / sum(exp(s - max(s)))

After, a row keeps the *peak* of its scores so far, and its sums shrink whenever the peak rises:

    for a few keys:
        higher = max(peak, s); shrink = exp(peak - higher); peak = higher
        weight = weight * shrink + sum(exp(s - peak))
        total = total * shrink + sum(exp(s - peak) * v)
    y = total / weight
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder
from edgefuse.templates.attention import LOWEST_PEAK
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.attention.tiles import record_words
from edgefuse.templates.gpu.grid import unrolled
from edgefuse.templates.gpu.operands import join

Combine = Callable[[Expr, Expr], Expr]
NOTHING = E.const(0, F32)
_MOST_DOUBLINGS = 8


@dataclass(frozen=True)
class Partial:
    """What some of the keys give for one row."""

    peak: Expr
    weight: Expr
    total: Expr
    """A vector of the row's columns."""


def higher(a: Expr, b: Expr) -> Expr:
    """It may drop a NaN, which reaches the result through its own weight anyway."""
    return ir.quick("fmax", a, b)


def lanes_of(x: Expr) -> list[Expr]:
    return [ir.shuffle(x, [n]) for n in range(x.lanes)]


def fold(combine: Combine, x: Expr) -> Expr:
    """All the lanes, in two runs that do not wait for each other."""
    lanes = lanes_of(x)
    return reduce(combine, [reduce(combine, run) for run in (lanes[::2], lanes[1::2]) if run])


def across_lanes(
    builder: Builder, combine: Combine, values: list[Expr], near: int, far: int
) -> list[Expr]:
    """Over the work-items that lie `near` apart in each run of `far`, within a subgroup."""
    values = [builder.let("own", x) for x in values]
    while near < far:
        others = [instructions.exchange(builder, x, near) for x in values]
        pairs = zip(values, others, strict=True)
        values, near = [builder.let("both", combine(*pair)) for pair in pairs], 2 * near
    return values


@dataclass(frozen=True)
class Softmax:
    context: KernelContext
    gain: float
    """A positive factor that every score has yet to be multiplied by."""

    def power(self, score: Expr, peak: Expr) -> Expr:
        return ir.quick("exp2", (score - peak) * (self.gain * math.log2(math.e)))

    def is_far_below(self, peak: Expr, score: Expr) -> Expr:
        """Whether the score's weight would be too large for a half. Until it is, a row can keep its
        old peak, and its sums need not shrink."""
        return (score - peak) * (self.gain * math.log2(math.e)) > _MOST_DOUBLINGS

    def merge(self, count: int, part: Callable[[Expr], Partial]) -> Partial:
        """Always in the same order, so that the result never varies."""
        builder = self.context.builder
        peak = builder.register("peak", LOWEST_PEAK)
        with unrolled(self.context, "part", count) as n:
            builder.assign(peak, higher(peak, part(n).peak))
        weight = builder.register("weight", NOTHING)
        total = builder.register("total", NOTHING, part(E.ZERO).total.lanes)
        with unrolled(self.context, "part", count) as n:
            other = part(n)
            shrink = builder.let("shrink", self.power(other.peak, peak))
            builder.assign(weight, E.fma(other.weight, shrink, weight))
            builder.assign(total, E.fma(other.total, shrink, total))
        return Partial(peak, weight, total)

    def merge_lanes(self, part: Partial, near: int, far: int) -> Partial:
        """Those of the work-items that `across_lanes` reaches."""
        builder = self.context.builder
        if near == far:
            return part
        (peak,) = across_lanes(builder, higher, [part.peak], near, far)
        shrink = builder.let("shrink", self.power(part.peak, peak))
        terms = lanes_of(join([part.weight, part.total]) * shrink)
        weight, *total = across_lanes(builder, Expr.__add__, terms, near, far)
        return Partial(peak, weight, join(total))


@dataclass(frozen=True)
class Records:
    """Partials in memory. Each is a row's columns, and then its peak and its weight."""

    buffer: ir.Buffer
    columns: int

    def _statistics(self, number: Expr) -> Expr:
        return (number + 1) * record_words(self.columns) - 4 + E.lane(2)

    def read(self, number: Expr, columns: Expr) -> Partial:
        peak, weight = lanes_of(ir.load(self.buffer, self._statistics(number)))
        total = ir.load(self.buffer, number * record_words(self.columns) + columns)
        return Partial(peak, weight, total)

    def write(self, context: KernelContext, number: Expr, columns: Expr, partial: Partial) -> None:
        builder = context.builder
        builder.store(self.buffer, number * record_words(self.columns) + columns, partial.total)
        with builder.when((columns - E.lane(columns.lanes)).eq(0)):
            both = ir.shuffle(partial.peak, [0, 1], partial.weight)
            builder.store(self.buffer, self._statistics(number), both)
