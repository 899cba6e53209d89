"""Float32 weights that are held in 16 bits, in a product whose rows may be one or many.

Before, every tile widens each weight again, which takes a turn from the multipliers:

    for panel, tile, k: sums[tile] += x[tile, k] * widen(panel[k])

After, only a few rows do, whose time is that of reading the weights:

    for panel:
        if the rows are many: copy = widen(panel)
        for tile, k: sums[tile] += x[tile, k] * copy[k]
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Dim, Expr
from edgefuse.kernel import ir
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.operands import PackedPanels, Panels, Turn
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.cpu.tiles import Tile
from edgefuse.templates.layer import Layer


class WidenedPanels(Panels):
    def __init__(
        self, context: KernelContext, held: PackedPanels, tile: Tile, depth: int, tasks: Dim
    ) -> None:
        self._context, self._held, self._tile, self._depth = context, held, tile, depth
        self._buffer, self._base = thread_scratch(context, "panel", F32, depth * tile.width, tasks)

    @staticmethod
    def pay(layer: Layer, target: Target) -> bool:
        """AMD's cores convert on other pipes than they multiply on, so there it is free."""
        return not isinstance(layer.rows, int) and not target.cpu.startswith("znver")

    def _place(self, step: Expr, columns: Expr) -> Expr:
        return self._base + step * self._tile.width + columns

    def select(self, group: Expr, column: Expr, width: int, once: Expr = E.FALSE) -> None:
        builder, lanes = self._context.builder, self._tile.lanes
        self._held.select(group, column, width)
        with builder.when(~once), builder.loop("k", self._depth) as k:
            for first in range(0, width, lanes):
                columns = first + E.lane(lanes)
                builder.store(self._buffer, self._place(k, columns), self._held.load(k, columns))

    def load(self, step: Expr, columns: Expr, *, once: bool = False) -> Expr:
        if once:
            return self._held.load(step, columns)
        return ir.load(self._buffer, self._place(step, columns))

    def start(self, columns: Expr) -> Expr | None:
        return self._held.start(columns)

    def prefetch(self, step: Expr, steps: int, turn: Turn) -> None:
        self._held.prefetch(step, steps, turn)
