"""Weights of a few bits, with a scale and a zero point for each block. They stay packed."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import reduce as fold_left

from edgefuse import expr as E
from edgefuse.dtypes import F32, I8, I32, U8
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply, emit
from edgefuse.graph import primitives as P
from edgefuse.operators.convolution import matmul
from edgefuse.operators.elementwise import cast, full, iota, unary, where
from edgefuse.operators.indexing import gather, take
from edgefuse.operators.movement import (
    broadcast_to,
    expand_dims,
    pad,
    reshape,
    slice_axis,
    transpose,
    unstack,
    with_axis,
)
from edgefuse.operators.reduction import reduce

_USUAL_BLOCK, _LONG_BLOCK = 32, 256


def _pad_rows(x: Value, length: Dim) -> Value:
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, length - x.shape[-1])])


def unpack_codes(packed: Value, bits: int, count: Dim) -> Value:
    """The first `count` codes along the last axis, one to a byte. Low bits come first."""
    if bits < 8:
        bytes_, places = expand_dims(packed, [-1]), iota([8 // bits], 0, I32)
        codes = apply(lambda byte, n: _code(byte, n, bits).cast(U8), bytes_, places)
        packed = reshape(codes, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return slice_axis(packed, -1, 0, count)


def _code(byte: Expr, place: Expr, bits: int) -> Expr:
    return (byte.cast(I32) >> (place * bits)) & ((1 << bits) - 1)


def _as_codes(x: Value, bits: int) -> Value:
    """Integers of `bits` bits as uint8 codes: signed ones are raised by half their range."""
    if x.dtype.kind == "uint":
        return cast(x, U8)
    return apply(lambda a: E.bitcast(a, U8) + (1 << (bits - 1)), cast(x, I8))


def _pack_codes(codes: Value, bits: int) -> Value:
    """The inverse of `unpack_codes`. Zeros fill a row's last byte."""
    per_byte = 8 // bits
    if per_byte == 1:
        return codes
    length = E.ceil_div(codes.shape[-1], per_byte)
    codes = reshape(_pad_rows(codes, length * per_byte), (*codes.shape[:-1], length, per_byte))

    def byte(*parts: Expr) -> Expr:
        return fold_left(operator.or_, [part << (n * bits) for n, part in enumerate(parts)])

    return apply(byte, *unstack(codes, -1))


