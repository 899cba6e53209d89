"""Shapes as tensors, tensors made from shapes, and results whose shape depends on data."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.errors import ModelError
from edgefuse.graph import Value, broadcast_shapes, constant
from edgefuse.importers.expectations import exactly, shape_as
from edgefuse.importers.tflite.registry import operator
from edgefuse.importers.tflite.tracer import Node
from edgefuse.operators import selection


@operator("SHAPE")
def shape(node: Node, x: Value) -> Value:
    return ops.from_sizes(x.shape, node.output.dtype)


@operator("RANK")
def rank(node: Node, x: Value) -> Value:
    return constant(x.ndim, I32)


@operator("BROADCAST_ARGS", types="int32 int64")
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    return ops.from_sizes(broadcast_shapes(*(tuple(ops.sizes_of(x)) for x in (a, b))), a.dtype)


@operator("FILL")
def fill(node: Node, shape: Value, element: Value) -> Value:
    return ops.broadcast_to(ops.reshape(element, ()), ops.sizes_of(shape))


@operator("ZEROS_LIKE")
def zeros_like(node: Node, x: Value) -> Value:
    return ops.full(x.shape, 0, x.dtype)


@operator("RANGE", types="float32 int32 int64")
def range_(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (ops.reshape(x, ()) for x in (start, limit, delta))
    if start.dtype.is_float:
        (count,) = ops.sizes_of(ops.cast(ops.unary("ceil", (limit - start) / delta), I32))
    else:
        count = ops.steps_between(start, limit, delta)
    if not E.at_most(0, count):
        raise ModelError("its step does not lead from its start to its limit")
    return ops.iota([count], 0, start.dtype) * delta + start


@operator("WHERE")
def where(node: Node, x: Value) -> Value:
    return selection.coordinates(selection.true_positions(x), x.shape, 1)


@operator("UNIQUE")
def unique(node: Node, x: Value) -> tuple[Value, Value]:
    (length,) = shape_as(x, "length")
    index_type = exactly(2, node.operation.outputs, "outputs")[1].dtype
    found = selection.unique(ops.reshape(x, (length, 1)), ascending=False)
    return ops.take(x, found.first, 0, negative="clamp"), ops.cast(found.inverse, index_type)
