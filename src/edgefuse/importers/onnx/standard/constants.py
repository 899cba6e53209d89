"""Operators that make a tensor from attributes and sizes."""

from __future__ import annotations

import math

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, I64, Array, dtype_of
from edgefuse.errors import ModelError
from edgefuse.graph import Value, apply, constant
from edgefuse.graph import primitives as P
from edgefuse.importers.expectations import number_in, shape_as
from edgefuse.importers.onnx.registry import Floats, Ints, operator
from edgefuse.importers.onnx.tensors import element_type


@operator("Constant")
def literal(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    forms = [
        *((data, None) for data in (value, sparse_value)),
        *((data, F32) for data in (value_float, value_floats)),
        *((data, I64) for data in (value_int, value_ints)),
    ]
    given = [constant(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise ModelError(f"it must have one value, not {len(given)}")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = np.float32(0) if value is None else value
    if fill.size != 1:
        raise ModelError(f"its value must be one number, not shape {fill.shape}")
    return ops.full(ops.sizes_of(shape), fill.item(), dtype_of(fill.dtype))


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.from_sizes(x.shape[start:end])


@operator("Size")
def size_of(x: Value) -> Value:
    return ops.reshape(ops.from_sizes([x.size]), ())


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = shape_as(x, "rows columns")
    wanted = x.dtype if dtype is None else element_type(dtype)
    return ops.generate((rows, columns), lambda row, column: (column - row).eq(k).cast(wanted))


def _whole(x: Value) -> Value | None:
    """One number as an int64, if it is known to have no fraction."""
    source = x
    while isinstance(source.op, P.Reshape):
        source = source.inputs[0]
    if isinstance(source.op, P.Map) and len(source.inputs) == 1:
        (before,) = source.inputs
        if source.op.expr is P.operand(0, before.dtype).cast(F32) and before.dtype.is_integer:
            x = before
    if x.dtype.is_float and not (x.is_constant and _is_small_integer(number_in(x))):
        return None
    return ops.reshape(ops.cast(x, I64), ())


def _is_small_integer(number: float) -> bool:
    return float(number).is_integer() and abs(number) <= I32.highest


@operator("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    # Exporters count to a size in floats too. Counted in integers, the size stays the same symbol.
    whole = [x for x in map(_whole, (start, limit, delta)) if x is not None]
    start, limit, delta = (ops.reshape(ops.cast(x, dtype.wide), ()) for x in (start, limit, delta))
    if len(whole) == 3:
        count = ops.steps_between(*whole)
    else:
        steps = apply(lambda a, b, step: E.unary("ceil", (b - a) / step), start, limit, delta)
        if steps.is_constant and not math.isfinite(ops.data_of(steps)):
            raise ModelError("the range has no end")
        (count,) = ops.sizes_of(ops.cast(steps, I64))
    count = E.larger(count, 0)
    return ops.cast(ops.iota([count], 0, start.dtype) * delta + start, dtype)
