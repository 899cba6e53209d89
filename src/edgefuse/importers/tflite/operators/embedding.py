"""Look-ups in tables. A quantized table stays quantized: only the rows read become floats."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, U8
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.importers.expectations import paired, shape_as
from edgefuse.importers.tflite.operators.indexing import reduce_segments
from edgefuse.importers.tflite.products import signed_weights
from edgefuse.importers.tflite.registry import Options, operator
from edgefuse.importers.tflite.tracer import Node

_MEAN, _SQRTN = 1, 2


def _per_row(vector: Value, rank: int) -> Value:
    return ops.expand_dims(vector, range(vector.ndim, rank))


def _scales_at(node: Node, table: Value, index: Value) -> Value:
    """The scales of the rows `index`, shaped to broadcast against them."""
    tensor = node.input(1)
    if tensor.blocks is not None:
        height, width = shape_as(table, "rows width")
        scales = ops.expand_dims(node.block_scales(tensor.blocks, height, width), [2])
        rows = ops.cast(ops.take(scales, index, 0, negative="clamp"), F32)
        spread = ops.broadcast_to(rows, (*rows.shape[:-1], tensor.blocks.size))
        return ops.reshape(spread, (*index.shape, width))
    if tensor.scales.size <= 1:
        return constant(tensor.scale)
    if tensor.axis != 0:
        raise ModelError(f"its table has scales along axis {tensor.axis}, not one for each row")
    scales = ops.take(constant(tensor.scales), index, 0, negative="clamp")
    return _per_row(scales, index.ndim + table.ndim - 1)


@operator("EMBEDDING_LOOKUP", note="tables of 8, 4 or 2 bits, with scales by row or by block")
def embedding_lookup(node: Node, index: Value, table: Value) -> Value:
    rows = ops.take(table, index, 0, negative="error")
    if table.dtype is node.output.dtype:
        return rows
    if node.input(1).zero_points.any():
        raise ModelError("its table must be quantized symmetrically")
    real = ops.cast(ops.cast(signed_weights(rows), I32), F32) * _scales_at(node, table, index)
    return ops.cast(real, node.output.dtype)


@operator(
    "EMBEDDING_LOOKUP_SPARSE",
    Options("EmbeddingLookupSparseOptions", 20, "combiner:i8"),
    types="float32",
    typed=4,
)
def embedding_lookup_sparse(
    node: Node, ids: Value, places: Value, dense_shape: Value, weights: Value, table: Value
) -> Value:
    bags = ops.sizes_of(dense_shape)[:-1]
    bag = ops.full(ids.shape, 0, I32)
    for extent, coordinate in paired("its axes and coordinates", bags, ops.unstack(places, 1)[:-1]):
        bag = bag * extent + ops.checked_index(coordinate, extent, "error")
    rows = ops.take(table, ids, 0, negative="error") * _per_row(weights, table.ndim)
    count = E.volume(bags)
    totals = reduce_segments("add", rows, bag, count)
    if node.options.combiner in (_MEAN, _SQRTN):
        squared = node.options.combiner == _SQRTN
        norm = reduce_segments("add", weights * weights if squared else weights, bag, count)
        norm = _per_row(ops.unary("sqrt", norm) if squared else norm, table.ndim)
        totals = ops.where(ops.equal(norm, 0), totals, totals / norm)
    return ops.reshape(totals, (*bags, *table.shape[1:]))


@operator("HASHTABLE_LOOKUP")
def hashtable_lookup(node: Node, wanted: Value, keys: Value, table: Value) -> tuple[Value, Value]:
    (count,) = shape_as(keys, "keys")
    if not E.agree(shape_as(table, "rows ...")[0], count):
        raise ModelError(f"it has {count} keys for {table.shape[0]} rows")
    # The keys are sorted, so this is a binary search: each step settles one bit of the place.
    place = ops.full(wanted.shape, 0, I32)
    for bit in reversed(range(int(count).bit_length())):
        further = ops.minimum(place + (1 << bit), count - 1)
        place = ops.where(ops.take(keys, further, 0, negative="clamp") <= wanted, further, place)
    hits = ops.equal(ops.take(keys, place, 0, negative="clamp"), wanted)
    rows = ops.take(table, place, 0, negative="clamp")
    return ops.where(_per_row(hits, rows.ndim), rows, 0), ops.cast(hits, U8)
