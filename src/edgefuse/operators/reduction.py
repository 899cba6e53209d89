"""Reductions, and the operators built around them.

Softmax and the norms are plain compositions: fusion makes one kernel of any run of reductions over
the same rows, so they fuse alike however a file spells them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from edgefuse import expr as E
from edgefuse.dtypes import I32, I64, DType
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, apply, emit
from edgefuse.graph import primitives as P
from edgefuse.operators.elementwise import cast, equal, full, iota, unary, where, widened
from edgefuse.operators.movement import (
    axes_in,
    axis_of,
    flip,
    move_axis,
    narrow,
    pad,
    squeeze,
    with_axis,
)

Axes = Iterable[Dim] | None


def _reduced(x: Value, axes: Axes) -> tuple[int, ...]:
    return axes_in(range(x.ndim) if axes is None else axes, x.ndim)


def reduce(kind: P.ReduceKind, x: Value, axes: Axes = None, *, keepdims: bool = True) -> Value:
    """Over every axis by default. On bool, `max` is any and `min` is all."""
    gone = _reduced(x, axes)
    shape = [1 if axis in gone else size for axis, size in enumerate(x.shape)]
    wide = x.dtype.wide
    if E.is_empty(x.shape):
        x = full(shape, E.identity(kind, wide).value, x.dtype)
    elif not all(E.same(x.shape[axis], 1) for axis in gone):
        x = cast(emit(P.Reduce(kind, gone), [cast(x, wide)], shape, wide), x.dtype)
    return x if keepdims else squeeze(x, gone)


def mean(x: Value, axes: Axes = None, *, keepdims: bool = True) -> Value:
    gone = _reduced(x, axes)
    total = reduce("add", widened(x), gone)
    result = cast(total / E.volume(x.shape[axis] for axis in gone), x.dtype)
    return result if keepdims else squeeze(result, gone)


def arg_extreme(
    kind: P.ReduceKind,
    x: Value,
    axis: int,
    *,
    last: bool = False,
    keepdims: bool = True,
    dtype: DType = I64,
) -> Value:
    """Where the `max` or `min` is: the first such place, or the `last`. A NaN wins."""
    extent = x.shape[axis_of(axis, x.ndim)]
    others = E.volume(with_axis(x.shape, axis_of(axis, x.ndim), 1))
    if not E.either((1, "le", extent), (others, "eq", 0)):
        raise ModelError(f"an empty axis has no {kind}imum")
    miss = E.as_expr(0 if last else extent - 1, I32)  # Some place always hits, and beats it.
    places = apply(
        lambda a, best, n: E.select(a.eq(best) | E.is_nan(a), n, miss),
        *(x, reduce(kind, x, [axis]), iota(x.shape, axis, I32)),
    )
    result = cast(reduce("max" if last else "min", places, [axis]), dtype)
    return result if keepdims else squeeze(result, [axis])


def softmax(x: Value, axis: int = -1) -> Value:
    wide = widened(x)
    powers = unary("exp", wide - reduce("max", wide, [axis]))
    return cast(powers * (1 / reduce("add", powers, [axis])), x.dtype)


def log_of_sum(terms: Value, axes: Sequence[int]) -> Value:
    """The largest term of a softmax is 1. Kept apart, it cannot swallow the small ones."""
    is_one = equal(terms, 1)
    ones = reduce("add", cast(is_one, terms.dtype), axes)
    rest = reduce("add", where(is_one, 0, terms), axes)
    return where(ones > 0, unary("log1p", ones - 1 + rest), unary("log", rest))


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = apply(lambda a: E.select(abs(a) < math.inf, a, 0), reduce("max", x, axes))
    return log_of_sum(unary("exp", x - peak), axes) + peak


def log_softmax(x: Value, axis: int = -1) -> Value:
    wide = widened(x)
    shifted = wide - reduce("max", wide, [axis])
    return cast(shifted - log_of_sum(unary("exp", shifted), [axis]), x.dtype)


def normalize(x: Value, axes: Axes, epsilon: float, *, center: bool = True) -> Value:
    """Layer, instance and group norm without their scale and bias; RMS norm if not `center`."""
    gone, wide = _reduced(x, axes), widened(x)
    if center:
        wide = wide - mean(wide, gone)
    return cast(wide * (1 / unary("sqrt", mean(wide * wide, gone) + epsilon)), x.dtype)


def scan(
    kind: P.ReduceKind, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Cumulative sums and products."""
    axis = axis_of(axis, x.ndim)
    if E.is_empty(x.shape):
        return x
    wide = cast(flip(x, [axis]) if reverse else x, x.dtype.wide)
    if exclusive:
        lead = [(int(n == axis), 0) for n in range(x.ndim)]
        wide = narrow(pad(wide, lead, E.identity(kind, wide.dtype).value), axis, 0, x.shape[axis])
    result = cast(emit(P.Scan(kind, axis), [wide], x.shape, wide.dtype), x.dtype)
    return flip(result, [axis]) if reverse else result


def argsort(x: Value, axis: int, *, descending: bool, count: Dim | None = None) -> Value:
    """The int32 positions of the first `count` elements in a stable sort."""
    rows = move_axis(widened(x), axis, -1)
    count = rows.shape[-1] if count is None else count
    if not (E.at_most(0, count) and E.at_most(count, rows.shape[-1])):
        raise ModelError(f"cannot take {count} of {rows.shape[-1]} elements")
    return move_axis(emit(P.Sort(descending), [rows], (*rows.shape[:-1], count), I32), -1, axis)
