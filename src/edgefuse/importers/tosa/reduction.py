"""Reductions along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.graph import Value, apply
from edgefuse.graph.primitives import ReduceKind
from edgefuse.importers.tosa.registry import (
    ARITHMETIC,
    FLOATS,
    INTEGERS,
    SMALL_FLOATS,
    forms,
    operator,
)
from edgefuse.importers.tosa.rules import require_axis


def with_nan_mode(
    reducer: Callable[[ReduceKind, Value], Value], kind: ReduceKind, x: Value, nan_mode: str
) -> Value:
    """`reducer(kind, x)`. If NaN is ignored, it is the result only where there is nothing else."""
    if nan_mode != "IGNORE" or not x.dtype.is_float:
        return reducer(kind, x)
    wide = ops.cast(x, x.dtype.wide)
    missing = apply(E.is_nan, wide)
    best = reducer(kind, ops.where(missing, E.identity(kind, wide.dtype).value, wide))
    empty = reducer("min", ops.cast(missing, wide.dtype)) > 0
    return ops.cast(ops.where(empty, math.nan, best), x.dtype)


def _reduce(kind: ReduceKind, x: Value, *, axis: int) -> Value:
    require_axis(axis, x)
    return ops.reduce(kind, x, [axis])


def _extreme(kind: ReduceKind, x: Value, *, axis: int, nan_mode: str) -> Value:
    return with_nan_mode(partial(_reduce, axis=axis), kind, x, nan_mode)


operator("REDUCE_ALL", forms("BOOL -> BOOL"))(partial(_reduce, "min"))
operator("REDUCE_ANY", forms("BOOL -> BOOL"))(partial(_reduce, "max"))
operator("REDUCE_PRODUCT", forms("T -> T", T=FLOATS))(partial(_reduce, "mul"))
operator("REDUCE_SUM", forms("T -> T", T=ARITHMETIC))(partial(_reduce, "add"))
operator("REDUCE_MAX", forms("T -> T", T=(*INTEGERS, *FLOATS)))(partial(_extreme, "max"))
operator("REDUCE_MIN", forms("T -> T", T=(*INTEGERS, *FLOATS)))(partial(_extreme, "min"))


@operator("ARGMAX", forms("T -> INT32", T=("INT8", "INT16", *FLOATS, *SMALL_FLOATS)))
def argmax(x: Value, *, axis: int, nan_mode: str) -> Value:
    require_axis(axis, x)
    if nan_mode == "IGNORE" and x.dtype.is_float:
        best = _extreme("max", x, axis=axis, nan_mode=nan_mode)
        x = ops.cast(ops.equal(x, best), I32)
    return ops.arg_extreme("max", x, axis, keepdims=False, dtype=I32)
