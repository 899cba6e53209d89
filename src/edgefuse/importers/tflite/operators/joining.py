"""Joining tensors, and splitting them."""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.expectations import size_in
from edgefuse.importers.tflite.quantization import Activation
from edgefuse.importers.tflite.registry import Options, operator
from edgefuse.importers.tflite.tensors import Tensor
from edgefuse.importers.tflite.tracer import Node


def _joinable(x: Value, source: Tensor, output: Tensor) -> Value:
    """A part at another scale than the whole is converted in float, as LiteRT does for uint8."""
    if not (source.holds_steps and output.holds_steps) or source.is_quantized_like(output):
        return x
    scale = source.scale * (np.float32(1) / output.scale)
    bias = np.float32(-source.zero_point) * scale
    return ops.quantize(ops.cast(x, F32) * scale + bias, output.zero_point, x.dtype, ties="away")


@operator(
    "CONCATENATION", Options("ConcatenationOptions", 10, "axis:i32 fused_activation_function:i8")
)
def concatenation(node: Node, *parts: Value) -> Value:
    if node.options.fused_activation_function != Activation.NONE:
        raise ModelError("a fused activation is not supported")
    alike = [_joinable(x, node.input(n), node.output) for n, x in enumerate(parts)]
    return ops.concat(alike, node.options.axis)


@operator("PACK", Options("PackOptions", 59, "values_count:i32 axis:i32"))
def pack(node: Node, *parts: Value) -> Value:
    return ops.stack(parts, node.options.axis)


@operator("UNPACK", Options("UnpackOptions", 64, "num:i32 axis:i32"))
def unpack(node: Node, x: Value) -> list[Value]:
    axis, count = ops.axis_of(node.options.axis, x.ndim), len(node.operation.outputs)
    if not E.agree(x.shape[axis], count):
        raise ModelError(f"axis {axis} of shape {x.shape} does not make {count} outputs")
    return ops.unstack(x, axis)


def _split_axis(node: Node, x: Value, axis: Value) -> int:
    if not 0 < node.options.num_splits == len(node.operation.outputs):
        raise ModelError(
            f"it makes {node.options.num_splits} parts for {len(node.operation.outputs)} outputs"
        )
    number = size_in(axis)
    return ops.axis_of(number, x.ndim)


@operator("SPLIT", Options("SplitOptions", 35, "num_splits:i32"))
def split(node: Node, axis: Value, x: Value) -> list[Value]:
    along, count = _split_axis(node, x, axis), node.options.num_splits
    return ops.split(x, [x.shape[along] // count] * count, along)


@operator("SPLIT_V", Options("SplitVOptions", 79, "num_splits:i32"))
def split_v(node: Node, x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, given = _split_axis(node, x, axis), ops.sizes_of(sizes)
    rest = x.shape[along] - sum(size for size in given if size != -1)
    return ops.split(x, [rest if size == -1 else size for size in given], along)
