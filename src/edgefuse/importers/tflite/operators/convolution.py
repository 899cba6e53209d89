"""Convolutions: plain, depthwise and transposed, in two and three dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I8, I16, I32, I64
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.expectations import positive
from edgefuse.importers.tflite import products
from edgefuse.importers.tflite.quantization import activate, requantize
from edgefuse.importers.tflite.registry import FLOAT, FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.schema import padding_named
from edgefuse.importers.tflite.tensors import Tensor
from edgefuse.importers.tflite.tracer import Node

_STRIDES = "padding:i8 stride_w:i32 stride_h:i32"
_DILATIONS = "dilation_w_factor:i32=1 dilation_h_factor:i32=1"
_CONV_3D = Options(
    "Conv3DOptions",
    106,
    "padding:i8 stride_d:i32 stride_w:i32 stride_h:i32 fused_activation_function:i8 "
    f"dilation_d_factor:i32=1 {_DILATIONS}",
)
_HYBRID = "int4 or int8 weights, also with float32"


def _check_rank(rank: int, *tensors: Value) -> None:
    if any(x.ndim != rank for x in tensors):
        raise ModelError(f"it needs tensors with {rank} axes, not {list(tensors)}")


def _finish(node: Node, total: Value, bias: Value | None) -> Value:
    return activate(products.add_bias(total, bias), node.options.fused_activation_function)


def _quantized(
    node: Node,
    convolve: Callable[..., Value],
    source: Tensor,
    x: Value,
    w: Value,
    bias: Value | None,
) -> Value:
    weights, output = node.input(1), node.output
    # LiteRT takes signed filters to be symmetric, whatever the file says.
    w, w_zero = products.offset_weights(w, weights) if w.dtype.kind == "uint" else (w, 0)
    total = convolve(
        x,
        w,
        x_zero=source.zero_point,
        w_zero=w_zero,
        dtype=products.accumulator(x, w, products.window_volume(w)),
    )
    if x.dtype is I16:  # The width of the accumulator decides how it is rounded.
        total = ops.cast(total, I64 if bias is None else bias.dtype)
    real = products.exact_multiplier(source, weights, output, w.shape[0])
    activation = node.options.fused_activation_function
    return requantize(products.add_bias(total, bias), real, output, activation)


def _convolve(node: Node, x: Value, w: Value, bias: Value | None, *, asymmetric: bool) -> Value:
    options = node.options
    stride = options.stride_h, options.stride_w
    dilation = options.dilation_h_factor, options.dilation_w_factor
    padding = padding_named(options.padding)
    groups = int(x.shape[3] // positive("the depth of a filter", w.shape[3]))
    convolve = partial(ops.conv, stride=stride, dilation=dilation, groups=groups)
    if not x.dtype.is_float:
        return _quantized(node, partial(convolve, padding=padding), node.input(0), x, w, bias)
    if not products.is_hybrid(x, w):
        return _finish(node, convolve(x, w, padding=padding), bias)

    images = products.Dynamic.of(x, range(1, 4), asymmetric=asymmetric)
    w = products.signed_weights(w)
    if images.zero_point is None:
        total = convolve(images.integers, w, padding=padding)
    else:  # The zero point is not known until the run, so the padding with it is written out.
        window, outputs = ops.sliding_window(x.shape[1:3], w.shape[1:3], stride, dilation, padding)
        pads = [(window.before[n], window.after(n, x.shape[1 + n], outputs[n])) for n in range(2)]
        padded = ops.pad(
            ops.cast(images.integers, I32) - images.zero_point, [(0, 0), *pads, (0, 0)]
        )
        total = convolve(ops.cast(padded + images.zero_point, I8), w)
    sums = ops.reduce("add", ops.cast(w, I32), range(1, 4), keepdims=False)
    scales = products.channel_scales(node.input(1), w.shape[0])
    return _finish(node, images.real_product(total, sums, scales), bias)


@operator(
    "CONV_2D",
    Options("Conv2DOptions", 1, f"{_STRIDES} fused_activation_function:i8 {_DILATIONS}"),
    types=FLOAT_OR_QUANTIZED,
    note=_HYBRID,
)
def conv_2d(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    _check_rank(4, x, w)
    return _convolve(node, x, w, bias, asymmetric=len(set(node.input(1).scales.flat)) > 1)


@operator(
    "DEPTHWISE_CONV_2D",
    Options("DepthwiseConv2DOptions", 2, f"{_STRIDES} _ fused_activation_function:i8 {_DILATIONS}"),
    types=FLOAT_OR_QUANTIZED,
    note=_HYBRID,
)
def depthwise_conv_2d(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    _check_rank(4, x, w)
    if w.shape[0] != 1:
        raise ModelError(f"depthwise filters have shape (1, height, width, outputs), not {w.shape}")
    return _convolve(node, x, ops.transpose(w, (3, 1, 2, 0)), bias, asymmetric=True)


def _transposed(
    node: Node, shape: Value, w: Value, stride: Sequence[int], dilation: Sequence[int] | None
) -> Callable[..., Value]:
    """The transpose of the convolution that would take an image of `shape` to the input."""
    extents = tuple(ops.sizes_of(shape)[1:-1])
    padding = padding_named(node.options.padding)
    window, _ = ops.sliding_window(extents, w.shape[1:-1], stride, dilation, padding)
    return partial(
        ops.conv_transpose, stride=stride, dilation=dilation, before=window.before, extents=extents
    )


@operator(
    "TRANSPOSE_CONV",
    Options("TransposeConvOptions", 49, f"{_STRIDES} fused_activation_function:i8"),
    types=FLOAT_OR_QUANTIZED,
    typed=2,
    note=_HYBRID,
)
def transpose_conv(
    node: Node, shape: Value, w: Value, x: Value, bias: Value | None = None
) -> Value:
    _check_rank(4, x, w)
    convolve = _transposed(node, shape, w, (node.options.stride_h, node.options.stride_w), None)
    if not x.dtype.is_float:
        return _quantized(node, convolve, node.input(2), x, w, bias)
    if not products.is_hybrid(x, w):
        return _finish(node, convolve(x, w), bias)
    images = products.Dynamic.of(x, range(1, 4), asymmetric=True)
    assert images.zero_point is not None
    total = convolve(ops.cast(ops.cast(images.integers, I32) - images.zero_point, I16), w)
    scales = products.channel_scales(node.input(1), w.shape[0])
    return _finish(node, ops.cast(total, F32) * images.scale * scales, bias)


def _steps_3d(node: Node) -> tuple[Sequence[int], Sequence[int]]:
    """The strides and the dilations."""
    return (
        [getattr(node.options, f"stride_{axis}") for axis in "dhw"],
        [getattr(node.options, f"dilation_{axis}_factor") for axis in "dhw"],
    )


@operator("CONV_3D", _CONV_3D, types=FLOAT)
def conv_3d(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    _check_rank(5, x, w)
    stride, dilation = _steps_3d(node)
    padding = padding_named(node.options.padding)
    total = ops.conv(x, ops.move_axis(w, -1, 0), stride=stride, dilation=dilation, padding=padding)
    return _finish(node, total, bias)


@operator("CONV_3D_TRANSPOSE", _CONV_3D, types=FLOAT, typed=2)
def conv_3d_transpose(
    node: Node, shape: Value, w: Value, x: Value, bias: Value | None = None
) -> Value:
    _check_rank(5, x, w)
    w = ops.move_axis(w, 3, 0)
    return _finish(node, _transposed(node, shape, w, *_steps_3d(node))(x, w), bias)
