"""Keeps weights packed behind a `DequantizeLinear` of blocks, or of integers under 8 bits.

The file means float arithmetic, so the input of such a product is not rounded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I64
from edgefuse.graph import Value
from edgefuse.importers.onnx.standard.integers import along


@dataclass(frozen=True)
class _Matrix:
    """Constant integers. The scale and zero point have two axes too."""

    values: Value
    scale: Value
    zero: Value
    axis: int
    """The one that the blocks lie along, or that has a scale for each place."""
    block: int
    """0 without blocks."""

    def transposed(self) -> _Matrix:
        values, scale, zero = map(ops.transpose, (self.values, self.scale, self.zero))
        return replace(self, values=values, scale=scale, zero=zero, axis=1 - self.axis)

    def weights(self) -> ops.BlockWeights | None:
        """With a row for each output, unless the scale varies within the runs of a row."""
        if self.axis != 1 if self.block else self.scale.shape[1] != 1:
            return None
        return ops.BlockWeights.of(self.values, self.scale, self.zero, block=self.block)


class BlockPatterns:
    """What one trace knows of such weights."""

    def __init__(self) -> None:
        self._matrices: dict[Value, _Matrix] = {}

    def apply(
        self, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], y: Any
    ) -> Value | None:
        """What replaces `y`, a node's first result."""
        if op_type == "DequantizeLinear":
            self._note(y, inputs[0], inputs[1], [*inputs, None][2], attributes)
        elif op_type == "Transpose" and (known := self._matrices.get(inputs[0])):
            self._matrices[y] = known if y is inputs[0] else known.transposed()
        elif op_type == "Gather" and (known := self._matrices.get(inputs[0])):
            return _rows(known, inputs[1], attributes.get("axis", 0) % 2, y)
        elif op_type in ("MatMul", "Gemm") and (known := self._matrices.get(inputs[1])):
            return _product(inputs[0], known, [*inputs, None][2], attributes, y)
        return None

    def _note(
        self, y: Value, x: Value, scale: Value, zero: Value | None, attributes: Mapping[str, Any]
    ) -> None:
        zero = ops.full((), 0, x.dtype) if zero is None else zero
        block = attributes.get("block_size", 0) if scale.size != 1 else 0
        is_small = x.dtype.is_integer and x.dtype.bits <= (8 if block else 4)
        is_constant = all(part.is_constant for part in (x, scale, zero))
        if is_small and is_constant and x.ndim == 2 and zero.dtype is x.dtype:
            axis = attributes.get("axis", 1) % 2
            scale, zero = (p if p.ndim == 2 else along(p, x, axis) for p in (scale, zero))
            shape = (1,) * (2 - scale.ndim) + scale.shape
            scale, zero = (ops.broadcast_to(p, shape) for p in (ops.cast(scale, F32), zero))
            self._matrices[y] = _Matrix(x, scale, zero, axis, block)


def _product(
    x: Value, w: _Matrix, bias: Value | None, attributes: Mapping[str, Any], y: Value
) -> Value | None:
    weights = (w if attributes.get("transB") else w.transposed()).weights()
    if weights is None or any(attributes.get(factor, 1) != 1 for factor in ("alpha", "beta")):
        return None
    total = ops.block_matmul(ops.transpose(x) if attributes.get("transA") else x, weights)
    return ops.cast(total if bias is None else total + ops.cast(bias, F32), y.dtype)


def _rows(table: _Matrix, index: Value, axis: int, y: Value) -> Value | None:
    """The operator as the file has it has already checked the index."""
    (count, width), bits = table.values.shape, table.values.dtype.bits
    if axis or bits == 8 or not (table.block or table.scale.shape == (count, 1)):
        return None
    index = ops.cast(index, I64)
    rows = ops.block_gather(
        *(table.values, ops.where(index < 0, index + count, index), table.scale, table.zero),
        axis=0,
        blocked_axis=table.axis if table.block else 1,
        block=table.block or int(width),
        bits=bits,
    )
    return ops.cast(rows, y.dtype)
