"""Block-quantized weights, in the one order that a processor reads for any number of rows.

Before, a column's codes lie together, and its scales and zero points are in other tensors:

    codes[column][block][word]    scales[column][block]    zeros[column][block]

After, a panel of two vectors of columns is one stream. A vector load gets a word of each column:

    [panel][block] { codes[word][column], scales[column], zeros[column] }

A pair of products shares its panels, a vector each. Scales take 16 bits if that loses nothing,
and zero points that are all the same take none.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import BF16, F16, F32, I32, U8, U16, Array, DType
from edgefuse.expr import Expr
from edgefuse.host import CACHE_LINE
from edgefuse.kernel import ir
from edgefuse.target import Target
from edgefuse.templates.blocks import Blocks, Weights
from edgefuse.templates.constants import empty_aligned, pad_axis
from edgefuse.templates.context import KernelContext

VECTORS = 2
_AHEAD = 4096
"""Bytes by which prefetches lead loads: enough for a core to keep memory busy."""


class BlockPanels:
    def __init__(self, context: KernelContext, blocks: Blocks, word_bytes: int) -> None:
        """`word_bytes` of a column's codes stay together."""
        parts = [Weights.of(node) for node in context.group.anchors]
        self._context, self._blocks, self._lanes = context, blocks, context.target.lanes
        self.width = VECTORS * self._lanes // len(parts)
        """The columns of each product that a panel has."""
        self.count = -(-blocks.columns // self.width)
        self._scale_type = _narrowest([part.scales for part in parts], context.target)
        fields = [
            [np.ascontiguousarray(part.codes).view(f"u{word_bytes}") for part in parts],
            [_narrowed(part.scales, self._scale_type) for part in parts],
        ]
        zeros = [part.zeros for part in parts]
        uniform = {zero if isinstance(zero, int) else None for zero in zeros}
        self.zero = uniform.pop() if len(uniform) == 1 else None
        """The zero point of every block, if they share one."""
        self._zero_type = (
            F32 if any(x.inputs[3].dtype is F32 for x in context.group.anchors) else U8
        )
        if self.zero is None:
            shape = parts[0].scales.shape
            fields.append([np.broadcast_to(x, shape).astype(self._zero_type.numpy) for x in zeros])
        sizes = [VECTORS * self._lanes * field[0][0].nbytes // blocks.count for field in fields]
        self._starts = np.cumsum([0, *sizes]).tolist()
        self._record = sum(sizes)
        data = empty_aligned((self.count, blocks.count, self._record), U8.numpy)
        for field, start, size in zip(fields, self._starts, sizes, strict=False):
            self._interleave(field, data[..., start : start + size])
        self.nbytes = data.nbytes
        self._buffer = context.constant("weights", data.reshape(-1).view(np.int32), parts[0].source)

    def _interleave(self, field: Sequence[Array], place: Array) -> None:
        shape = self.count, self._blocks.count, -1, len(field), self.width
        held = place.view(field[0].dtype).reshape(shape)
        for n, data in enumerate(field):
            panels = pad_axis(data, 0, self.width).reshape(self.count, self.width, shape[1], -1)
            held[:, :, :, n] = panels.transpose(0, 2, 3, 1)

    def record(self, panel: Expr, block: Expr) -> Expr:
        """The number of a panel's block, by which its parts are loaded."""
        return panel * self._blocks.count + block

    def _load(self, record: Expr, field: int, vector: E.Operand, dtype: DType) -> Expr:
        start = record * (self._record // dtype.itemsize) + self._starts[field] // dtype.itemsize
        return ir.load(
            self._buffer, start + vector * self._lanes + E.lane(self._lanes), dtype=dtype
        )

    def codes(self, record: Expr, vector: E.Operand) -> Expr:
        """The record's codes as int32 vectors, in the order that they are held."""
        return self._load(record, 0, vector, I32)

    def scales(self, record: Expr, vector: int) -> Expr:
        if self._scale_type is BF16:
            return E.bitcast(self._load(record, 1, vector, U16).cast(I32) << 16, F32)
        return self._load(record, 1, vector, self._scale_type).cast(F32)

    def zeros(self, record: Expr, vector: int) -> Expr:
        if self.zero is not None:
            return E.const(self.zero, I32)
        return self._load(record, 2, vector, self._zero_type)

    def prefetch(self, record: Expr, part: Expr, parts: int) -> None:
        """Fetches what lies ahead of one of the equal `parts` of a record."""
        share = -(-self._record // parts // 4)
        start = record * (self._record // 4) + part * share + _AHEAD // 4
        for offset in range(0, share, CACHE_LINE // 4):
            self._context.builder.prefetch(self._buffer, start + offset)


def _narrowest(scales: Sequence[Array], target: Target) -> DType:
    if not any((x.view(np.uint32) & 0xFFFF).any() for x in scales):
        return BF16
    with np.errstate(over="ignore"):
        halves = all(np.array_equal(x.astype(np.float16), x) for x in scales)
    return F16 if halves and target.has_float16 else F32


def _narrowed(scales: Array, dtype: DType) -> Array:
    if dtype is BF16:
        return (scales.view(np.uint32) >> 16).astype(np.uint16)
    return scales.astype(dtype.numpy, copy=False)
