"""Quantizing, dequantizing, and the operators that compute on integers."""

from __future__ import annotations

from typing import Any

from edgefuse import operators as ops
from edgefuse.dtypes import F32, U8
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.onnx.registry import MICROSOFT, operator
from edgefuse.importers.onnx.standard import integers
from edgefuse.importers.onnx.standard.casts import convert
from edgefuse.importers.onnx.standard.convolution import convolve, with_bias
from edgefuse.importers.onnx.standard.integers import grid, quantized
from edgefuse.importers.onnx.tensors import element_type


def spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point for the tensor, an axis or each block, shaped to broadcast to `x`."""
    if parameter.size == 1 or (parameter.ndim == 1 and not block_size):
        return integers.along(parameter, x, axis)
    return ops.repeat_blocks(parameter, x.shape, ops.axis_of(axis, x.ndim), block_size)


@operator("QuantizeLinear", domain=MICROSOFT)
@operator("QuantizeLinear", since=10)
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else U8 if zero is None else zero.dtype
    zero = ops.full((), 0, dtype) if zero is None else spread(zero, x, axis, block_size)
    if zero.dtype is not dtype or dtype.bits > 16:
        raise ModelError(f"cannot quantize to {dtype} with a zero point of {zero.dtype}")
    # The scale's type sets the precision of the division only from opset 23 on.
    by_scale = opset >= 23 and scale.dtype.bits > 8
    real = element_type(precision) if precision else scale.dtype if by_scale else F32
    real = real if real.is_float else F32
    steps = ops.cast(x, real) / ops.cast(spread(scale, x, axis, block_size), real)
    if dtype.is_float:
        return convert(ops.cast(steps, F32) + ops.cast(zero, F32), dtype, saturate)
    return ops.quantize(steps, zero, dtype, ties="even")


@operator("DequantizeLinear", domain=MICROSOFT)
@operator("DequantizeLinear", since=10)
def dequantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    factor = ops.cast(spread(scale, x, axis, block_size), F32)
    zero = ops.full((), 0, x.dtype) if zero is None else spread(zero, x, axis, block_size)
    if x.dtype.is_float:
        y = (ops.cast(x, F32) - ops.cast(zero, F32)) * factor
    else:
        y = ops.dequantize(x, factor, zero)
    return ops.cast(y, element_type(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    y = integers.quantize_by_range(x)
    return y.values, y.scale, y.zero


@operator("MatMulInteger", since=10)
def matmul_integer(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    return integers.matmul_sums(quantized(a, None, a_zero, -2), quantized(b, None, b_zero, -1))


@operator("QLinearMatMul", since=10)
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    left, right = quantized(a, a_scale, a_zero, -2), quantized(b, b_scale, b_zero, -1)
    sums = integers.matmul_sums(left, right)
    return grid(y_scale, y_zero, a).of_sums(sums, left.scale * right.scale)


@operator("ConvInteger", since=10, attributes_of=convolve)
def conv_integer(
    x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, **window: Any
) -> Value:
    sums = integers.conv_sums(quantized(x, None, x_zero), quantized(w, None, w_zero), **window)
    return ops.channels_first(sums)


@operator("QLinearConv", domain=MICROSOFT, attributes_of=convolve)
@operator("QLinearConv", since=10, attributes_of=convolve)
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Value:
    image = quantized(ops.channels_first(x) if channels_last else x, x_scale, x_zero)
    filters = quantized(w, w_scale, w_zero)
    sums = with_bias(integers.conv_sums(image, filters, **window), bias)
    scale = image.scale * ops.reshape(filters.scale, [-1])
    y = grid(y_scale, y_zero, x).of_sums(sums, scale)
    return y if channels_last else ops.channels_first(y)
