"""How a contraction is divided among work-groups and work-items, and what each way should cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from edgefuse.target import Target
from edgefuse.target.costs import Occupancy
from edgefuse.templates.gpu.arithmetic import HALF_FMA, HALF_TERMS, Arithmetic

STAGE_CHUNKS = 4
"""How far along the summed axis one stage in local memory reaches."""
_MOST_ROUND_STEPS = HALF_TERMS // HALF_FMA.chunk
MOST_CANDIDATES = 24
"""Tilings that the tuner may choose among."""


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

    @property
    def rows(self) -> int:
        return self.item_rows * self.row_items

    @property
    def columns(self) -> int:
        return self.item_columns * self.column_items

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
        return STAGE_CHUNKS if self.stages else self.step_chunks * self.unroll

    @property
    def row_pitch(self) -> int:
        """Of partial sums in local memory. Padding, here and below, spreads them over its banks."""
        return self.columns + 4 * self.is_matrix

    @property
    def slice_pitch(self) -> int:
        return self.rows * self.row_pitch + min(self.item_columns, 4)

    def local_bytes(self, itemsize: int) -> int:
        if self.slices > 1:
            return self.slices * self.slice_pitch * itemsize
        return self.stages * (self.rows + self.columns) * STAGE_CHUNKS * 16

    def __str__(self) -> str:
        parts = [f"tile {self.rows}x{self.columns}", f"item {self.item_rows}x{self.item_columns}"]
        parts += ["weights as an image"] * self.image
        counts = {"slices": self.slices, "steps at once": self.unroll, "stages": self.stages}
        return ", ".join(parts + [f"{n} {name}" for name, n in counts.items() if n > 1])


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _powers(low: int, high: int) -> list[int]:
    """The powers of two from `low`, up to the first that reaches `high`."""
    return [1 << n for n in range(low.bit_length() - 1, (max(high, low) - 1).bit_length() + 1)]


def round_steps(count: int, each: int = 1) -> int:
    """How many of a loop's `count` turns, of `each` steps, are written out as one round."""
    return max(n for n in range(1, _MOST_ROUND_STEPS // each + 1) if count % n == 0)


def _registers(problem: Problem, tile: Tile, limits: Occupancy) -> int:
    totals = tile.item_rows * tile.item_columns * (2 if tile.is_matrix else 1)
    totals += totals // 2 * (problem.arithmetic is HALF_FMA) + 4 * tile.item_rows * problem.normed
    chunks = (tile.item_rows * min(problem.loads, 3) + tile.item_columns) * tile.unroll
    places = 2 * tile.item_rows * problem.windowed * (not tile.stages)
    used = limits.fixed_registers + totals + limits.chunk_registers * chunks + places
    if tile.slices > 1 and limits.slice_registers:
        used += limits.slice_registers + tile.item_rows * problem.sums_rows
    return _ceil(used, limits.register_step) * limits.register_step


def _resident_groups(problem: Problem, tile: Tile, target: Target) -> int:
    """How many work-groups a compute unit holds at once."""
    limits = target.costs.occupancy
    assert limits is not None
    return min(
        limits.unit_items // tile.items,
        limits.unit_registers // (tile.items * _registers(problem, tile, limits)),
        target.unit_local_bytes // max(tile.local_bytes(4), 1),
    )


def _shapes(problem: Problem, target: Target) -> Iterator[Tile]:
    """Every tile, before the choice of how its operands arrive."""
    matrix, desktop = problem.arithmetic.is_matrix, target.fast_local_memory
    unit, largest = (8 if matrix else 1), (8 if desktop else 4)
    sizes = [64, 128, 256, 512] if desktop else [n for n in (32, 64) if n > target.subgroup_size]
    sizes = [n for n in sizes or [64] if n <= target.max_group_size]
    sizes = sizes or [1 << (target.max_group_size.bit_length() - 1)]
    # Where local memory is slow, slices are only for what would leave part of the GPU idle.
    register_tiles = problem.groups * _ceil(problem.rows, 4) * _ceil(problem.columns, 4)
    idle = target.compute_units * (target.busy_items - 1) // register_tiles
    idle += target.busy_items > 1
    most_slices = min(problem.chunks // (4 if matrix else 1), 256 if desktop else 4 * idle, 256)
    for item_rows, item_columns in product(
        _powers(1, min(largest, _ceil(problem.rows, unit))),
        _powers(
            1 + (matrix or problem.arithmetic is HALF_FMA),
            min(largest, _ceil(problem.columns, unit)),
        ),
    ):
        if not matrix and item_columns < min(problem.columns, 4) and problem.rows > 4:
            continue
        for items, column_items in product(
            sizes, _powers(unit, min(64, _ceil(problem.columns, item_columns)))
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
        groups = _ceil(problem.rows, tile.rows) * _ceil(problem.columns, tile.columns)
        if (
            (tile.rows * tile.columns).bit_count() > 1
            and 128 <= tile.items <= target.max_group_size
            and 0.5 < problem.groups * groups / target.compute_units <= 4
        ):
            yield tile


def candidates(problem: Problem, target: Target) -> Iterator[Tile]:
    itemsize, limits = problem.arithmetic.element.itemsize, target.costs.occupancy
    assert limits is not None
    for shape in _shapes(problem, target):
        tiles = [shape]
        if target.fast_local_memory:
            steps = _ceil(problem.chunks, shape.step_chunks)
            unrolls = {_ceil(steps, _ceil(steps, most)) for most in (2, 3, 5)} - {1}
            tiles += [replace(shape, unroll=n) for n in sorted(unrolls) if problem.loads <= 4]
            if shape.slices == 1 and itemsize <= 4 and min(shape.rows, shape.columns) >= 16:
                room = target.unit_local_bytes // 4 // replace(shape, stages=1).local_bytes(4)
                deep = problem.copies and target.has_async_copies
                tiles.append(replace(shape, stages=max(2, min(room, 4 if deep else 2))))
        for tile in tiles:
            moments = 8 * tile.rows * tile.slices * problem.normed
            fits = tile.local_bytes(max(itemsize, 4)) + moments <= target.local_memory_bytes
            most = limits.unrolled_registers if tile.unroll > 1 else limits.item_registers
            most = min(most, limits.unit_registers // tile.items)
            if fits and _registers(problem, tile, limits) <= most:
                yield tile


def cycles(problem: Problem, tile: Tile, target: Target) -> float:
    """A compute unit's time, from the throughput that its groups need and the latency that they
    cannot hide."""
    cost = target.costs.tiles
    assert cost is not None
    groups = problem.groups * _ceil(problem.rows, tile.rows) * _ceil(problem.columns, tile.columns)
    share, subgroups = _ceil(groups, target.compute_units), tile.items / target.subgroup_size
    resident = _resident_groups(problem, tile, target)
    # What one work-item does.
    rounds = _ceil(problem.chunks, tile.round_chunks)
    steps = rounds * tile.round_chunks / tile.step_chunks
    inputs, weights, staged = steps * tile.item_rows, steps * tile.item_columns, 0.0
    if tile.stages:
        staged = inputs + weights
        inputs, weights = (
            rounds * _ceil(n * STAGE_CHUNKS, tile.items) for n in (tile.rows, tile.columns)
        )
    gathered, sliced = inputs * (problem.loads - 1), tile.slices > 1
    pairs = tile.item_rows * tile.item_columns
    results = pairs * (1 + tile.is_matrix)
    instructions = (
        steps
        * (pairs + 2 * tile.item_rows * problem.normed)
        * (cost.matrix_product if tile.is_matrix else cost.product)
        + cost.load * (inputs + weights + staged)
        + cost.window * inputs * problem.windowed
        + cost.gather * gathered
        + inputs * problem.work
        + results * (cost.result / tile.slices + cost.partial_result * sliced)
        + cost.setup
    )
    accesses = cost.global_access * (inputs + weights)
    if tile.is_matrix and not tile.stages:
        accesses = cost.matrix_input_access * inputs + cost.matrix_weight_access * weights
    accesses += cost.gather_access * gathered + cost.local_access * staged
    # Each row that a subgroup reads is in a line of its own, and four chunks fill a line.
    across = min(tile.column_items * tile.slices, target.subgroup_size)
    lines = target.subgroup_size / across * _ceil(tile.slices, 4), _ceil(across, 4)
    accesses += cost.line_access * (inputs * (lines[0] - 1) + weights * (lines[1] - 1))
    accesses += results * (1 / tile.item_columns + sliced / 4)

    traffic = 16 * problem.chunks * (tile.rows + tile.columns)
    busy = share * math.hypot(
        subgroups * instructions / cost.issued, subgroups * accesses, traffic / cost.bandwidth
    )
    trip = cost.staged_latency / (tile.stages - 1) if tile.stages else cost.load_latency
    trip += cost.gather_latency * (problem.loads - 1)
    joining = sliced * (cost.join_latency + cost.slice_latency * tile.slices)
    alone = cost.start_latency + rounds * trip + instructions + joining
    alone += cost.dependent_latency * inputs * problem.work
    # Without tensor cores, a last wave of a few groups costs about as much as a full one.
    waves = max(share / resident, 1) if tile.is_matrix else _ceil(share, resident)
    waiting = waves * alone * min(1, target.busy_items / 256)
    slower = cost.further_subgroup * max(subgroups - 2, 0) + cost.many_sums * (pairs > 32)
    slower += cost.single_step * (tile.unroll == 1 and rounds > 1)
    slower *= sliced and not tile.is_matrix
    # Of two groups on a compute unit, one can multiply while the other stores.
    slower += cost.lone_group * (tile.is_matrix and not sliced and tile.items > 256)
    return math.hypot(busy, waiting) * (1 + slower)


@lru_cache(maxsize=1024)
def ranked(problem: Problem, target: Target) -> tuple[Tile, ...]:
    """The tiles worth trying, from the one that should be fastest."""
    tiles = sorted(candidates(problem, target), key=lambda tile: cycles(problem, tile, target))
    # The model may misjudge a GPU, so every other place goes to the best of an untried kind.
    kinds = {(t.item_rows, t.item_columns, t.slices > 1, t.stages > 0): t for t in reversed(tiles)}
    varied = sorted(kinds.values(), key=tiles.index)
    mixed = [tile for pair in zip(tiles, varied, strict=False) for tile in pair]
    order = list(dict.fromkeys(mixed + tiles[:MOST_CANDIDATES]))
    if target.max_texels and problem.packed and not target.fast_local_memory:
        order = [
            replace(tile, image=image)
            for tile in order[:MOST_CANDIDATES]
            for image in (False, True)
        ]
    return tuple(order[:MOST_CANDIDATES])
