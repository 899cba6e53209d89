"""Operators that move elements by a fixed rule. Each becomes index arithmetic."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value
from edgefuse.importers.expectations import positive, shape_as
from edgefuse.importers.tflite.operators.padding import amounts_of
from edgefuse.importers.tflite.registry import Options, operator
from edgefuse.importers.tflite.tracer import Node


@operator("RESHAPE", Options("ReshapeOptions", 17, "new_shape:[i32]"))
def reshape(node: Node, x: Value, shape: Value | None = None) -> Value:
    sizes: list[Dim]
    if shape is not None and shape.ndim == 1 and shape.dtype.is_integer:
        sizes = ops.sizes_of(shape)
    else:
        sizes = node.options.new_shape.tolist()
        sizes = [] if sizes == [0] else sizes  # Old converters wrote a scalar's shape so.
    return ops.reshape(x, sizes)


@operator("TRANSPOSE")
def transpose(node: Node, x: Value, order: Value) -> Value:
    return ops.transpose(x, ops.sizes_of(order))


@operator("SQUEEZE", Options("SqueezeOptions", 30, "squeeze_dims:[i32]"))
def squeeze(node: Node, x: Value) -> Value:
    return ops.squeeze(x, node.options.squeeze_dims.tolist() or None)


@operator("EXPAND_DIMS")
def expand_dims(node: Node, x: Value, axis: Value) -> Value:
    return ops.expand_dims(x, ops.sizes_of(axis))


@operator("TILE")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    return ops.tile(x, ops.sizes_of(repeats))


@operator("BROADCAST_TO")
def broadcast_to(node: Node, x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, ops.sizes_of(shape))


@operator("REVERSE_V2")
def reverse(node: Node, x: Value, axes: Value) -> Value:
    return ops.flip(x, ops.sizes_of(axes))


@operator("SPACE_TO_DEPTH", Options("SpaceToDepthOptions", 19, "block_size:i32"))
def space_to_depth(node: Node, x: Value) -> Value:
    batch, height, width, depth = shape_as(x, "N H W C")
    block = positive("the block size", node.options.block_size)
    rows, columns = height // block, width // block
    tiles = ops.reshape(x, (batch, rows, block, columns, block * depth))
    moved = ops.transpose(tiles, (0, 1, 3, 2, 4))
    return ops.reshape(moved, (batch, rows, columns, block * block * depth))


@operator("DEPTH_TO_SPACE", Options("DepthToSpaceOptions", 94, "block_size:i32"))
def depth_to_space(node: Node, x: Value) -> Value:
    batch, rows, columns, packed = shape_as(x, "N H W C")
    block = positive("the block size", node.options.block_size)
    depth = packed // (block * block)
    tiles = ops.reshape(x, (batch, rows, columns, block, block * depth))
    moved = ops.transpose(tiles, (0, 1, 3, 2, 4))
    return ops.reshape(moved, (batch, rows * block, columns * block, depth))


def _block_shape(x: Value, block: Value) -> list[int]:
    sizes = [int(size) for size in ops.sizes_of(block)]
    if len(sizes) >= x.ndim or min(sizes, default=1) < 1:
        raise ModelError(f"blocks of {sizes} do not fit shape {x.shape}")
    return sizes


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(node: Node, x: Value, block: Value, paddings: Value) -> Value:
    sizes = _block_shape(x, block)
    rank, rest = len(sizes), x.shape[1 + len(sizes) :]
    x = ops.pad(x, [(0, 0), *amounts_of(paddings), *[(0, 0)] * len(rest)], node.output.zero)
    coarse = [extent // size for extent, size in zip(x.shape[1:], sizes, strict=False)]
    tiled = [n for pair in zip(coarse, sizes, strict=True) for n in pair]
    tiles = ops.reshape(x, (x.shape[0], *tiled, E.volume(rest)))
    order = (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), -1)
    return ops.reshape(ops.transpose(tiles, order), (x.shape[0] * E.volume(sizes), *coarse, *rest))


@operator("BATCH_TO_SPACE_ND")
def batch_to_space(node: Node, x: Value, block: Value, crops: Value) -> Value:
    sizes = _block_shape(x, block)
    rank, batch = len(sizes), x.shape[0] // E.volume(sizes)
    coarse, rest = x.shape[1 : 1 + rank], x.shape[1 + rank :]
    tiles = ops.reshape(x, (*sizes, batch, *coarse, E.volume(rest)))
    order = (rank, *(n for axis in range(rank) for n in (rank + 1 + axis, axis)), -1)
    fine = [extent * size for extent, size in zip(coarse, sizes, strict=True)]
    whole = ops.reshape(ops.transpose(tiles, order), (batch, *fine, *rest))
    cuts = [(-lead, -trail) for lead, trail in amounts_of(crops)]
    return ops.pad(whole, [(0, 0), *cuts, *[(0, 0)] * len(rest)])
