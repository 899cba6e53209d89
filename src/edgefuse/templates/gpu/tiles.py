"""The ways to divide a contraction among work-groups and work-items."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from edgefuse.target import Target
from edgefuse.target.costs import Occupancy
from edgefuse.templates.gpu.arithmetic import HALF_FMA, HALF_TERMS, MMA_S8, Arithmetic

STAGE_CHUNKS = 4
"""How far along the summed axis one stage in local memory reaches."""
LINE_CHUNKS = 8
"""The same for each slice, where warpgroups multiply."""
_MOST_STAGES = 6
_WARPGROUPS = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 3, 1), (2, 2, 1), (1, 1, 2), (1, 2, 2))
"""How many a work-group may have along its rows, along its columns, and along the sum."""
_MOST_ROUND_STEPS = HALF_TERMS // HALF_FMA.chunk


@dataclass(frozen=True)
class Problem:
    """`groups` products of `rows` by `columns`, summed over `chunks`, at one choice of sizes."""

    arithmetic: Arithmetic
    groups: int
    rows: int
    columns: int
    chunks: int
    loads: int = 1
    """Accesses that one chunk of the input takes."""
    windowed: bool = False
    packed: bool = True
    """Whether the weights are constants, laid out for the tile."""
    copies: bool = False
    """Whether both operands can be copied to local memory as they are."""
    work: int = 0
    """Further instructions that one chunk of the input takes, where the kernel computes it."""
    tap_chunks: int = 0
    """Where pointers are stepped: the chunks under one tap, which slices must share evenly."""
    sums_rows: bool = False
    """Whether each row has one more sum, for the weights' zero point."""
    normed: bool = False
    """Whether each row has two more, for a norm that is folded in."""


@dataclass(frozen=True)
class Tile:
    """The part of the output that one work-group computes."""

    is_matrix: bool
    item_rows: int
    item_columns: int
    """With `item_rows`, the chunks that a work-item loads at each step."""
    row_items: int
    column_items: int
    """With `row_items`, how many of those lie side by side. A warp has eight of each."""
    slices: int = 1
    """Parts of the sum that are computed apart, and then added in local memory."""
    unroll: int = 1
    """Steps whose loads are all in flight together."""
    stages: int = 0
    """Buffers in local memory that operands pass through on their way to registers."""
    image: bool = False
    """Whether packed weights are read as an image."""
    by_warpgroups: bool = False
    """Whether the tensor cores read the stages themselves, for four warps at once."""

    @property
    def rows(self) -> int:
        return self.item_rows * self.row_items

    @property
    def columns(self) -> int:
        return self.item_columns * self.column_items

    @property
    def is_uneven(self) -> bool:
        return (self.rows * self.columns).bit_count() > 1

    @property
    def items(self) -> int:
        return self.row_items * self.column_items * self.slices // (2 if self.is_matrix else 1)

    @property
    def step_chunks(self) -> int:
        """How far along the summed axis the whole group gets in one step."""
        return self.slices * (4 if self.is_matrix else 1)

    @property
    def round_chunks(self) -> int:
        """How far it gets in one turn of the main loop."""
        if self.by_warpgroups:
            return self.slices * LINE_CHUNKS
        return STAGE_CHUNKS if self.stages else self.step_chunks * self.unroll

    @property
    def row_pitch(self) -> int:
        """Of partial sums in local memory. Padding, here and below, spreads them over its banks."""
        return self.columns + 4 * self.is_matrix

    @property
    def slice_pitch(self) -> int:
        return self.rows * self.row_pitch + min(self.item_columns, 4)

    @property
    def moments_shape(self) -> tuple[int, int]:
        """Of a folded norm's sums in local memory: a row's parts, and words for all rows of one."""
        return self.round_chunks if self.by_warpgroups else self.slices, 2 * self.rows + 4

    def rounds_ahead(self, rounds: int) -> int:
        """How many are on their way to warpgroups. The products of two may be running."""
        return rounds if rounds <= self.stages else self.stages - 2

    def local_bytes(self, itemsize: int) -> int:
        parts = self.slices * self.slice_pitch * itemsize * (self.slices > 1)
        return parts + self.stages * (self.rows + self.columns) * self.round_chunks * 16

    def __str__(self) -> str:
        parts = [f"tile {self.rows}x{self.columns}", f"item {self.item_rows}x{self.item_columns}"]
        parts += ["weights as an image"] * self.image + ["by warpgroups"] * self.by_warpgroups
        counts = {"slices": self.slices, "steps at once": self.unroll, "stages": self.stages}
        return ", ".join(parts + [f"{n} {name}" for name, n in counts.items() if n > 1])


