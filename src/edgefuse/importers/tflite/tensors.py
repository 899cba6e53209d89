"""A tensor as the file declares it, and its data as a constant of the graph."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, F32, F64, I8, U8, Array, DType, dtype_named
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.importers.flatbuffer import Table
from edgefuse.importers.model_file import Quantization
from edgefuse.importers.tflite.sparsity import densify
from edgefuse.reference import fold

COMPLEX_PARTS = {"complex64": F32, "complex128": F64}
"""In the graph, a complex tensor has one more axis, last, for its real and imaginary parts."""
OPAQUE_TYPES = ("string", "resource", "variant")


@dataclass(frozen=True)
class Blocks:
    """Quantization in runs of `size` along the last axis. The others are tensors' positions."""

    scales: int
    zero_points: int
    size: int


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str
    """The name of a DType, a complex type or an opaque type."""
    shape: tuple[int, ...]
    signature: tuple[int | None, ...]
    """The shape with None for each dynamic axis."""
    data: Array | None
    """The bytes of a constant."""
    scales: Array
    """float32. Empty if the tensor is not quantized; else one, or one for each place on `axis`."""
    zero_points: Array
    axis: int
    blocks: Blocks | None
    is_variable: bool
    sparsity: Table | None

    @property
    def dtype(self) -> DType:
        return COMPLEX_PARTS.get(self.type) or dtype_named(self.type)

    @property
    def is_quantized(self) -> bool:
        return self.scales.size > 0 and self.dtype.is_integer

    @property
    def holds_steps(self) -> bool:
        """Whether arithmetic on it is quantized. To LiteRT, 32 bits are always plain integers."""
        return self.is_quantized and self.dtype.bits < 32

    @property
    def zero(self) -> int:
        """The element that stands for 0, which is what padding holds."""
        return self.zero_point if self.holds_steps else 0

    @property
    def scale(self) -> np.float32:
        """The one scale. As in LiteRT, arithmetic on it is float32 until `float()` widens it."""
        if self.scales.size != 1 or not self.scales[0] > 0:
            found = f"{self.scales.size} scales" if self.scales.size != 1 else "a scale of 0"
            raise ModelError(f'tensor "{self.name}" needs one positive scale, and has {found}')
        return np.float32(self.scales[0])

    @property
    def zero_point(self) -> int:
        """The one zero point. It is 0 for a tensor that has none, or one for each channel."""
        return int(self.zero_points[0]) if self.zero_points.size == 1 else 0

    @property
    def quantization(self) -> Quantization | None:
        if not self.is_quantized:
            return None
        if self.scales.size == 1:
            return Quantization(float(self.scales[0]), self.zero_point)
        return Quantization(self.scales.copy(), self.zero_points.copy(), self.axis)

    @property
    def stored_bytes(self) -> int:
        """The size of the dense data. Types under eight bits are packed."""
        return -(-math.prod(self.shape) * self.dtype.bits * (1 + (self.type in COMPLEX_PARTS)) // 8)

    def is_quantized_like(self, other: Tensor) -> bool:
        same_scales = np.array_equal(self.scales, other.scales)
        return same_scales and np.array_equal(self.zero_points, other.zero_points)


def elements(data: Array, dtype: DType, count: int) -> Value:
    """The first `count` elements in the bytes `data`, as a vector. Nothing is copied."""
    if data.size * 8 < count * dtype.bits:
        raise ModelError(f"{data.size:,} bytes cannot hold {count:,} elements of {dtype}")
    data = data[: -(-count * dtype.bits // 8)]
    if dtype is BOOL:
        return ops.cast(constant(data), BOOL)
    if dtype.bits >= 8:
        return constant(data.view(dtype.numpy))
    # Each element moves to the top of its byte and back down, which extends the sign.
    byte = I8 if dtype.kind == "int" else U8
    lifts = np.arange(8 - dtype.bits, -1, -dtype.bits, dtype=byte.numpy)
    spread = (constant(data.view(byte.numpy)[:, None]) << lifts) >> (8 - dtype.bits)
    return ops.cast(ops.slice_axis(ops.reshape(spread, [spread.size]), 0, 0, count), dtype)


def stored_value(tensor: Tensor) -> Value:
    """The constant that the file holds for `tensor`."""
    assert tensor.data is not None
    if tensor.sparsity is not None:
        stored = fold(
            elements(tensor.data, tensor.dtype, tensor.data.size * 8 // tensor.dtype.bits)
        )
        return constant(densify(stored, tensor.shape, tensor.sparsity))
    shape = (*tensor.shape, 2) if tensor.type in COMPLEX_PARTS else tensor.shape
    Value(shape, tensor.dtype)  # This refuses absurd extents, which an empty tensor can have.
    if tensor.dtype.bits >= 8 and tensor.dtype is not BOOL:
        return constant(tensor.data[: tensor.stored_bytes].view(tensor.dtype.numpy).reshape(shape))
    return ops.reshape(elements(tensor.data, tensor.dtype, math.prod(shape)), shape)
