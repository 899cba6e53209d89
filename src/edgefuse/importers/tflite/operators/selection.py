"""Choosing between tensors, and reading one type's bytes as another."""

from __future__ import annotations

from edgefuse import operators as ops
from edgefuse.dtypes import DType, unsigned
from edgefuse.graph import Value
from edgefuse.importers.tflite.operators.stablehlo import NUMBERS
from edgefuse.importers.tflite.registry import operator
from edgefuse.importers.tflite.tracer import Node


@operator("SELECT_V2")
@operator("STABLEHLO_SELECT")
def select_broadcast(node: Node, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@operator("SELECT")
def select(node: Node, condition: Value, x: Value, y: Value) -> Value:
    """A vector of conditions picks whole rows, along the first axis."""
    return ops.where(ops.expand_dims(condition, range(condition.ndim, x.ndim)), x, y)


@operator("BITCAST", types=NUMBERS)
def bitcast(node: Node, x: Value) -> Value:
    return reinterpret(x, node.output.dtype)


def reinterpret(x: Value, target: DType) -> Value:
    """A wide element is a last axis of narrow ones, least significant first."""
    source = x.dtype
    wide = unsigned(max(source.itemsize, target.itemsize))
    bits = ops.cast(ops.bitcast(x, unsigned(source.itemsize)), wide)
    if source.itemsize > target.itemsize:
        shifts = ops.iota([source.itemsize // target.itemsize], 0, wide) * target.bits
        bits = ops.cast(ops.expand_dims(bits, [-1]) >> shifts, unsigned(target.itemsize))
    elif source.itemsize < target.itemsize:
        bits = ops.reshape(bits, (*x.shape[:-1], target.itemsize // source.itemsize))
        pieces = [piece << n * source.bits for n, piece in enumerate(ops.unstack(bits, -1))]
        bits = sum(pieces[1:], pieces[0])
    return ops.bitcast(bits, target)
