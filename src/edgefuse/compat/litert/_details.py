"""A tensor as LiteRT describes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.importers.tflite.tensors import COMPLEX_PARTS, OPAQUE_TYPES, Tensor


def element_type(tensor: Tensor) -> type[np.generic]:
    if tensor.type in OPAQUE_TYPES:
        return np.bytes_ if tensor.type == "string" else np.object_
    dtype = np.dtype(tensor.type) if tensor.type in COMPLEX_PARTS else tensor.dtype.numpy
    # LiteRT reports the integers that are packed into bytes as bytes.
    found: type[np.generic] = (tensor.dtype.wide.numpy if tensor.dtype.bits < 8 else dtype).type
    return found


def details(tensor: Tensor, index: int, shape: Sequence[int], brief: bool) -> dict[str, Any]:
    """`brief` gives one zero point in place of several that are equal."""
    zero_points = tensor.zero_points.astype(np.int32)
    if brief and len(set(zero_points.tolist())) == 1:
        zero_points = zero_points[:1]
    signature = [-1 if size is None else size for size in tensor.signature]
    single = tensor.scales.size == 1
    return {
        "name": tensor.name,
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(signature if -1 in signature else shape, np.int32),
        "dtype": element_type(tensor),
        "quantization": (float(tensor.scales[0]), tensor.zero_point) if single else (0.0, 0),
        "quantization_parameters": {
            "scales": tensor.scales.astype(np.float32),
            "zero_points": zero_points,
            "quantized_dimension": tensor.axis,
            "block_size": tensor.blocks.size if tensor.blocks else 0,
        },
        "sparsity_parameters": {},
    }
