"""Weights of a few bits, with a scale for each block."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I64, U8
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.onnx.registry import MICROSOFT, one_of, operator
from edgefuse.importers.onnx.standard.convolution import with_bias

_INT8_LEVEL = 4
"""The `accuracy_level` that allows int8 activations. The lower ones all run in float32."""


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None,
    groups: Value | None,
    bias: Value | None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    one_of("bits", bits, 2, 4, 8)
    one_of("weight_prepacked", weight_prepacked, 0)
    if groups is not None:
        raise ModelError("the input g_idx is not supported")
    fits = a.dtype.is_float and b.dtype is U8 and E.shapes_agree(a.shape[-1:], [K])
    if not fits or block_size <= 0 or block_size % 8:
        raise ModelError(f"cannot multiply {a} by {b}, with K = {K} in blocks of {block_size}")
    if E.is_empty((*a.shape, *b.shape)):
        return ops.cast(with_bias(ops.full((*a.shape[:-1], N), 0, a.dtype.wide), bias), a.dtype)
    shape = N, E.ceil_div(K, block_size)
    if zeros is None:
        zeros = ops.full(shape, 1 << (bits - 1), U8)
    elif zeros.dtype is U8:
        zeros = ops.unpack_codes(ops.reshape(zeros, (N, -1)), bits, shape[1])
    codes = ops.reshape(b, (N, shape[1] * block_size * bits // 8))
    w = ops.BlockWeights(
        codes, ops.reshape(scales, shape), ops.reshape(zeros, shape), bits, block_size
    )
    # ONNX Runtime too keeps to floats where the zero points are floats.
    y = ops.block_matmul(a, w, rounds_input=accuracy_level == _INT8_LEVEL and zeros.dtype is U8)
    return ops.cast(with_bias(y, bias), a.dtype)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, blocked = (ops.axis_of(n, data.ndim) for n in (gather_axis, quantize_axis))
    if any(x is not None and x.ndim != data.ndim for x in (scales, zeros)):
        raise ModelError(f"its scales and zero points must have as many axes as {data}")
    one_of("bits", bits, 2, 4, 8)
    extent, index = data.shape[axis], ops.cast(indices, I64)
    index = ops.where(index < 0, index + extent, index)
    block = block_size or int(data.shape[blocked])
    rows = ops.block_gather(
        data, index, scales, zeros, axis=axis, blocked_axis=blocked, block=block, bits=bits
    )
    known = (index >= 0) & (index < extent)
    known = ops.reshape(known, (*index.shape, *[1] * (data.ndim - 1 - axis)))
    return ops.cast(ops.where(known, rows, 0), scales.dtype)
