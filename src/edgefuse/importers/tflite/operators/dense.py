"""Fully connected layers and batched matrix products."""

from __future__ import annotations

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I16, I32, I64
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.tflite import products
from edgefuse.importers.tflite.double_precision import rounded_product
from edgefuse.importers.tflite.quantization import activate, requantize, saturate
from edgefuse.importers.tflite.registry import FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.tensors import Blocks
from edgefuse.importers.tflite.tracer import Node


@operator(
    "FULLY_CONNECTED",
    Options(
        "FullyConnectedOptions",
        8,
        "fused_activation_function:i8 weights_format:i8 keep_num_dims:bool "
        "asymmetric_quantize_inputs:bool",
    ),
    types=FLOAT_OR_QUANTIZED,
    note="int2, int4 or int8 weights, also with float32, where they may be blockwise",
)
def fully_connected(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    options, weights = node.options, node.input(1)
    if options.weights_format:
        raise ModelError("shuffled weights are not supported")
    if w.ndim != 2:
        raise ModelError(f"its weights must be a matrix, not {w}")
    units, depth = w.shape
    if not options.keep_num_dims:
        x = ops.reshape(x, (-1, depth))
    if not x.dtype.is_float:
        return _quantized(node, x, w, bias)
    if weights.blocks is not None:
        total = _blockwise(node, weights.blocks, x, w)
    elif products.is_hybrid(x, w):
        if w.dtype.kind == "int" and weights.zero_points.any():
            raise ModelError("its weights must be quantized symmetrically")
        scales = products.channel_scales(weights, units)
        asymmetric = options.asymmetric_quantize_inputs
        total = products.hybrid_matmul(x, ops.transpose(w), scales, asymmetric=asymmetric)
    else:
        total = ops.matmul(x, ops.cast(ops.transpose(w), x.dtype))
    return activate(products.add_bias(total, bias), options.fused_activation_function)


def _quantized(node: Node, x: Value, w: Value, bias: Value | None) -> Value:
    source, weights, output = node.input(0), node.input(1), node.output
    w, w_zero = products.offset_weights(w, weights)
    total = ops.matmul(
        x,
        ops.transpose(w),
        a_zero=source.zero_point,
        b_zero=w_zero,
        dtype=products.accumulator(x, w, w.shape[1]),
    )
    total, activation = products.add_bias(total, bias), node.options.fused_activation_function
    real = products.exact_multiplier(source, weights, output, w.shape[0])
    if weights.dtype is I16:
        return requantize(ops.cast(total, I64), real, output, activation)
    steps = rounded_product(total, real, output.dtype)
    return saturate(steps + output.zero_point, output, activation)


def _blockwise(node: Node, blocks: Blocks, x: Value, w: Value) -> Value:
    """Each row of `x` is quantized by its own range. The weights have a scale for each block."""
    units, depth = w.shape
    if not w.dtype.is_integer or w.dtype.bits > 8:
        raise ModelError(f"blockwise weights must be integers of up to 8 bits, not {w}")
    scales = ops.cast(node.block_scales(blocks, units, depth), F32)
    rows = products.Dynamic.of(x, range(x.ndim - 1, x.ndim), asymmetric=True)
    assert rows.zero_point is not None
    total = ops.block_matmul(rows.integers, ops.BlockWeights.of(w, scales, None, block=blocks.size))
    sums = ops.reduce("add", ops.cast(ops.reshape(w, (units, -1, blocks.size)), I32), [2])
    sums = ops.reduce("add", ops.cast(ops.squeeze(sums, [2]), F32) * scales, [1], keepdims=False)
    return (total - ops.cast(rows.zero_point, F32) * sums) * rows.scale


@operator(
    "BATCH_MATMUL",
    Options("BatchMatMulOptions", 101, "adj_x:bool adj_y:bool asymmetric_quantize_inputs:bool"),
    types="float32 int8 int16",
    note="int8 weights, also with float32",
)
def batch_matmul(node: Node, a: Value, b: Value) -> Value:
    options, left, right, output = node.options, node.input(0), node.input(1), node.output
    if min(a.ndim, b.ndim) < 2:
        raise ModelError(f"it needs matrices, not {a} and {b}")
    a = ops.move_axis(a, -1, -2) if options.adj_x else a
    b = ops.move_axis(b, -1, -2) if options.adj_y else b
    if products.is_hybrid(a, b):
        scales = products.channel_scales(right, b.shape[-1])
        return products.hybrid_matmul(a, b, scales, asymmetric=options.asymmetric_quantize_inputs)
    if a.dtype.is_float:
        return ops.matmul(a, b)
    dtype = products.accumulator(a, b, a.shape[-1])
    if output.dtype is I32:  # The product of the integers themselves, zero points and all.
        return ops.matmul(a, b, dtype=I32)
    total = ops.matmul(a, b, a_zero=left.zero_point, b_zero=right.zero_point, dtype=dtype)
    real = float(left.scale) * float(right.scale) / float(output.scale)
    return requantize(ops.cast(total, I64) if a.dtype is I16 else total, real, output)