def ceil(a: int, b: int) -> int:
    return -(-a // b)


def _powers(low: int, high: int) -> list[int]:
    """The powers of two from `low`, up to the first that reaches `high`."""
    return [1 << n for n in range(low.bit_length() - 1, (max(high, low) - 1).bit_length() + 1)]


def round_steps(count: int, each: int = 1) -> int:
    """How many of a loop's `count` turns, of `each` steps, are written out as one round."""
    return max(n for n in range(1, _MOST_ROUND_STEPS // each + 1) if count % n == 0)


def count_groups(problem: Problem, tile: Tile) -> int:
    return problem.groups * ceil(problem.rows, tile.rows) * ceil(problem.columns, tile.columns)


def registers(problem: Problem, tile: Tile, limits: Occupancy) -> int:
    totals = tile.item_rows * tile.item_columns * (2 if tile.is_matrix else 1)
    if tile.by_warpgroups:  # No operand passes through registers, but results wait there.
        return 2 * limits.fixed_registers + totals * 3 // 2
    totals += totals // 2 * (problem.arithmetic is HALF_FMA) + 4 * tile.item_rows * problem.normed
    chunks = (tile.item_rows * min(problem.loads, 3) + tile.item_columns) * tile.unroll
    places = 2 * tile.item_rows * problem.windowed * (not tile.stages)
    used = limits.fixed_registers + totals + limits.chunk_registers * chunks + places
    if tile.slices > 1 and limits.slice_registers:
        used += limits.slice_registers + tile.item_rows * problem.sums_rows
    return ceil(used, limits.register_step) * limits.register_step


def _local_bytes(problem: Problem, tile: Tile) -> int:
    """The tile's own, and those of a folded norm."""
    itemsize = max(problem.arithmetic.element.itemsize, 4)
    return tile.local_bytes(itemsize) + 4 * math.prod(tile.moments_shape) * problem.normed


def _shapes(problem: Problem, target: Target) -> Iterator[Tile]:
    """Every tile, before the choice of how its operands arrive."""
    matrix, desktop = problem.arithmetic.is_matrix, target.fast_local_memory
    unit, largest = (8 if matrix else 1), (8 if desktop else 4)
    sizes = [64, 128, 256, 512] if desktop else [n for n in (32, 64) if n > target.subgroup_size]
    sizes = [n for n in sizes or [64] if n <= target.max_group_size]
    sizes = sizes or [1 << (target.max_group_size.bit_length() - 1)]
    # Where local memory is slow, slices are only for what would leave part of the GPU idle.
    register_tiles = problem.groups * ceil(problem.rows, 4) * ceil(problem.columns, 4)
    idle = target.compute_units * (target.busy_items - 1) // register_tiles
    idle += target.busy_items > 1
    most_slices = min(problem.chunks // (4 if matrix else 1), 256 if desktop else 4 * idle, 256)
    for item_rows, item_columns in product(
        _powers(1, min(largest, ceil(problem.rows, unit))),
        _powers(
            1 + (matrix or problem.arithmetic is HALF_FMA),
            min(largest, ceil(problem.columns, unit)),
        ),
    ):
        if not matrix and item_columns < min(problem.columns, 4) and problem.rows > 4:
            continue
        for items, column_items in product(
            sizes, _powers(unit, min(64, ceil(problem.columns, item_columns)))
        ):
            rest = items * (1 + matrix) // column_items
            for slices in _powers(1, most_slices):
                row_items = rest // slices
                spare = row_items > unit and row_items * item_rows >= 2 * problem.rows
                fits = row_items >= unit and problem.tap_chunks % slices == 0
                if fits and not (spare and items > sizes[0]):
                    yield Tile(matrix, item_rows, item_columns, row_items, column_items, slices)
    if matrix:
        yield from _uneven_shapes(problem, target)


def _uneven_shapes(problem: Problem, target: Target) -> Iterator[Tile]:
    """Sides that are no powers of two, where large tiles make only a few for each compute unit.
    One such may fill them all evenly."""
    for shape in product((3, 4, 5, 6), (4, 8), (8, 16, 32), (8, 16, 24, 32), (1, 2, 4)):
        tile = Tile(True, *shape)
        if (
            tile.is_uneven
            and 128 <= tile.items <= target.max_group_size
            and 0.5 < count_groups(problem, tile) / target.compute_units <= 4
        ):
            yield tile


def _warpgroup_shapes(problem: Problem) -> Iterator[Tile]:
    for down, across, slices in _WARPGROUPS:
        # One tall warpgroup beats two short ones.
        for item_rows, item_columns in product(range(2 if down == 1 else 9, 21), (2, 4)):
            tile = Tile(True, item_rows, item_columns, 8 * down, 32 * across, slices)
            exists = problem.arithmetic is not MMA_S8 or item_rows <= 4 or item_rows % 2 == 0
            is_filled = tile.rows - tile.row_items < max(problem.rows, 16)
            if exists and is_filled and tile.columns - 64 < problem.columns:
                yield replace(tile, stages=1, by_warpgroups=True)


def _warpgroup_tiles(problem: Problem, target: Target) -> Iterator[Tile]:
    """With the stages that fit if a compute unit holds one work-group, and if it holds two."""
    for tile in _warpgroup_shapes(problem):
        rounds, rest = ceil(problem.chunks, tile.round_chunks), replace(tile, stages=0)
        others = _local_bytes(problem, rest)
        each, room = tile.local_bytes(4) - rest.local_bytes(4), target.unit_local_bytes
        alone, shared = (min((room // n - others) // each, rounds, _MOST_STAGES) for n in (1, 2))
        if count_groups(problem, tile) <= target.compute_units:
            # Were there room for two, a launch that starts early would fill idle units twice.
            counts = {max(alone, (room // 2 - others) // each + 1)}
        else:
            counts = {alone, shared}
        yield from (replace(tile, stages=n) for n in sorted(counts) if n >= min(rounds, 3))


def _tiles(problem: Problem, target: Target) -> Iterator[Tile]:
    itemsize = problem.arithmetic.element.itemsize
    for shape in _shapes(problem, target):
        tiles = [shape]
        if target.fast_local_memory:
            steps = ceil(problem.chunks, shape.step_chunks)
            unrolls = {ceil(steps, ceil(steps, most)) for most in (2, 3, 5)} - {1}
            tiles += [replace(shape, unroll=n) for n in sorted(unrolls) if problem.loads <= 4]
            if shape.slices == 1 and itemsize <= 4 and min(shape.rows, shape.columns) >= 16:
                room = target.unit_local_bytes // 4 // replace(shape, stages=1).local_bytes(4)
                deep = problem.copies and target.has_async_copies
                tiles.append(replace(shape, stages=max(2, min(room, 4 if deep else 2))))
        yield from tiles
    is_plain = problem.arithmetic.is_matrix and problem.copies and not problem.sums_rows
    if target.has_warpgroups and is_plain:
        yield from _warpgroup_tiles(problem, target)


def candidates(problem: Problem, target: Target) -> Iterator[Tile]:
    limits = target.costs.occupancy
    assert limits is not None
    for tile in _tiles(problem, target):
        fits = _local_bytes(problem, tile) <= target.local_memory_bytes
        most = limits.unrolled_registers if tile.unroll > 1 else limits.item_registers
        most = min(most, limits.unit_registers // tile.items)
        if fits and registers(problem, tile, limits) <= most:
            yield tile
