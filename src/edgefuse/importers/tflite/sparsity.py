"""Sparse constants, expanded.

The stored elements are the leaves of a tree with one level for each axis, and one more for each
axis that is cut into blocks. A level is dense, or lists the places that it has in CSR form.
"""

from __future__ import annotations

import math

import numpy as np

from edgefuse import limits
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.importers.flatbuffer import Table, Union
from edgefuse.importers.tflite.schema import INDEX_VECTORS

_DENSE = 0


def densify(stored: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    if math.prod(shape) * stored.itemsize > limits.MAX_FOLDED_BYTES:
        raise ModelError(
            f"a sparse constant is over {limits.MAX_FOLDED_BYTES >> 30} GiB, the limit"
        )
    levels = sparsity.dim_metadata
    most_nodes = max([stored.size, *(_integers(level.array_segments).size for level in levels)])
    offsets = np.zeros(1, np.int64)
    for level, (extent, stride) in zip(levels, _walk(shape, sparsity), strict=True):
        if level.format != _DENSE:
            counts, places = _children(level, offsets.size, extent)
            offsets = np.repeat(offsets, counts) + places * stride
        elif level.dense_size == extent and max(offsets.size, 1) * extent <= most_nodes:
            offsets = (offsets[:, None] + np.arange(extent) * stride).ravel()
        elif offsets.size:
            raise _damaged(f"a dense level of {level.dense_size} does not fit it")
    if offsets.size > stored.size:
        raise _damaged(f"it has {stored.size:,} elements for {offsets.size:,} places")
    dense = np.zeros(math.prod(shape), stored.dtype)
    dense[offsets] = stored[: offsets.size]
    return dense.reshape(shape)


def _damaged(reason: str) -> ModelError:
    return ModelError(f"a sparse constant is damaged: {reason}")


def _walk(shape: tuple[int, ...], sparsity: Table) -> list[tuple[int, int]]:
    """Each level's extent, and its stride in the dense tensor."""
    order, blocked = sparsity.traversal_order.tolist(), sparsity.block_map.tolist()
    count = len(shape) + len(blocked)
    if sorted(order) != list(range(count)) or len(sparsity.dim_metadata) != count:
        raise _damaged(f"it needs an order and a description for each of {count} levels")
    axes = [(extent, math.prod(shape[n + 1 :])) for n, extent in enumerate(shape)]
    for axis in blocked:
        block = sparsity.dim_metadata[order.index(len(axes))].dense_size
        if not 0 <= axis < len(shape) or block < 1 or axes[axis][0] % block:
            raise _damaged(f"blocks of {block} do not fit axis {axis} of {shape}")
        extent, stride = axes[axis]
        axes[axis] = extent // block, stride * block
        axes.append((block, stride))
    return [axes[n] for n in order]


def _integers(vector: Union) -> Array:
    if vector.tag not in INDEX_VECTORS:
        return np.empty(0, np.int32)
    values: Array = vector.read(INDEX_VECTORS[vector.tag]).values
    return values


def _children(level: Table, parents: int, extent: int) -> tuple[Array, Array]:
    """How many children each of the nodes above has, and the place of every child."""
    starts = _integers(level.array_segments).astype(np.int64)
    places = _integers(level.array_indices).astype(np.int64)
    counts = np.diff(starts)
    if starts.size != parents + 1 or starts[0] or starts[-1] != places.size or (counts < 0).any():
        raise _damaged("its segments do not cover its indices")
    if ((places < 0) | (places >= extent)).any():
        raise _damaged(f"an index is outside an axis of {extent}")
    return counts, places
