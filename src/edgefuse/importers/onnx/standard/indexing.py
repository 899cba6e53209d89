"""Gathers, scatters and masks by position."""

from __future__ import annotations

from collections.abc import Callable

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32, I64
from edgefuse.errors import ModelError
from edgefuse.graph import Value, apply, broadcast_shapes
from edgefuse.importers.expectations import shape_as, size_in
from edgefuse.importers.onnx.registry import choose, one_of, operator
from edgefuse.operators.indexing import ScatterKind

_REDUCTIONS: dict[str, ScatterKind] = {
    "none": "set",
    "add": "add",
    "mean": "add",
    "mul": "mul",
    "min": "min",
    "max": "max",
}


@operator("Gather")
def gather(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(data, indices, axis)


@operator("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take_along(data, indices, axis)


@operator("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if batch_dims < 0:
        raise ModelError(f"batch_dims is {batch_dims}")
    batch = broadcast_shapes(data.shape[:batch_dims], indices.shape[:batch_dims])
    data, indices = (ops.broadcast_to(x, (*batch, *x.shape[batch_dims:])) for x in (data, indices))
    return ops.gather_nd(data, indices, batch_dims=batch_dims)


def _scattered(
    scatter: Callable[[Value, Value, ScatterKind], Value],
    data: Value,
    updates: Value,
    reduction: str,
) -> Value:
    kind = choose("reduction", reduction, _REDUCTIONS)
    if reduction != "mean":
        return scatter(data, updates, kind)
    wide = data.dtype.wide if data.dtype.is_float or data.dtype.bits == 64 else I64
    totals = scatter(ops.cast(data, wide), ops.cast(updates, wide), kind)
    counts = scatter(ops.full(data.shape, 1, wide), ops.full(updates.shape, 1, wide), kind)
    return ops.cast(totals / counts if wide.is_float else totals // counts, data.dtype)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    def scatter(x: Value, values: Value, kind: ScatterKind) -> Value:
        return ops.scatter_along(x, indices, values, axis, kind)

    return _scattered(scatter, data, updates, reduction)


@operator("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    def scatter(x: Value, values: Value, kind: ScatterKind) -> Value:
        return ops.scatter_nd(x, indices, values, kind)

    return _scattered(scatter, data, updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    one_of("mode", mode, "linear", "circular")
    axis = ops.axis_of(axis, cache.ndim)
    room, length = cache.shape[axis], update.shape[ops.axis_of(axis, update.ndim)]
    fits = E.shapes_agree(update.shape, ops.with_axis(cache.shape, axis, length))
    if not (axis and fits and E.at_most(length, room)):
        raise ModelError(f"cannot write {update} into {cache} along axis {axis}")
    if starts is None:
        return ops.concat([update, ops.narrow(cache, axis, length, room - length)], axis)
    if mode == "linear":
        ops.check((starts < 0) | (starts > room - length), "the update does not fit the cache")
    return ops.scatter(
        cache,
        update,
        [ops.reshape(starts, (cache.shape[0], *[1] * (cache.ndim - 1)))],
        lambda at, start: (*at[:axis], (start[0] + at[axis]) % room, *at[axis + 1 :]),
        unique=True,
    )


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int) -> Value:
    classes = size_in(ops.cast(depth, I64))
    axis = ops.axis_of(axis, indices.ndim + 1)
    index = ops.expand_dims(ops.cast(indices, I64), [axis])
    if opset >= 11:
        index = ops.where(index < 0, index + classes, index)
    off, on = ops.unstack(ops.reshape(values, [2]), 0)
    every = ops.iota(ops.with_axis(index.shape, axis, classes), axis, I64)
    return ops.where(ops.equal(index, every), on, off)


@operator("Trilu")
def trilu(x: Value, k: Value | None, *, upper: int = 1) -> Value:
    rows, columns = shape_as(x, "... rows columns")[-2:]
    diagonal = ops.generate((rows, columns), lambda row, column: (column - row).cast(I64))
    offset = 0 if k is None else ops.reshape(k, ())
    return ops.where(
        diagonal >= offset if upper else diagonal <= offset, x, ops.full((), 0, x.dtype)
    )


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("batch_axis and time_axis must be 0 and 1, in either order")
    shape_as(x, "time batch ..." if batch_axis else "batch time ...")
    ops.check((lengths < 0) | (lengths > x.shape[time_axis]), "a sequence length is out of range")
    line = ops.with_axis((1,) * x.ndim, batch_axis, x.shape[batch_axis])
    source = apply(
        lambda step, length: E.select(step < length, length - 1 - step, step),
        ops.iota(x.shape, time_axis, I32),
        ops.reshape(ops.cast(lengths, I32), line),
    )
    return ops.gather(
        x, x.shape, [source], lambda at, n: (*at[:time_axis], n[0], *at[time_axis + 1 :])
    )
