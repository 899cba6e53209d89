"""Weights of a few bits, with a scale for each block. They stay packed in memory."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32, I64, U8
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.onnx.registry import MICROSOFT, one_of, operator
from edgefuse.importers.onnx.standard.convolution import with_bias
from edgefuse.importers.onnx.standard.quantization import spread

_MOST_ROWS_IN_PLACE = 8
"""Up to here, unpacking each weight once for each row is quicker than unpacking tiles of them."""


def _field(byte: Expr, position: Expr, bits: int) -> Expr:
    return (byte.cast(I32) >> (position * bits)) & ((1 << bits) - 1)


def _unpacked(packed: Value, bits: int, count: Dim) -> Value:
    """The first `count` fields along the last axis. A byte's lowest bits come first."""
    bytes_, positions = ops.expand_dims(packed, [-1]), ops.iota([8 // bits], 0, I32)
    fields = apply(lambda byte, n: _field(byte, n, bits).cast(U8), bytes_, positions)
    fields = ops.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return ops.slice_axis(fields, -1, 0, count)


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
    fits = b.dtype is U8 and E.shapes_agree(a.shape[-1:], [K])
    if not fits or block_size <= 0 or block_size % 8:
        raise ModelError(f"cannot multiply {a} by {b}, with K = {K} in blocks of {block_size}")
    x, shape = ops.widened(a), (*a.shape[:-1], N)
    if E.is_empty((*a.shape, *b.shape)):
        return ops.cast(with_bias(ops.full(shape, 0, x.dtype), bias), a.dtype)
    rows, blocks, fields = a.size // K, E.ceil_div(K, block_size), 8 // bits
    if zeros is None:
        zeros = ops.full((N, blocks), 1 << (bits - 1), U8)
    elif zeros.dtype is U8:
        zeros = _unpacked(ops.reshape(zeros, (N, -1)), bits, blocks)

    # The sum runs over (block, byte, field), and the outputs are innermost, to fill the vectors.
    def by_block(y: Value, inner: int) -> Value:
        return ops.move_axis(ops.reshape(y, (N, blocks, inner, 1)), 0, -1)

    def weight(byte: Expr, position: Expr, zero: Expr, scale: Expr) -> Expr:
        steps = _field(byte, position, bits).cast(x.dtype) - zero.cast(x.dtype)
        return steps * scale.cast(x.dtype)

    positions = ops.iota((fields, 1), 0, I32)
    parts = by_block(b, block_size // fields), positions, by_block(zeros, 1), by_block(scales, 1)
    x = ops.pad(ops.reshape(x, (rows, K)), [(0, 0), (0, blocks * block_size - K)])
    if isinstance(rows, int) and rows <= _MOST_ROWS_IN_PLACE:
        spaced = ops.reshape(x, (rows, blocks, block_size // fields, fields, 1))
        y = ops.reduce("add", apply(lambda n, *w: n * weight(*w), spaced, *parts), [1, 2, 3])
    else:
        # Reading an element of the input keeps the weights from being folded into a constant.
        # The padding gives an input of no rows one too.
        corner = ops.strided_slice(ops.pad(x, [(0, 1), (0, 0)]), [slice(1), slice(1)])
        y = ops.matmul(x, ops.reshape(apply(lambda _, *w: weight(*w), corner, *parts), (-1, N)))
    return ops.cast(with_bias(ops.reshape(y, shape), bias), a.dtype)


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
    extent, index, wide = data.shape[axis], ops.cast(indices, I64), scales.dtype.wide
    block_size = block_size or int(data.shape[blocked])
    is_packed = data.dtype is U8
    if is_packed:
        one_of("bits", bits, 2, 4, 8)
        if bits < 8 and axis == data.ndim - 1:
            raise ModelError("cannot gather along the axis that is packed")
    index = ops.where(index < 0, index + extent, index)

    def picked(x: Value, at: Value, count: Dim | None) -> Value:
        rows = ops.take(x, at, axis, negative="clamp")
        return ops.cast(
            _unpacked(rows, bits, count) if count and is_packed and bits < 8 else rows, wide
        )

    def parameter(x: Value, count: Dim | None) -> Value:
        if axis == blocked:
            return picked(x, index // block_size, count)
        position = blocked + (blocked > axis) * (index.ndim - 1)
        rows = picked(x, index, count)
        shape = ops.with_axis(values.shape, position, rows.shape[position])
        return spread(ops.broadcast_to(rows, shape), values, position, block_size)

    values = picked(data, index, data.shape[-1] * (8 // bits))
    zero = is_packed << (bits - 1) if zeros is None else parameter(zeros, scales.shape[-1])
    known = (index >= 0) & (index < extent)
    known = ops.reshape(known, (*index.shape, *[1] * (data.ndim - 1 - axis)))
    return ops.cast(ops.where(known, (values - zero) * parameter(scales, None), 0), scales.dtype)
