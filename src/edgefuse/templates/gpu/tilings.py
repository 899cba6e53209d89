"""The tiles of a product whose sizes are symbols, and the sizes at which each one runs.

One tile suits the typical sizes. Another is added for one row, for many rows, or for a few very
long sums, wherever the cost model finds the typical one too slow. Tiles change at a few row counts
only, so that a model's layers change together: on CUDA, each set of launches is a graph of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.templates.gpu.grid import chosen
from edgefuse.templates.gpu.operands import Operands
from edgefuse.templates.gpu.ranking import cycles, ranked
from edgefuse.templates.gpu.tiles import Problem, Tile

_WORTH_A_KERNEL = 1.2
"""How many times faster another tile must be, with the launch counted."""
_GROWTH, _MANY_ROWS = 8, 4096
"""Larger tiles are tried at each such multiple of the typical rows: twice, or up to that many."""
_LONG_SUM = 256
"""Chunks."""


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    """What the tile was chosen for."""
    tile: Tile
    when: Expr = E.TRUE


def tilings(operands: Operands, problem: Problem) -> list[Tiling]:
    """The one for the typical `problem` comes first. At any size, exactly one `when` holds."""
    context = operands.context
    typical = Tiling(problem, chosen(context, ranked(problem, context.target)))
    if context.target.busy_items == 1:
        return [typical]
    others, rest = [], E.TRUE
    for find in (_for_long_sums, _for_more_rows, _for_one_row):
        for tiling in find(operands, typical):
            others.append(replace(tiling, when=rest & tiling.when))
            rest &= ~tiling.when
    return [replace(typical, when=rest), *others]


def _better(operands: Operands, present: Tiling, problem: Problem) -> Tile | None:
    target = operands.context.target
    best = ranked(problem, target)[0]
    slow, fast = (
        cycles(problem, tile, target) + target.costs.launch_cycles for tile in (present.tile, best)
    )
    return best if slow >= _WORTH_A_KERNEL * fast else None


def _wins(operands: Operands, tile: Tile, present: Tiling, rows: int) -> bool:
    problem, target = replace(present.problem, rows=rows), operands.context.target
    return cycles(problem, tile, target) < cycles(problem, present.tile, target)


def _for_one_row(operands: Operands, typical: Tiling) -> list[Tiling]:
    """As in a step of decoding. An image of one pixel is too rare to pay for a kernel."""
    rows, problem = E.as_expr(operands.rows), replace(typical.problem, rows=1)
    if operands.layer.rank or rows.lo > 1 or rows.is_const:
        return []
    if (tile := _better(operands, typical, problem)) is None:
        return []
    most = 1
    while 4 * most < typical.problem.rows and _wins(operands, tile, typical, 4 * most):
        most *= 4
    return [Tiling(problem, tile, rows <= most)]


def _for_more_rows(operands: Operands, typical: Tiling) -> list[Tiling]:
    """From the largest down."""
    rows, usual, found = E.as_expr(operands.rows), typical.problem.rows, [typical]
    count, most = usual, min(max(usual * _GROWTH**2, _MANY_ROWS), rows.hi)
    while (count := count * _GROWTH) <= most:
        present, problem = found[-1], replace(typical.problem, rows=count)
        if tile := _better(operands, present, problem):
            least = count
            while least > 2 * present.problem.rows and _wins(operands, tile, present, least // 2):
                least //= 2
            found.append(Tiling(problem, tile, rows > least * 3 // 4))
    return found[:0:-1]


def _for_long_sums(operands: Operands, typical: Tiling) -> list[Tiling]:
    """Sums too few to fill the device are split among as many work-items as can be."""
    target, chunks = operands.context.target, E.as_expr(operands.chunks)
    least = max(_LONG_SUM, 4 * typical.problem.chunks)
    sums = E.as_expr(operands.groups * operands.rows * operands.columns)
    when = (chunks > least) & (sums < 4 * target.compute_units * target.busy_items)
    problem = replace(typical.problem, chunks=16 * least)
    tile = None if when is E.FALSE else _better(operands, typical, problem)
    return [] if tile is None else [Tiling(problem, tile, when)]
