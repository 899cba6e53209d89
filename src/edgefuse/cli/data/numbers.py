"""Between real numbers and the element type of a model's tensor."""

from __future__ import annotations

import numpy as np

from edgefuse.dtypes import Array, dtype_of
from edgefuse.importers import Quantization, TensorSpec


def _parameters(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    shape = [-1 if axis == quantization.axis else 1 for axis in range(rank)]
    return np.reshape(quantization.scale, shape), np.reshape(quantization.zero_point, shape)


def encode(real: Array, spec: TensorSpec) -> Array:
    """The nearest values that the tensor can hold."""
    dtype = dtype_of(spec.dtype)
    if spec.quantization:
        scale, zero_point = _parameters(spec.quantization, real.ndim)
        real = real / scale + zero_point
    if dtype.is_integer:
        real = np.clip(np.rint(real), dtype.lowest, dtype.highest)
    return np.asarray(real).astype(spec.dtype)


def decode(stored: Array, spec: TensorSpec) -> Array:
    """The real numbers that a quantized tensor stands for. Other tensors stay as they are."""
    if not spec.quantization:
        return stored
    scale, zero_point = _parameters(spec.quantization, stored.ndim)
    return np.asarray((stored.astype(np.float64) - zero_point) * scale)
