"""Tiles of a block-quantized product in float arithmetic.

Before, every row unpacks every code:

    for row, k: sum[row] += x[row, k] * (code[k] - zero) * scale

After, a few rows share each code as it is unpacked. Many rows share a panel of floats in scratch:

    for k: panel[k] = (code[k] - zero) * scale
    for tile, k: sums[tile] += x[tile, k] * panel[k]
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Dim, Expr
from edgefuse.kernel import ir
from edgefuse.templates.blocks import Blocks
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.block_panels import VECTORS, BlockPanels
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.cpu.tiles import by_lane

_RUN = 16
"""The terms of a row that lie together in scratch."""
_CHAINS = 8
"""Independent sums that keep the multipliers busy."""


class FloatTiles:
    def __init__(self, context: KernelContext, blocks: Blocks) -> None:
        target = context.target
        self.context, self.blocks = context, blocks
        self.heights = (
            (6, 2, 1) if target.vector_registers <= 16 else (8 if by_lane(target) else 12, 4, 2, 1)
        )
        self.row_bytes = 4 * blocks.depth
        self.panels = BlockPanels(context, blocks, 4)
        self._per_word = 32 // blocks.bits
        self._has_panel = E.as_expr(blocks.rows).hi >= self.heights[0]

    def allocate(self, rows: Dim, tasks: Dim) -> None:
        context, depth = self.context, self.blocks.depth
        self._rows = thread_scratch(context, "rows", F32, rows * depth, tasks)
        if self._has_panel:
            count = depth * VECTORS * context.target.lanes
            self._floats = thread_scratch(context, "panel", F32, count, tasks)

    def _term(self, tile: Expr, row: Expr, k: Expr) -> Expr:
        height = self.heights[0]
        run = tile * (self.blocks.depth // _RUN) + k // _RUN
        return self._rows[1] + (run * height + row) * _RUN + k % _RUN

    def _weight(self, k: Expr, vector: int) -> Expr:
        lanes = self.context.target.lanes
        return self._floats[1] + (k * VECTORS + vector) * lanes + E.lane(lanes)

    def copy_row(self, source: Expr, tile: Expr, row: Expr) -> None:
        builder = self.context.builder
        with builder.loop("run", self.blocks.depth // _RUN) as run:
            x = self.context.load(self.blocks.x, (source, run * _RUN + E.lane(_RUN)))
            builder.store(self._rows[0], self._term(tile, row, run * _RUN) + E.lane(_RUN), x)

    def _steps(self, record: Expr, block: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        """Writes a loop over a block. Gives each position in the depth, and its `code - zero`."""
        builder, bits, runs = self.context.builder, self.blocks.bits, self.blocks.block // _RUN
        zeros = [
            builder.let("zero", self.panels.zeros(record, n).cast(F32)) for n in range(VECTORS)
        ]
        with builder.loop("run", runs) as run:
            self.panels.prefetch(record, run, runs)
            for step in range(_RUN):
                word, place = divmod(step, self._per_word)
                first = (run * (_RUN // self._per_word) + word) * VECTORS
                codes = [self.panels.codes(record, first + n) for n in range(VECTORS)]
                codes = [(code >> (place * bits)) & ((1 << bits) - 1) for code in codes]
                pairs = zip(codes, zeros, strict=True)
                steps = [builder.let("w", code.cast(F32) - zero) for code, zero in pairs]
                yield (block * runs + run) * _RUN + step, steps

    def select(self, panel: Expr, rows: Expr) -> None:
        """Makes a panel current, which `rows` rows will then be multiplied by."""
        builder, self._panel = self.context.builder, panel
        if not self._has_panel:
            return
        with builder.when(rows >= self.heights[0]), builder.loop("block", self.blocks.count) as b:
            record = self.panels.record(panel, b)
            scales = [builder.let("scale", self.panels.scales(record, n)) for n in range(VECTORS)]
            for k, steps in self._steps(record, b):
                for n, (step, scale) in enumerate(zip(steps, scales, strict=True)):
                    builder.store(self._floats[0], self._weight(k, n), step * scale)

    def multiply(self, tile: Expr, first: Expr, height: int, held: ir.Buffer) -> None:
        """Leaves in `held` the sums of `height` rows of a tile, from its row `first` on."""
        builder, lanes = self.context.builder, self.context.target.lanes
        together = 4 if by_lane(self.context.target) else 1
        known: dict[Expr, Expr] = {}

        def add_terms(sums: Sequence[Expr], k: Expr, weights: Sequence[Expr]) -> None:
            lane = (k % together).value
            for row in range(height):
                at = self._term(tile, first + row, k - lane) + E.lane(together)
                if at not in known:
                    known[at] = builder.let("x", ir.load(self._rows[0], at))
                x = ir.splat(ir.shuffle(known[at], [lane]), lanes)
                for total, w in zip(sums[row * VECTORS :], weights, strict=False):
                    builder.assign(total, E.fma(x, w, total))

        totals = self._zeros(height * VECTORS)
        if height == self.heights[0]:
            with builder.loops("k", (self.blocks.depth // _RUN, _RUN // together)) as (run, part):
                for k in (run * _RUN + part * together + n for n in range(together)):
                    loads = [ir.load(self._floats[0], self._weight(k, n)) for n in range(VECTORS)]
                    add_terms(totals, k, [builder.let("w", w) for w in loads])
        else:
            self._unpacking(totals, add_terms)
        for n, total in enumerate(totals):
            builder.store(held, n * lanes + E.lane(lanes), total)

    def _zeros(self, count: int) -> list[Expr]:
        builder, lanes = self.context.builder, self.context.target.lanes
        return [builder.register("sum", E.const(0, F32), lanes) for _ in range(count)]

    def _unpacking(
        self, totals: list[Expr], add_terms: Callable[[list[Expr], Expr, list[Expr]], None]
    ) -> None:
        builder = self.context.builder
        chains = min(_CHAINS, self.context.target.vector_registers // 4)
        with builder.loop("block", self.blocks.count) as block:
            record = self.panels.record(self._panel, block)
            parts = [self._zeros(len(totals)) for _ in range(max(chains // len(totals), 1))]
            for n, (k, steps) in enumerate(self._steps(record, block)):
                add_terms(parts[n % len(parts)], k, steps)
            for n, (total, first, *others) in enumerate(zip(totals, *parts, strict=True)):
                scale = self.panels.scales(record, n % VECTORS)
                builder.assign(total, E.fma(sum(others, first), scale, total))
