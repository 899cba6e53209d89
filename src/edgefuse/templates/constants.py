"""Which constants are stored as they are, and the arrays that packed ones are made in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import Array
from edgefuse.graph import Value, ancestors
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE

SMALL_CONSTANT = 1 << 14
"""Elements up to which a constant is always folded and stored as it is."""


def is_expanded(value: Value, depth: int = 6) -> bool:
    """Whether a constant is much larger than what it is computed from, as a broadcast or
    dequantized one is. Kernels then compute it as they read it."""
    if E.hint(value.size) <= SMALL_CONSTANT or not isinstance(value.op, INLINABLE) or not depth:
        return False
    sources = sum(E.hint(x.nbytes) for x in value.inputs)
    return 1.5 * sources < E.hint(value.nbytes) or any(
        is_expanded(x, depth - (not isinstance(value.op, P.View))) for x in value.inputs
    )


def is_widened(value: Value) -> bool:
    """Whether a constant comes from 16-bit floats, and from nothing quantized."""
    types = {node.output.dtype for node in ancestors([value])}
    return all(x.is_float for x in types) and min(x.bits for x in types) == 16


def fits_half(weights: Array) -> bool:
    """Whether float16 holds the largest of them, with all but a few of its bits."""
    return bool(2.0**-10 <= max(weights.max(), -weights.min()) <= np.finfo(np.float16).max)


def empty_aligned(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:nbytes].view(dtype).reshape(shape)


def aligned(data: Array) -> Array:
    """`data` as a dense array that starts on a cache line."""
    if data.flags.c_contiguous and data.ctypes.data % 64 == 0:
        return data
    result = empty_aligned(data.shape, data.dtype)
    result[...] = data
    return result


def pad_axis(data: Array, axis: int, multiple: int) -> Array:
    """`data` with zeros after it, up to a multiple along `axis`."""
    missing = -data.shape[axis] % multiple
    if not missing:
        return data
    return np.pad(data, [(0, missing if n == axis % data.ndim else 0) for n in range(data.ndim)])
