"""A contraction's weights, laid out in the order that one tile's work-items load them.

A *slot* is one vector load. The slots of a tile run over: runs of `neighbours` chunks, a
work-item's columns, `column_items`, and the chunks of the run. So neighbouring work-items read
neighbouring slots. The product's other tiles share that packing, and look each chunk up in it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I8, I32, Array, DType
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.arithmetic import HALF_FMA, MMA_TF32, rounded_to_tf32
from edgefuse.templates.gpu.coordinates import ItemCoordinates
from edgefuse.templates.gpu.operands import Operands
from edgefuse.templates.gpu.tiles import LINE_CHUNKS, Tile

_TEXELS = (F16, F32, I32)


def _order(tile: Tile) -> tuple[int, int, int]:
    """All that the order of a tile's slots depends on."""
    near = LINE_CHUNKS if tile.by_warpgroups else 4 if tile.is_matrix else tile.slices
    return tile.item_columns, tile.column_items, near


class Packing:
    """Constant weights, packed for the first of `tiles`."""

    def __init__(self, operands: Operands, tiles: Sequence[Tile]) -> None:
        assert operands.data is not None
        tile = self.tile = tiles[0]
        self.operands, self.context = operands, operands.context
        self.is_paired = tile.is_matrix and not any(x.by_warpgroups for x in tiles)
        """Whether two columns share two slots, word about, as a warp's instruction takes them."""
        data = self._converted(operands.data)
        self._neighbours = _order(tile)[-1]
        self._tiles = -(-data.shape[1] // tile.columns)
        grain = tile.round_chunks if tile.stages else self._neighbours
        self._slots = -(-int(operands.chunks) // grain) * grain * tile.columns
        """Of one tile."""
        self._buffer = self.context.constant("weights", self._packed(data), operands.w)
        texels = self._slots * self._tiles * data.shape[0]
        self._is_image = (
            tile.image
            and self._buffer.dtype in _TEXELS
            and texels <= self.context.target.max_texels
        )
        self.sums: ir.Buffer | None = None
        """For each column, what the input's zero point adds to its packed products."""
        if operands.arithmetic.is_packed and operands.x_zero:
            sums = data.reshape(*data.shape[:2], -1).sum(-1, np.int64) * -operands.x_zero
            self.sums = self.context.constant("offsets", sums.astype(np.int32), operands.w)

    def _converted(self, data: Array) -> Array:
        arithmetic = self.operands.arithmetic
        if arithmetic.element is I8:
            held = arithmetic.bytes[1].numpy
            return data if data.dtype == held else (data.view(np.uint8) ^ 0x80).view(held)
        return rounded_to_tf32(data) if arithmetic is MMA_TF32 else data

    def _packed(self, data: Array) -> Array:
        operands, tile, size = self.operands, self.tile, self.operands.arithmetic.chunk
        groups, columns, channels = *data.shape[:2], data.shape[-1]
        chunks, pitch = self._slots // tile.columns, int(operands.pitch)
        padded = np.zeros((groups, self._tiles * tile.columns, chunks * size), data.dtype)
        taps = data.reshape(groups, columns, -1, channels)
        if pitch != channels:
            taps = np.pad(taps, [(0, 0)] * 3 + [(0, pitch - channels)])
        padded[:, :columns, : taps[0, 0].size] = taps.reshape(groups, columns, -1)
        if operands.arithmetic is HALF_FMA:
            # Two columns share two slots, half about. Each slot has half of their chunk.
            pairs = padded.reshape(groups, -1, 2, chunks, 2, size // 2)
            padded = pairs.transpose(0, 1, 4, 3, 5, 2).reshape(padded.shape)
        if operands.arithmetic.is_packed:
            padded = padded.view(np.int32)
        outer = (groups * self._tiles, tile.column_items)
        if self.is_paired:
            split = padded.reshape(*outer, tile.item_columns // 2, 2, chunks // 4, 4, 2, 2)
            return split.transpose(0, 4, 2, 6, 1, 5, 7, 3).copy()
        near = self._neighbours
        split = padded.reshape(*outer, tile.item_columns, chunks // near, near, 4)
        return split.transpose(0, 3, 2, 1, 4, 5).copy()

    def slot(
        self, group: Expr, column_tile: Expr, number: Expr, exists: Expr | None = None
    ) -> Expr:
        """The four lanes of one of a tile's slots; zeros past its last."""
        first = (group * self._tiles + column_tile) * self._slots + number
        exists = number < self._slots if exists is None else exists
        if self._is_image:
            inside = first - number + E.minimum(number, self._slots - 1)
            texel = instructions.read_texel(self.context.builder, self._buffer, inside)
            value = E.select(exists, texel, 0)
        else:
            value = ir.load(self._buffer, first * 4 + E.lane(4), exists)
        arithmetic = self.operands.arithmetic
        if arithmetic.is_packed:
            return value
        return value.cast(arithmetic.element) - self.operands.w_zero

    def find(self, group: Expr, column: Expr, chunk: Expr) -> Expr:
        """The slot of a column's chunk. A column past the last tile stands for one inside it."""
        tile, near = self.tile, self._neighbours
        run, within = column // tile.item_columns, column % tile.item_columns
        column_tile = E.minimum(run // tile.column_items, self._tiles - 1)
        place = within * tile.column_items + run % tile.column_items
        number = (chunk // near * tile.columns + place) * near + chunk % near
        return self.slot(group, column_tile, number, chunk < self._slots // tile.columns)


class TileWeights:
    """The weights as one tile's work-items load them."""

    def __init__(
        self, operands: Operands, tile: Tile, coordinates: ItemCoordinates, packing: Packing | None
    ) -> None:
        self.operands, self.tile, self.coordinates = operands, tile, coordinates
        self._packing = packing
        self.in_order = packing if packing and _order(packing.tile) == _order(tile) else None
        """The packing, if its slots are in this tile's order."""
        self._starts: list[Expr] = []

    def chunks(self, group: Expr, first: Expr, count: int, chunk: Expr) -> list[Expr]:
        """What the slots of `count` columns hold, from `first`, which is a multiple of it."""
        if self._packing is None:
            return self.operands.weight_chunks(group, first, count, chunk)
        return [self._packing.find(group, first + n, chunk) for n in range(count)]

    def columns(self, step: Expr, read: Callable[[Expr], Expr]) -> list[Expr]:
        """This work-item's chunk of each of its columns, given how to `read` a slot."""
        tile, coordinates, near = self.tile, self.coordinates, self.coordinates.neighbours
        chunk = step * tile.step_chunks + coordinates.chunk
        first = chunk // near * near * tile.columns + coordinates.column * near + chunk % near
        stride = tile.column_items * near
        starts = self._starts or [E.as_expr(n * stride) for n in range(tile.item_columns)]
        return self._unpaired([read(first + start) for start in starts])

    def keep_apart(self) -> None:
        """Reads the later columns through a second pointer. Mesa spends instructions on each
        distinct offset from a pointer, and both then have the same offsets."""
        tile, builder = self.tile, self.operands.context.builder
        own = self.coordinates.column * self.coordinates.neighbours
        stride = tile.column_items * self.coordinates.neighbours
        half = -(-tile.item_columns // 2)
        later = builder.let("slot", own + half * stride) - own
        self._starts = [n // half * later + n % half * stride for n in range(tile.item_columns)]

    def _unpaired(self, slots: list[Expr]) -> list[Expr]:
        if not (self._packing and self._packing.is_paired):
            return slots
        slots = [ir.splat(slot, 4) for slot in slots]
        pairs = zip(slots[::2], slots[1::2], strict=True)
        return [ir.shuffle(a, range(n, 8, 2), b) for a, b in pairs for n in (0, 1)]

    def load(self, group: Expr, column_tile: Expr, step: Expr) -> list[Expr]:
        """`columns`, from global memory."""
        tile = self.tile
        if packing := self.in_order:
            return self.columns(step, lambda number: packing.slot(group, column_tile, number))
        first = column_tile * tile.columns + self.coordinates.column * tile.item_columns
        chunk = step * tile.step_chunks + self.coordinates.chunk
        return self._unpaired(self.chunks(group, first, tile.item_columns, chunk))

    def correction(self, group: Expr, column: Expr, dtype: DType) -> Expr:
        """What the input's zero point adds to a sum of packed products."""
        operands, advance = self.operands, self.tile.round_chunks
        if self._packing is None or self._packing.sums is None:
            return E.const(0, dtype)
        terms = -(-int(operands.chunks) // advance) * advance * operands.arithmetic.chunk
        both = E.const(terms * operands.x_zero * operands.w_zero, I32)
        return ir.load(self._packing.sums, group * operands.columns + column) + both
