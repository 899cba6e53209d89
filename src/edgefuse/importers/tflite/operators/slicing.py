"""Slices. A start that depends on data stays on the device, so a loop can hold the slice."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, current_trace
from edgefuse.importers.expectations import paired, positive, size_in
from edgefuse.importers.tflite.registry import Options, operator, stablehlo_options
from edgefuse.importers.tflite.tracer import Node

_STRIDED_SLICE = Options(
    "StridedSliceOptions",
    32,
    "begin_mask:i32 end_mask:i32 ellipsis_mask:i32 new_axis_mask:i32 shrink_axis_mask:i32 "
    "offset:bool",
)


def _scalars(vector: Value, count: Dim) -> list[Value]:
    if vector.shape != (count,):
        raise ModelError(f"it needs a vector of {count} indices, not {vector}")
    return ops.unstack(vector, 0)


def _run_from(x: Value, axis: int, start: Value, count: Dim, step: int = 1) -> Value:
    """`count` elements along `axis` from a start that is data. All must be inside the axis."""
    places = ops.iota([count], 0, start.dtype) * step + start
    return ops.take(x, places, axis, negative="error")


@operator("SLICE")
def slice_(node: Node, x: Value, begin: Value, sizes: Value) -> Value:
    pairs = paired("its starts and sizes", _scalars(begin, x.ndim), ops.sizes_of(sizes))
    for axis, (start, size) in enumerate(pairs):
        if not ops.is_known(start) and size >= 0:
            x = _run_from(x, axis, start, size)
            continue
        first = size_in(start)
        stop = E.choose(size, "eq", -1, x.shape[axis], first + size)
        if not all(map(E.at_most, (0, first, stop), (first, stop, x.shape[axis]))):
            raise ModelError(f"{size} elements from {first} do not fit an axis of {x.shape[axis]}")
        x = ops.narrow(x, axis, first, stop - first)
    return x


@operator("STRIDED_SLICE", _STRIDED_SLICE)
def strided_slice(node: Node, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    options, steps = node.options, [int(step) for step in ops.sizes_of(strides)]
    starts, stops = _scalars(begin, len(steps)), _scalars(end, len(steps))
    axis = 0
    for n, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        whole_start, whole_stop = options.begin_mask >> n & 1, options.end_mask >> n & 1
        if options.ellipsis_mask >> n & 1:
            later = sum(not options.new_axis_mask >> k & 1 for k in range(n + 1, len(steps)))
            axis = max(axis, x.ndim - later)
            continue
        if options.new_axis_mask >> n & 1:
            x = ops.expand_dims(x, [axis])
        elif options.shrink_axis_mask >> n & 1:
            x = ops.take(x, ops.full((), 0, I32) if whole_start else start, axis)
            continue
        elif options.offset and not whole_stop:
            x = _by_length(x, axis, None if whole_start else start, size_in(stop), step)
        elif step == 1 and not (whole_start or whole_stop) and _moves_in_a_loop(start, stop):
            x = ops.sliding_slice(x, ops.axis_of(axis, x.ndim), start, stop)
        else:
            bounds = None if whole_start else size_in(start), None if whole_stop else size_in(stop)
            x = ops.slice_axis(x, axis, *bounds, step)
        axis += 1
    return x


def _moves_in_a_loop(*bounds: Value) -> bool:
    return not current_trace().can_read_sizes and not all(map(ops.is_known, bounds))


def _by_length(x: Value, axis: int, start: Value | None, length: Dim, step: int) -> Value:
    """A slice whose end is given as a distance from its start."""
    extent = x.shape[ops.axis_of(axis, x.ndim)]
    positive("the magnitude of a stride", abs(step))
    if start is None:
        start = ops.full((), 0 if step > 0 else extent - 1, I32)
    count = E.larger(E.ceil_div(length if step > 0 else -length, abs(step)), 0)
    return _run_from(x, axis, ops.where(start < 0, start + extent, start), count, step)


def _clamped_starts(x: Value, sizes: E.Shape, starts: Sequence[Value]) -> list[Value]:
    """Starts moved, where need be, so that a block of `sizes` lies inside `x`."""
    if len(sizes) != x.ndim or not all(map(E.at_most, sizes, x.shape)):
        raise ModelError(f"a block of shape {sizes} does not fit shape {x.shape}")
    return [
        ops.clip(ops.reshape(start, ()), 0, extent - size)
        for start, size, extent in paired("its starts, sizes and axes", starts, sizes, x.shape)
    ]


@operator("STABLEHLO_DYNAMIC_UPDATE_SLICE")
def update_block(node: Node, x: Value, update: Value, *starts: Value) -> Value:
    return ops.scatter(
        x,
        update,
        _clamped_starts(x, update.shape, starts),
        lambda at, first: [n + start for n, start in zip(at, first, strict=True)],
        unique=True,
    )


@operator("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(node: Node, x: Value, update: Value, begin: Value) -> Value:
    return update_block(node, x, update, *_scalars(begin, x.ndim))


@operator(
    "STABLEHLO_DYNAMIC_SLICE",
    stablehlo_options("DynamicSlice", 9, "slice_sizes:[i64]"),
)
def dynamic_slice(node: Node, x: Value, *starts: Value) -> Value:
    sizes = tuple(node.options.slice_sizes.tolist())
    for axis, start in enumerate(_clamped_starts(x, sizes, starts)):
        if not E.same(sizes[axis], x.shape[axis]):
            places = ops.iota([sizes[axis]], 0, start.dtype) + start
            x = ops.take(x, places, axis, negative="clamp")
    return x


@operator(
    "STABLEHLO_SLICE",
    stablehlo_options("Slice", 3, "start_indices:[i64] limit_indices:[i64] strides:[i64]"),
)
def static_slice(node: Node, x: Value) -> Value:
    bounds = node.options.start_indices, node.options.limit_indices, node.options.strides
    parts = paired("its starts, limits and strides", *(bound.tolist() for bound in bounds))
    return ops.strided_slice(x, [slice(*part) for part in parts])
