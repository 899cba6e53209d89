"""Reshaping, joining and padding."""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, U8
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, apply
from edgefuse.importers.tflite.quantization import Activation
from edgefuse.importers.tflite.registry import Options, operator
from edgefuse.importers.tflite.tensors import Tensor
from edgefuse.importers.tflite.tracer import Node


@operator("RESHAPE", Options("ReshapeOptions", 17, "new_shape:[i32]"))
def reshape(node: Node, x: Value, shape: Value | None = None) -> Value:
    sizes: list[Dim]
    if shape is not None and shape.ndim == 1 and shape.dtype.is_integer:
        sizes = ops.sizes_of(shape)
    else:
        sizes = node.options.new_shape.tolist()
        sizes = [] if sizes == [0] else sizes  # Old converters wrote a scalar's shape so.
    return ops.reshape(x, sizes)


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


@operator("PAD")
@operator("PADV2")
def pad(node: Node, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    amounts = ops.sizes_of(paddings)
    if any(amount < 0 for amount in amounts):
        raise ModelError(f"the padding {amounts} is negative")
    pads = list(zip(amounts[::2], amounts[1::2], strict=True))
    if fill is None:
        return ops.pad(x, pads, node.output.zero)
    if fill.is_constant:
        return ops.pad(x, pads, ops.data_of(fill).item())
    inside = ops.pad(ops.full(x.shape, 1, U8), pads)
    operands = inside, ops.pad(x, pads), ops.reshape(fill, ())
    return apply(lambda mask, a, b: E.select(mask.ne(0), a, b), *operands, widen=False)
