"""How attention is divided among work-groups and work-items, and what each way should cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Literal

from edgefuse.dtypes import F32, DType
from edgefuse.target import Target
from edgefuse.templates.gpu.arithmetic import Arithmetic
from edgefuse.templates.gpu.ranking import MOST_CANDIDATES
from edgefuse.templates.gpu.tiles import ceil

Form = Literal["matrix", "blocks", "dots"]


@dataclass(frozen=True)
class Tile:
    """The rows that one work-group takes. A row is one query of one head.

    A *team* of work-items shares a few rows, and each member keeps some of their columns.
    """

    form: Form
    item_rows: int
    row_items: int
    """Teams that lie side by side."""
    team: int
    item_keys: int
    """Scores that a work-item holds for each of its rows, in one round."""
    slices: int = 1
    """Sets of teams that take different keys, and whose results are merged in local memory."""
    stages: int = 0
    """Rounds of keys and values that local memory has room for, if they pass through it."""

    @property
    def rows(self) -> int:
        return self.item_rows * self.row_items

    @property
    def items(self) -> int:
        return self.row_items * self.team * self.slices

    @property
    def slice_keys(self) -> int:
        return self.item_keys * (1 if self.form == "dots" else self.team)

    @property
    def keys(self) -> int:
        """Of one round."""
        return self.slice_keys * self.slices

    @property
    def weight_pitch(self) -> int:
        """Of the weights that blocks pass through local memory. Padding spreads them over banks."""
        return self.rows + self.item_rows

    def __str__(self) -> str:
        parts = [f"tile {self.rows}x{self.keys}", f"item {self.item_rows}x{self.item_keys}"]
        parts += [f"teams of {self.team}", *[f"{self.slices} slices"] * (self.slices > 1)]
        return ", ".join(parts + [f"{self.stages} stages"] * bool(self.stages))


def stage_words(keys: int, chunks: int) -> int:
    """An odd number of chunks to a key spreads neighbouring keys over the memory's banks."""
    return keys * (chunks | 1) * 4


def record_words(columns: int) -> int:
    """For a row's columns, its peak and its weight. Padding spreads rows over the banks."""
    return ceil(columns, 8) * 8 + 8


