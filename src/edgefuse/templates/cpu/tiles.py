"""Register tiles, a few rows of the input by a few vectors of columns: their size and place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from edgefuse import expr as E
from edgefuse.dtypes import DType
from edgefuse.expr import Dim, Expr
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.formats import OperandFormat

_MOST_ROWS = 14
_ANY_EXTENT = 960
_BYTES_A_CYCLE = 16
"""The most that a core reads from beyond its own caches."""
_WORTH_A_TILE = 0.05
"""The share of repeated rows from which a lower tile is worth its code."""
MANY_ROWS = 512
"""From this many rows, those that the last tile wastes do not count."""
MOST_POINTERS = 8
"""The most rows whose addresses each need a register, or that may share a set of the cache."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.rows}x{self.width}"


def by_lane(target: Target) -> bool:
    """Whether a multiply can take one lane of a register, so that inputs are loaded as vectors."""
    return target.has_feature("neon")


def copied_lanes(target: Target, dtype: DType, extent: Dim) -> int:
    """Elements that a loop copies in one round. On NEON, counting takes as long as a vector."""
    vectors = 4 if by_lane(target) and isinstance(extent, int) else 1
    return vectors * target.vector_bytes // dtype.itemsize


def covered(extent: Dim) -> int:
    """The extent to choose a tile for. A symbol gets one that is good for any value."""
    return extent if isinstance(extent, int) else _ANY_EXTENT


def heights(extent: Dim, stride: Dim | Expr, itemsize: int, *, overruns: bool = False) -> range:
    """How high a tile can be whose rows are `stride` elements apart. Those of a symbolic extent
    each need a pointer, unless the last tile `overruns` the extent."""
    step = E.as_expr(stride)
    even = isinstance(extent, int) or (overruns and E.hint(extent) >= MANY_ROWS)
    plain = even and step.is_const and step.value * itemsize % 4096
    return range(1, (_MOST_ROWS if plain else MOST_POINTERS) + 1)


def lower_heights(tile: Tile, extent: Dim) -> tuple[int, ...]:
    """Lower tiles that are worth their code, for the last rows of a symbolic extent."""
    if isinstance(extent, int) or E.hint(extent) >= MANY_ROWS or tile.rows == 1:
        return ()
    return (1, tile.rows // 2) if tile.rows >= 4 else (1,)


def last_height(tile: Tile, extent: Dim) -> tuple[int, ...]:
    """As `lower_heights`, for a short, fixed extent: a last tile that repeats no rows."""
    if not isinstance(extent, int) or -extent % tile.rows < _WORTH_A_TILE * extent:
        return ()
    return (extent % tile.rows,)


@lru_cache(maxsize=1024)
def choose_tile(
    target: Target,
    format: OperandFormat,
    rows: int,
    columns: int,
    heights: range,
    *,
    whole: bool = False,
    large: bool = False,
) -> Tile:
    """The tile that covers `rows` by `columns` in the fewest cycles, without spilling.

    With `whole`, the last panel is as wide as the others, whatever it needs. `large` weights
    get the same panels for any number of rows, if that costs next to nothing. Two programs for one
    model then share them.
    """
    lanes = format.lanes(target)
    vectors = -(-columns // lanes)
    spare = 1 + (format.total.is_integer and not target.has_dot4) * (1 + by_lane(target))
    spare += 2 * format.is_long

    def step(height: int, count: int) -> float:
        # Two multiplies and two loads a cycle, four cycles of latency, and the cache's traffic.
        height += height % 2 * format.paired
        bound = max(height * count / 2, (height + count) / 1.8, 4)
        if format.is_long:  # The broadcasts of the input share a pipe with the widening sums.
            bound = max(bound, height * (count + 2.5) / 4)
        elif format.dot == "s8s8" and not format.paired:
            # A Cortex-A76 takes in few instructions a cycle, so loads hold up a small tile's dots.
            return (
                max(bound, 0.37 * (height * count + height / 2 + 1.5 * count + 1.5)) + 0.3
                if count
                else 0
            )
        return bound + 0.05 * height + 0.2 * count + 0.3 if count else 0

    def cycles(tile: Tile) -> float:
        full, rest = divmod(vectors, tile.vectors)
        last = tile.vectors if whole and rest else rest
        return -(-rows // tile.rows) * (
            full * step(tile.rows, tile.vectors) + step(tile.rows, last)
        )

    def registers(height: int, count: int) -> int:
        if format.paired:
            return (height + height % 2 + 2) * count + 3
        return (height + 1) * count + spare + height * by_lane(target)

    candidates = [
        Tile(height, count, lanes)
        for height in heights
        for count in range(1, min(vectors, 8) + 1)
        if height <= rows and registers(height, count) <= target.vector_registers
        if count % format.joined == 0 or count == vectors
    ]
    best = min(candidates, key=cycles)
    if not large:
        return best
    usual = choose_tile(target, format, _ANY_EXTENT, columns, range(1, MOST_POINTERS + 1))
    alike = min([tile for tile in candidates if tile.vectors == usual.vectors], key=cycles)
    reading = vectors * target.vector_bytes / _BYTES_A_CYCLE
    return alike if cycles(alike) <= 1.03 * max(cycles(best), reading) else best


def first_row(context: KernelContext, tile: Tile, number: Expr, extent: Dim) -> Expr:
    """Where the tile `number` starts in `range(extent)`."""
    start = number * tile.rows
    if isinstance(extent, int) and extent % tile.rows:
        last = extent - tile.rows
        return context.builder.let("first", E.minimum(start, last), below=last + 1)
    return start


def rows_left(rows: int, start: Expr, extent: Dim) -> Expr:
    """How many rows there are from a tile's first on. In a constant extent every tile is full."""
    return E.const(rows) if isinstance(extent, int) else E.as_expr(extent) - start


def tile_span(
    context: KernelContext, rows: int, number: Expr, extent: Dim
) -> tuple[Expr, Callable[[E.Operand], Expr]]:
    """For inputs that may be read past their end: where a tile starts, and where its results go.

    A symbolic extent may be shorter than the tile. The rows past it then go to the last place, so
    they must be stored backwards, for the true last row to overwrite them.
    """
    if isinstance(extent, int):
        start = first_row(context, Tile(rows, 1, 1), number, extent)
        return start, lambda row: start + row
    let = context.builder.let
    start = let("first", E.maximum(E.minimum(number * rows, extent - rows), 0), below=extent)
    return start, lambda row: let("place", E.minimum(start + row, extent - 1), below=extent)


def run_start(run: int, width: Dim, number: Expr) -> Expr:
    """The first pixel of one of the runs that cover an image, line after line."""
    each = E.ceil_div(width, run)
    return number // each * width + number % each * run


def tile_rows(
    context: KernelContext, tile: Tile, number: Expr, extent: Dim
) -> Callable[[E.Operand], Expr]:
    """Where each row of the tile `number` is in `range(extent)`. None is outside it: the last
    tile overlaps the one before or, if the extent is a symbol, repeats its last row."""
    builder = context.builder
    if isinstance(extent, int):
        start = first_row(context, tile, number, extent)
        return lambda row: start + row

    def clamp(row: E.Operand) -> Expr:
        return builder.let("row", E.minimum(number * tile.rows + row, extent - 1), below=extent)

    known = {E.const(row): clamp(row) for row in range(tile.rows)}
    return lambda row: known[E.as_expr(row)] if E.as_expr(row).is_const else clamp(row)
