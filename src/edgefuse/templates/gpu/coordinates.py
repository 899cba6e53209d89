"""The coordinates of a work-item within a contraction's tile."""

from __future__ import annotations

from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.templates.gpu.tiles import Tile


@dataclass(frozen=True)
class ItemCoordinates:
    row: Expr
    """Below `row_items`: the first row that it loads."""
    column: Expr
    """Below `column_items`: which run of columns it loads, and has the results for."""
    slice: Expr
    chunk: Expr
    """Below `step_chunks`: which chunk of each step it takes."""
    result_row: Expr
    """The first row that it has results for."""
    neighbours: int
    """How many work-items in a row take consecutive chunks."""


def item_coordinates(tile: Tile, item: Expr, *, spread: bool) -> ItemCoordinates:
    """Neighbours share out a run of chunks, unless it is better to `spread` them over columns."""
    if tile.is_matrix:
        shape = (tile.slices, tile.row_items // 8, tile.column_items // 8, 8, 4)
        part, down, across, g, t = E.unflatten(item, E.exprs(shape))
        return ItemCoordinates(
            down * 8 + g, across * 8 + g, part, part * 4 + t, down * 8 + 2 * t, 4
        )
    neighbours = 1 if spread else tile.slices
    extents = (tile.slices // neighbours, tile.row_items, tile.column_items, neighbours)
    outer, row, column, inner = E.unflatten(item, E.exprs(extents))
    return ItemCoordinates(row, column, outer + inner, outer + inner, row, neighbours)
