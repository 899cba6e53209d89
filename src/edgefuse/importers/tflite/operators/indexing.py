"""Gathers, scatters and sorts. An index outside its axis fails the run, as it does in LiteRT."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, F64, I32
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, constant
from edgefuse.graph import primitives as P
from edgefuse.importers.expectations import exactly, shape_as, size_in
from edgefuse.importers.tflite.registry import Options, operator
from edgefuse.importers.tflite.tracer import Node


@operator("GATHER", Options("GatherOptions", 23, "axis:i32 batch_dims:i32"))
def gather(node: Node, x: Value, index: Value) -> Value:
    shared = node.options.batch_dims
    shared += index.ndim if shared < 0 else 0
    return ops.take(x, index, node.options.axis, batch_dims=shared, negative="error")


@operator("GATHER_ND")
def gather_nd(node: Node, x: Value, index: Value) -> Value:
    return ops.gather_nd(x, index, negative="error")


@operator("SCATTER_ND")
def scatter_nd(node: Node, index: Value, updates: Value, shape: Value) -> Value:
    zeros = ops.full(ops.sizes_of(shape), 0, updates.dtype)
    return ops.scatter_nd(zeros, index, updates, "add", negative="error")


@operator("SPARSE_TO_DENSE")
def sparse_to_dense(node: Node, index: Value, shape: Value, values: Value, default: Value) -> Value:
    dense = ops.broadcast_to(ops.reshape(default, ()), ops.sizes_of(shape))
    index = index if index.ndim == 2 else ops.reshape(index, (index.size, 1))
    updates = ops.broadcast_to(values, index.shape[:1])
    return ops.scatter_nd(dense, index, updates, negative="error")


@operator("ONE_HOT", Options("OneHotOptions", 61, "axis:i32"))
def one_hot(node: Node, index: Value, depth: Value, on: Value, off: Value) -> Value:
    axis, count = node.options.axis, size_in(depth)
    index = ops.expand_dims(index, [axis])
    labels = ops.iota([count] * index.ndim, axis, index.dtype)
    return ops.where(ops.equal(index, labels), ops.reshape(on, ()), ops.reshape(off, ()))


@operator("TOPK_V2")
def top_k(node: Node, x: Value, k: Value) -> tuple[Value, Value]:
    count = size_in(k)
    places = ops.argsort(x, -1, descending=True, count=count)
    values = ops.take_along(x, places, -1, negative="clamp")
    return values, ops.cast(places, exactly(2, node.operation.outputs, "outputs")[1].dtype)


@operator("REVERSE_SEQUENCE", Options("ReverseSequenceOptions", 87, "seq_dim:i32 batch_dim:i32"))
def reverse_sequence(node: Node, x: Value, lengths: Value) -> Value:
    time, batch = (ops.axis_of(n, x.ndim) for n in (node.options.seq_dim, node.options.batch_dim))
    if time == batch or not E.shapes_agree(lengths.shape, [x.shape[batch]]):
        raise ModelError(f"lengths {lengths} along axis {batch} do not fit shape {x.shape}")
    ops.check(lengths > x.shape[time], "a sequence is longer than its axis")

    def locate(at: P.Index, length: Sequence[Expr]) -> list[Expr]:
        mirrored = E.select(at[time] < length[0], length[0] - 1 - at[time], at[time])
        return [*at[:time], mirrored, *at[time + 1 :]]

    aligned = ops.reshape(lengths, (x.shape[batch], *[1] * (x.ndim - 1 - batch)))
    return ops.gather(x, x.shape, [aligned], locate)


def _on_diagonal(rows: Dim, columns: Dim) -> Value:
    return ops.generate((rows, columns), lambda row, column: row.eq(column))


@operator("MATRIX_DIAG")
def matrix_diag(node: Node, diagonal: Value) -> Value:
    size = shape_as(diagonal, "... length")[-1]
    return ops.where(_on_diagonal(size, size), ops.expand_dims(diagonal, [-2]), 0)


@operator("MATRIX_SET_DIAG")
def matrix_set_diag(node: Node, x: Value, diagonal: Value) -> Value:
    *batch, rows, columns = shape_as(x, "... rows columns")
    diagonal = ops.reshape(diagonal, (*batch, 1, E.smaller(rows, columns)))
    line = ops.pad(diagonal, [*[(0, 0)] * (x.ndim - 1), (0, columns - diagonal.shape[-1])])
    return ops.where(_on_diagonal(rows, columns), line, x)


@operator(
    "BUCKETIZE",
    Options("BucketizeOptions", 115, "boundaries:[f32]"),
    types="float32 float64 int32 int64",
)
def bucketize(node: Node, x: Value) -> Value:
    real = F64 if x.dtype is F64 else F32
    below = ops.expand_dims(ops.cast(x, real), [-1]) < constant(node.options.boundaries, real)
    return ops.reduce("add", ops.cast(~below, I32), [-1], keepdims=False)


def reduce_segments(kind: P.ReduceKind, x: Value, segments: Value, count: Dim) -> Value:
    """Reduces the parts of `x` into `count` segments, and drops those with a negative one."""
    if not E.shapes_agree(x.shape[: segments.ndim], segments.shape):
        raise ModelError(f"segments of shape {segments.shape} do not fit shape {x.shape}")
    ops.check(segments >= count, "a segment's number is past the last segment")
    # LiteRT leaves the extreme finite float in an empty segment, where a reduction has infinity.
    largest = float(np.finfo(np.float32).max)
    start = min(max(E.identity(kind, x.dtype).value, -largest), largest)
    empty = ops.full((count + 1, *x.shape[segments.ndim :]), start, x.dtype)
    places = ops.expand_dims(ops.where(segments < 0, count, segments), [-1])
    return ops.slice_axis(ops.scatter_nd(empty, places, x, kind, negative="clamp"), 0, 0, count)


@operator("SEGMENT_SUM", types="float32 int32")
def segment_sum(node: Node, x: Value, segments: Value) -> Value:
    shape_as(segments, "rows")
    (count,) = ops.sizes_of(ops.slice_axis(segments, 0, -1, None) + 1) or [0]
    return reduce_segments("add", x, segments, count)


def _unsorted_segments(
    kind: P.ReduceKind, node: Node, x: Value, segments: Value, count: Value
) -> Value:
    number = size_in(count)
    return reduce_segments(kind, x, segments, number)


_SEGMENT_KINDS: dict[str, P.ReduceKind] = {"SUM": "add", "PROD": "mul", "MIN": "min", "MAX": "max"}
for _name, _kind in _SEGMENT_KINDS.items():
    operator(f"UNSORTED_SEGMENT_{_name}", types="float32 int32")(partial(_unsorted_segments, _kind))