def repeat_blocks(parameter: Value, shape: E.Shape, axis: int, block: int) -> Value:
    """A scale or zero point for each block along `axis`, repeated for each of its elements."""
    blocks = with_axis(shape, axis, E.ceil_div(shape[axis], max(block, 1)))
    if block <= 0 or not E.shapes_agree(parameter.shape, blocks):
        raise ModelError(f"{parameter} does not fit blocks of {block} of shape {shape}")
    return gather(
        parameter, shape, [], lambda at, _: (*at[:axis], at[axis] // block, *at[axis + 1 :])
    )


@dataclass(frozen=True)
class BlockWeights:
    """A matrix with a row for each output. A weight is `(code - zero) * scale`."""

    codes: Value
    """uint8 `(outputs, blocks * block * bits / 8)`, packed."""
    scales: Value
    """`(outputs, blocks)`."""
    zeros: Value
    """`(outputs, blocks)`: uint8 codes, or floats."""
    bits: int
    block: int

    @staticmethod
    def of(
        integers: Value, scales: Value, zeros: Value | None, *, block: int = 0, bits: int = 0
    ) -> BlockWeights:
        """From an `(outputs, depth)` matrix of integers of `bits` bits, by default their type's.

        `scales` and `zeros` broadcast to one for each block, and `zeros` have the matrix's type.
        Where they are the same along a row, leave out `block`.
        """
        bits, (outputs, depth) = bits or integers.dtype.bits, integers.shape
        block = block or math.gcd(int(E.ceil_div(depth, _USUAL_BLOCK)) * _USUAL_BLOCK, _LONG_BLOCK)
        shape = outputs, E.ceil_div(depth, block)
        codes = _pack_codes(_pad_rows(_as_codes(integers, bits), shape[1] * block), bits)
        zeros = _as_codes(full((), 0, integers.dtype) if zeros is None else zeros, bits)
        return BlockWeights(
            codes, broadcast_to(scales, shape), broadcast_to(zeros, shape), bits, block
        )

    def dequantized(self) -> Value:
        """The float32 matrix."""
        outputs, blocks = self.scales.shape
        codes = unpack_codes(self.codes, self.bits, blocks * self.block)
        codes = cast(reshape(codes, (outputs, blocks, self.block)), F32)
        zeros, scales = (cast(expand_dims(x, [2]), F32) for x in (self.zeros, self.scales))
        return reshape((codes - zeros) * scales, (outputs, blocks * self.block))


def block_matmul(x: Value, w: BlockWeights, *, rounds_input: bool = False) -> Value:
    """The float32 product of `x (..., depth)`, float or int8, with each row of the weights.

    With `rounds_input`, each block of `x` is first rounded to int8 steps, as `BlockProduct` says.
    """
    (outputs, blocks), depth = w.scales.shape, x.shape[-1]
    if not E.agree(E.ceil_div(depth, w.block), blocks):
        raise ModelError(f"cannot multiply {x} by {blocks} blocks of {w.block} weights")
    shape = (*x.shape[:-1], outputs)
    if E.is_empty((*x.shape, outputs)):
        return full(shape, 0, F32)
    rows = reshape(x if x.dtype is I8 else cast(x, F32), (E.volume(x.shape[:-1]), depth))
    rows = _pad_rows(rows, blocks * w.block)
    parts = w.codes, cast(w.scales, F32), w.zeros if w.zeros.dtype is U8 else cast(w.zeros, F32)
    is_mixed = w.zeros.dtype is not U8 and (rounds_input or x.dtype is I8)
    if is_mixed or w.block % P.BLOCK_STEP or not all(part.is_constant for part in parts):
        return reshape(expanded_block_matmul(rows, w, rounds_input=rounds_input), shape)
    op = P.BlockProduct(w.bits, w.block, rounds_input)
    return reshape(emit(op, [rows, *parts], (rows.shape[0], outputs), F32), shape)


def expanded_block_matmul(x: Value, w: BlockWeights, *, rounds_input: bool) -> Value:
    """What `BlockProduct` computes, from other primitives."""
    x = cast(x, F32)
    if rounds_input:
        blocks = reshape(x, (x.shape[0], w.scales.shape[1], w.block))
        reach = reduce("max", abs(blocks), [2])
        steps = unary("rint", blocks * where(reach > P.LEAST_REACH, 127 / reach, 0.0))
        x = reshape(steps * (reach / 127), x.shape)
    return matmul(x, transpose(w.dequantized()))


def _take_packed(table: Value, index: Value, axis: int) -> Value:
    """`take` from a constant table of 2-bit or 4-bit integers, which is then held packed.

    `index` is in range.
    """
    dtype, bits = table.dtype, table.dtype.bits
    if not (table.is_constant and dtype.is_integer and bits < 8 and axis < table.ndim - 1):
        return take(table, index, axis, negative="clamp")
    rows = take(_pack_codes(_as_codes(table, bits), bits), index, axis, negative="clamp")
    codes = cast(unpack_codes(rows, bits, table.shape[-1]), I32)
    return cast(codes + int(dtype.lowest), dtype.wide)


def block_gather(
    table: Value,
    index: Value,
    scales: Value,
    zeros: Value | None,
    *,
    axis: int,
    blocked_axis: int,
    block: int,
    bits: int,
) -> Value:
    """The dequantized slices `index` of a table along `axis`. `index` is in range.

    A uint8 table, and its zero points, hold packed codes of `bits` bits along their last axis, and
    the zero point is half their range by default. A table of another type holds its own values.
    """
    is_packed, wide = table.dtype is U8, scales.dtype.wide
    if is_packed and bits < 8 and axis == table.ndim - 1:
        raise ModelError("cannot gather along the axis that is packed")

    def picked(x: Value, at: Value, count: Dim | None) -> Value:
        rows = _take_packed(x, at, axis)
        return cast(
            unpack_codes(rows, bits, count) if count and is_packed and bits < 8 else rows, wide
        )

    def parameter(x: Value, count: Dim | None) -> Value:
        if axis == blocked_axis:
            return picked(x, index // block, count)
        position = blocked_axis + (blocked_axis > axis) * (index.ndim - 1)
        rows = picked(x, index, count)
        rows = broadcast_to(rows, with_axis(values.shape, position, rows.shape[position]))
        return repeat_blocks(rows, values.shape, position, block)

    values = picked(table, index, table.shape[-1] * (8 // bits))
    zero = is_packed << (bits - 1) if zeros is None else parameter(zeros, scales.shape[-1])
    return (values - zero) * parameter(scales, None)
