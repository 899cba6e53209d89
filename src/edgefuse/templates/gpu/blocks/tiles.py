"""How a block product is divided among work-groups and work-items."""

from __future__ import annotations

from dataclasses import dataclass, replace

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.target import Target
from edgefuse.templates.blocks import Blocks
from edgefuse.templates.gpu.blocks.panels import PANEL, step_of

_HELD_WORDS = 40
"""Of weights that a work-item has on their way at once."""


@dataclass(frozen=True)
class Tile:
    """A *team* is the work-items on one panel: eight or, for a tensor core, a warp."""

    is_matrix: bool
    team_rows: int
    team_panels: int
    across: int
    """Teams side by side."""
    slices: int = 1
    """Teams that share each sum."""
    unroll: int = 1
    """Steps whose loads are all in flight together."""
    down: int = 1

    @property
    def team(self) -> int:
        return 32 if self.is_matrix else PANEL

    @property
    def items(self) -> int:
        return self.team * self.across * self.down * self.slices

    @property
    def rows(self) -> int:
        return self.team_rows * self.down

    @property
    def columns(self) -> int:
        return PANEL * self.team_panels * self.across

    def __str__(self) -> str:
        team = f"{self.team_rows}x{PANEL * self.team_panels}"
        counts = {"slices": self.slices, "steps at once": self.unroll}
        parts = [f"{n} {name}" for name, n in counts.items() if n > 1]
        return ", ".join([f"tile {self.rows}x{self.columns}", f"team {team}", *parts])


def _power_above(n: float) -> int:
    return 1 << max(int(-(-n // 1)) - 1, 0).bit_length()


def _most_items(target: Target, most: int) -> int:
    return min(most, 1 << target.max_group_size.bit_length() - 1)


def _unrolled(tile: Tile, blocks: Blocks, products: int, words: int) -> Tile:
    """With equal batches of steps, each with up to about this many words of weights."""
    step = step_of(blocks)
    rounds = -(-blocks.depth // (step * tile.slices))
    most = max(words // (products * tile.team_panels * max(step * blocks.bits // 32, 4)), 1)
    return replace(tile, unroll=-(-rounds // -(-rounds // most)))


def for_one_row(blocks: Blocks, products: int, target: Target) -> list[Tile]:
    """From the one that should be fastest. Every work-group prepares the row again, so there are
    only enough of them to fill the device."""
    steps, panels = blocks.depth // step_of(blocks), -(-blocks.columns // PANEL)
    most, least = (_most_items(target, n) // PANEL for n in (512, 64))

    def tile(across: int, teams: int) -> Tile:
        teams = min(max(teams, least), most)
        across = min(max(across, 1), teams)
        shape = Tile(False, 1, 1, across, teams // across)
        return _unrolled(shape, blocks, products, _HELD_WORDS // (1 if blocks.is_integer else 2))

    across = min(_power_above(panels / (2 * target.compute_units)), most // 4 or 1)
    teams = min(_power_above(steps * across), 32 if steps <= 64 else 64)
    factors = (1, 0.5, 2)
    found = [tile(int(across * a), int(teams * b)) for a in (*factors, 4) for b in (*factors, 0.25)]
    return list(dict.fromkeys(found))


def tilings(
    blocks: Blocks, products: int, target: Target, *, is_matrix: bool
) -> list[tuple[Tile, Expr]]:
    """Tiles for a prepared input, each with the sizes at which it runs: one that splits its sums,
    while the rows are too few to fill the device, and one that does not."""
    steps, rows = blocks.depth // step_of(blocks), E.as_expr(blocks.rows)
    if is_matrix:
        slices = min(_power_above(steps / 6), _most_items(target, 256) // 32)
        small = Tile(True, 16, 2, 1, slices, min(-(-steps // slices), 3))
        across = min(_most_items(target, 128) // 32, 2)
        large = Tile(
            True, 32, 4 // products, across, 1, 2, _most_items(target, 128) // 32 // across
        )
    else:
        desktop, teams = target.fast_local_memory, _most_items(target, 64) // PANEL
        idle = target.compute_units * target.busy_items / blocks.columns
        slices = min(_power_above(idle), _power_above(steps / 4), teams)
        small = Tile(False, 4 if desktop and rows.hi > 1 else 1, 1, teams // slices, slices)
        small = _unrolled(small, blocks, products, 8)
        down = min(teams, 4)
        large = Tile(False, 4, (4 if desktop else 2) // products, teams // down, down=down)
    # Few bounds, so that a model's layers change together: each set of launches is a CUDA graph.
    filled = target.compute_units * target.busy_items / 4 * large.rows * large.columns / large.items
    bound = 2 if not (is_matrix or target.fast_local_memory) else 16
    while 2 * bound * blocks.columns < filled and target.fast_local_memory:
        bound *= 4
    return [(small, rows <= bound), (large, rows > bound)]