@dataclass(frozen=True)
class Sizes:
    """What a tile's memory follows from."""

    target: Target
    arithmetic: Arithmetic
    depth: int
    columns: int

    def element(self, tile: Tile) -> DType:
        return self.arithmetic.element if tile.form == "matrix" else F32

    def chunks(self, tile: Tile) -> tuple[int, int]:
        """The 16-byte chunks of a key and of a value, with their padding."""
        lanes = 16 // self.element(tile).itemsize
        steps = {"matrix": (2, 2), "blocks": (1, tile.team), "dots": (tile.team, tile.team)}
        keys, values = steps[tile.form]
        return ceil(self.depth, lanes * keys) * keys, ceil(self.columns, lanes * values) * values

    def merged(self, tile: Tile) -> int:
        """How many results for each row meet in local memory."""
        return tile.items // self.target.subgroup_size if tile.form == "dots" else tile.slices

    def shared_words(self, tile: Tile) -> int:
        """Local memory for the stages, which then serves to merge some rows at a time."""
        stages = sum(stage_words(tile.keys, n) for n in self.chunks(tile)) * tile.stages
        count = self.merged(tile)
        one_row = count * tile.row_items * record_words(self.columns) * (count > 1)
        all_rows = one_row * tile.item_rows
        return max(stages, all_rows if 8 * all_rows <= self.target.local_memory_bytes else one_row)

    def registers(self, tile: Tile) -> int:
        keys, values = self.chunks(tile)
        totals = 16 // self.element(tile).itemsize * values // tile.team
        held = tile.item_rows * (totals + tile.item_keys + 2)
        if tile.form == "matrix":
            return 36 + held + tile.item_rows * keys
        if tile.form == "dots":
            loaded = tile.item_rows * keys + tile.item_keys * (keys + values)
            return 24 + held + 4 * loaded // tile.team
        return 12 + held + 2 * (tile.item_rows + tile.item_keys)

    def local_bytes(self, tile: Tile) -> int:
        words = self.shared_words(tile)
        if tile.form == "blocks":
            words += tile.keys * tile.weight_pitch
            words += 2 * tile.items * tile.item_rows * (not self.target.has_shuffles)
        return 4 * words

    def fits(self, tile: Tile) -> bool:
        target, limits = self.target, self.target.costs.occupancy
        assert limits is not None
        return (
            tile.items <= target.max_group_size
            and self.local_bytes(tile) <= target.local_memory_bytes
            and self.registers(tile)
            <= min(limits.item_registers, limits.unit_registers // tile.items)
        )


@dataclass(frozen=True)
class Problem:
    """`heads` of keys, each with `rows`, at one choice of sizes."""

    sizes: Sizes
    heads: int
    rows: int
    keys: int
    causal: bool = False
    """Whether later rows see more keys."""


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _matrix_tiles() -> Iterator[Tile]:
    for rows, warps, keys, slices in product((2, 4), range(1, 9), (4, 8, 16), (1, 2, 3, 4, 8)):
        for stages in (1, 2) if warps * slices >= 2 else ():
            yield Tile("matrix", rows, 8 * warps, 4, keys, slices, stages)


def _block_tiles(sizes: Sizes) -> Iterator[Tile]:
    target, widest = sizes.target, _power_above(ceil(sizes.columns, 4))
    desktop = target.fast_local_memory
    most = min(target.subgroup_size if target.has_shuffles else 64, max(widest, 4))
    teams = [n for n in (4, 8, 16, 32, 64) if min(most, max(widest // 4, 8)) <= n <= most]
    counts = (64, 128, 256) if desktop else (min(64, _power_above(target.max_group_size + 1) // 2),)
    for items, team, slices in product(counts, teams, (1, 2, 4, 8, 16)):
        for rows, keys, stages in product((1, 2, 4, 8), (1, 2, 4), range(1 + desktop)):
            if team * slices <= items:
                yield Tile("blocks", rows, items // (team * slices), team, keys, slices, stages)


def cycles(problem: Problem, tile: Tile) -> float:
    """A compute unit's time, from the throughput that its groups need and the latency that they
    cannot hide."""
    sizes, target = problem.sizes, problem.sizes.target
    cost, limits = target.costs.tiles, target.costs.occupancy
    assert cost is not None and limits is not None
    (keys, values), subgroups = sizes.chunks(tile), ceil(tile.items, target.subgroup_size)
    share = ceil(problem.heads * ceil(problem.rows, tile.rows), target.compute_units)
    resident = min(
        limits.unit_registers // (tile.items * sizes.registers(tile)),
        target.unit_local_bytes // max(sizes.local_bytes(tile), 1),
    )
    # What one subgroup does in a round.
    columns = 16 // sizes.element(tile).itemsize * values // tile.team
    instructions = 40.0 + tile.item_rows * (7 * tile.item_keys + columns + 2 * tile.team + 10)
    if tile.form == "matrix":
        pairs = tile.item_rows * tile.slice_keys * (keys + values) / 32
        instructions += pairs * cost.matrix_product
        accesses, waits = tile.slice_keys * (keys + values) / 8, 1.5 if tile.stages == 1 else 0.8
    else:
        chunks = tile.item_keys * (keys + values)
        others = tile.item_rows * keys + tile.slice_keys * ceil(tile.item_rows, 4)
        instructions += 4 * tile.item_rows * chunks + cost.load * (chunks + others)
        apart = tile.item_keys * keys * tile.team * (not tile.stages)
        accesses = cost.local_access * (chunks + others) + apart * target.fast_local_memory
        waits = 1.0 if tile.stages else ceil(tile.item_keys * keys, 16) + ceil(tile.slice_keys, 16)
    traffic = 16 * tile.keys * (keys + values) / cost.bandwidth
    issued = math.ceil(share * subgroups / cost.issued) * instructions
    busy = math.hypot(issued, share * subgroups * accesses, share * traffic)
    waves = ceil(share, resident)
    each = math.hypot(busy, waves * (instructions + waits * cost.staged_latency))
    each *= 1.2 if tile.form == "matrix" and tile.item_keys < 16 else 1
    each_slice = 30 if tile.form == "matrix" else 10
    joining = (tile.slices > 1) * tile.item_rows * (cost.join_latency + each_slice * tile.slices)
    # The busiest unit has the longest walk, and others that are ever shorter.
    keys = problem.keys * (share + 1) // (2 * share) if problem.causal else problem.keys
    return ceil(keys, tile.keys) * each + waves * (cost.start_latency + joining)


def candidates(sizes: Sizes) -> list[Tile]:
    matrix = [*filter(sizes.fits, _matrix_tiles())] if sizes.arithmetic.is_matrix else []
    return matrix or [*filter(sizes.fits, _block_tiles(sizes))]


def has_tiles(sizes: Sizes) -> bool:
    return any(map(sizes.fits, _block_tiles(sizes)))


@lru_cache(maxsize=256)
def ranked(problem: Problem) -> tuple[Tile, ...]:
    """The tiles worth trying, from the one that should be fastest."""
    tiles = sorted(candidates(problem.sizes), key=lambda tile: cycles(problem, tile))
    return tuple(tiles[:MOST_CANDIDATES])


@lru_cache(maxsize=256)
def for_few_rows(sizes: Sizes, most: int, items: int = 256) -> Tile:
    """A tile whose slices share out the keys, for some divisor of `most` rows."""
    target, widest = sizes.target, _power_above(ceil(max(sizes.depth, sizes.columns), 4))
    counts = [n for n in range(min(most, 8), 0, -1) if most % n == 0]
    if target.has_shuffles:
        team = min(max(widest // 2, 1), target.subgroup_size)
        shapes = product((items, items // 2), counts, (4, 2, 1))
        tiles = [
            Tile("dots", n, 1, team, keys, size // team) for size, n, keys in shapes if size >= 256
        ]
        if fitting := [*filter(sizes.fits, tiles)]:
            return fitting[0]
    tiles = [x for x in _block_tiles(sizes) if x.rows in counts and not x.stages and sizes.fits(x)]
    return min(tiles, key=lambda x: (-x.rows, cycles(Problem(sizes, 1, x.rows, 256), x)))
