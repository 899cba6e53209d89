"""What each of a contraction's tiles should cost."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from edgefuse.target import Target
from edgefuse.target.costs import TileCosts
from edgefuse.templates.gpu.tiles import (
    STAGE_CHUNKS,
    Problem,
    Tile,
    candidates,
    ceil,
    count_groups,
    registers,
)

MOST_CANDIDATES = 24
"""Tilings that the tuner may choose among."""


def _resident_groups(problem: Problem, tile: Tile, target: Target) -> int:
    """How many work-groups a compute unit holds at once."""
    limits = target.costs.occupancy
    assert limits is not None
    return min(
        limits.unit_items // tile.items,
        limits.unit_registers // (tile.items * registers(problem, tile, limits)),
        target.unit_local_bytes // max(tile.local_bytes(4), 1),
    )


def _warpgroup_cycles(
    problem: Problem, tile: Tile, cost: TileCosts, share: int, resident: int
) -> float:
    rounds, warpgroups = ceil(problem.chunks, tile.round_chunks), tile.items // 128
    # One warpgroup's cycles.
    inputs, weights = (ceil(n * tile.round_chunks, tile.items) for n in (tile.rows, tile.columns))
    each = 2 * tile.item_columns * (3 + tile.item_rows) * cost.warpgroup_product
    each += inputs * (1 + cost.window * problem.windowed) + weights
    store = cost.warpgroup_store / problem.arithmetic.element.itemsize
    ending = 2 * tile.item_rows * (tile.item_columns * cost.warpgroup_result + store)

    traffic = 16 * tile.round_chunks * (tile.rows + tile.columns) / cost.copy_bandwidth
    busy = rounds * math.hypot(traffic, warpgroups * (each + cost.warpgroup_round))
    trip = cost.copy_latency / tile.rounds_ahead(rounds)
    alone = cost.start_latency + rounds * (each + trip) + ending
    alone += 3 * cost.join_latency * (tile.slices > 1)
    return math.hypot(share * (busy + warpgroups * ending), ceil(share, resident) * alone)


def cycles(problem: Problem, tile: Tile, target: Target) -> float:
    """A compute unit's time, from the throughput that its groups need and the latency that they
    cannot hide."""
    cost = target.costs.tiles
    assert cost is not None
    share = ceil(count_groups(problem, tile), target.compute_units)
    subgroups = tile.items / target.subgroup_size
    resident = _resident_groups(problem, tile, target)
    if tile.by_warpgroups:
        return _warpgroup_cycles(problem, tile, cost, share, resident)
    # What one work-item does.
    rounds = ceil(problem.chunks, tile.round_chunks)
    steps = rounds * tile.round_chunks / tile.step_chunks
    inputs, weights, staged = steps * tile.item_rows, steps * tile.item_columns, 0.0
    if tile.stages:
        staged = inputs + weights
        inputs, weights = (
            rounds * ceil(n * STAGE_CHUNKS, tile.items) for n in (tile.rows, tile.columns)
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
    lines = target.subgroup_size / across * ceil(tile.slices, 4), ceil(across, 4)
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
    waves = max(share / resident, 1) if tile.is_matrix else ceil(share, resident)
    waiting = waves * alone * min(1, target.busy_items / 256)
    slower = cost.further_subgroup * max(subgroups - 2, 0) + cost.many_sums * (pairs > 32)
    slower += cost.single_step * (tile.unroll == 1 and rounds > 1)
    slower *= sliced and not tile.is_matrix
    # Of two groups on a compute unit, one can multiply while the other stores.
    slower += cost.lone_group * (tile.is_matrix and not sliced and tile.items > 256)
    slower += cost.uneven_stream * (tile.is_uneven and not tile.stages)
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
