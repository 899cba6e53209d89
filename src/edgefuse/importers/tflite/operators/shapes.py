"""Shapes as tensors, tensors made from shapes, and results whose shape depends on data."""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32, I64, Array
from edgefuse.errors import ModelError
from edgefuse.graph import Value, broadcast_shapes, constant
from edgefuse.importers.tflite.registry import operator
from edgefuse.importers.tflite.tracer import Node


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
        (distance,), (step,) = ops.sizes_of(limit - start), ops.sizes_of(delta)
        count = E.ceil_div(distance if step > 0 else -distance, abs(step)) if step != 0 else -1
    if count < 0:
        raise ModelError("its step does not lead from its start to its limit")
    return ops.iota([count], 0, start.dtype) * delta + start


@operator("WHERE", note="a host step")
def where(node: Node, x: Value) -> tuple[Value, ...]:
    def positions(data: Array) -> list[Array]:
        return [np.ascontiguousarray(np.argwhere(data), np.int64)]

    return ops.host("WHERE", positions, [x], [((None, x.ndim), I64)])


@operator("UNIQUE", note="a host step")
def unique(node: Node, x: Value) -> tuple[Value, ...]:
    (length,), index_type = x.shape, node.operation.outputs[1].dtype

    def in_order_of_appearance(data: Array) -> list[Array]:
        _, firsts, sorted_places = np.unique(data, return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        return [data[firsts[order]], np.argsort(order)[sorted_places].astype(index_type.numpy)]

    results = [((None,), x.dtype), ((length,), index_type)]
    return ops.host("UNIQUE", in_order_of_appearance, [x], results)
