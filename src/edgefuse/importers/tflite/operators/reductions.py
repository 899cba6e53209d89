"""Reductions, their positions, and running sums."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32, I64
from edgefuse.errors import ModelError
from edgefuse.graph import Value, apply
from edgefuse.graph.primitives import ReduceKind
from edgefuse.importers.expectations import positive
from edgefuse.importers.tflite.quantization import (
    Multiplier,
    centered,
    requantize,
    rescale,
    saturate,
    scale_ratio,
)
from edgefuse.importers.tflite.registry import FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.tracer import Node

_REDUCER = Options("ReducerOptions", 27, "keep_dims:bool")
_NUMBERS = f"{FLOAT_OR_QUANTIZED} int32 int64"


def _axes(x: Value, axes: Value) -> tuple[int, ...]:
    return ops.axes_in(ops.sizes_of(axes), x.ndim) if x.ndim else ()


def _reduce(node: Node, kind: ReduceKind, x: Value, axes: Value) -> Value:
    return ops.reduce(kind, x, _axes(x, axes), keepdims=node.options.keep_dims)


def _count(x: Value, axes: Value) -> E.Dim:
    return E.volume(x.shape[axis] for axis in _axes(x, axes))


@operator("SUM", _REDUCER, types=_NUMBERS)
def reduce_sum(node: Node, x: Value, axes: Value) -> Value:
    if not node.input(0).holds_steps:
        return _reduce(node, "add", x, axes)
    total = _reduce(node, "add", centered(x, node.input(0)), axes)
    return requantize(total, scale_ratio(node.input(0), node.output), node.output)


@operator("MEAN", _REDUCER, types=_NUMBERS)
def mean(node: Node, x: Value, axes: Value) -> Value:
    if x.dtype.is_float:
        return ops.mean(x, _axes(x, axes), keepdims=node.options.keep_dims)
    if not node.input(0).holds_steps:
        return ops.cast(_reduce(node, "add", ops.cast(x, I64), axes) / _count(x, axes), x.dtype)
    # LiteRT folds the division into the multiplier, and truncates that.
    count = E.as_expr(E.larger(_count(x, axes), 1), I64)
    ratio = Multiplier.of(scale_ratio(node.input(0), node.output))
    extra = E.minimum(63 - E.unary("clz", count), 31 + ratio.exponent.item())
    mantissa, shift = (ratio.mantissa.item() << extra) / count, 31 - ratio.exponent.item() + extra
    total = _reduce(node, "add", centered(x, node.input(0)), axes)
    steps = apply(lambda a: E.rescale(a, mantissa, shift, double=True), total)
    return saturate(steps + node.output.zero_point, node.output)


@operator("REDUCE_PROD", _REDUCER, types="float32 int8 int16 int32 int64")
def reduce_product(node: Node, x: Value, axes: Value) -> Value:
    if not node.input(0).holds_steps:
        return _reduce(node, "mul", x, axes)
    source, output, gone = node.input(0), node.output, _axes(x, axes)
    count, kept = int(_count(x, axes)), [axis for axis in range(x.ndim) if axis not in gone]
    factors = ops.transpose(centered(x, source), [*gone, *kept])
    factors = ops.reshape(factors, [count, *(x.shape[axis] for axis in kept)])
    # Every step takes its share of the rescaling, so that the running product stays in range.
    real = float(source.scale) / float(output.scale) ** (
        1 / positive("the number of factors", count)
    )

    def step(n: Value, running: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        factor = ops.take(factors, n + 1, 0, negative="clamp")
        return [rescale(ops.cast(running[0], I64) * ops.cast(factor, I64), real)], []

    first = ops.squeeze(ops.slice_axis(factors, 0, 0, 1), [0])
    (product,), _ = ops.loop(step, [first], count=count - 1)
    result = requantize(ops.cast(product, I64), real, output)
    return ops.expand_dims(result, gone) if node.options.keep_dims else result


@operator("REDUCE_MAX", _REDUCER, types=_NUMBERS)
@operator("REDUCE_ANY", _REDUCER, types="bool")
def reduce_max(node: Node, x: Value, axes: Value) -> Value:
    return _reduce(node, "max", x, axes)


@operator("REDUCE_MIN", _REDUCER, types=_NUMBERS)
@operator("REDUCE_ALL", _REDUCER, types="bool")
def reduce_min(node: Node, x: Value, axes: Value) -> Value:
    return _reduce(node, "min", x, axes)


def _one_axis(axis: Value) -> int:
    if axis.size != 1:
        raise ModelError(f"it needs one axis, not {axis.size}")
    return int(ops.sizes_of(axis)[0])


def _position_of(node: Node, kind: ReduceKind, x: Value, axis: Value) -> Value:
    if node.output.dtype not in (I32, I64):
        raise ModelError(f"positions are int32 or int64, not {node.output.type}")
    return ops.arg_extreme(kind, x, _one_axis(axis), keepdims=False, dtype=node.output.dtype)


@operator("ARG_MAX", types="float32 uint8 int8 int32 bool")
def arg_max(node: Node, x: Value, axis: Value) -> Value:
    return _position_of(node, "max", x, axis)


@operator("ARG_MIN", types="float32 uint8 int8 int32 bool")
def arg_min(node: Node, x: Value, axis: Value) -> Value:
    return _position_of(node, "min", x, axis)


@operator(
    "CUMSUM",
    Options("CumsumOptions", 102, "exclusive:bool reverse:bool"),
    types="float32 int32 int64",
)
def cumulative_sum(node: Node, x: Value, axis: Value) -> Value:
    options = node.options
    return ops.scan("add", x, _one_axis(axis), exclusive=options.exclusive, reverse=options.reverse)
