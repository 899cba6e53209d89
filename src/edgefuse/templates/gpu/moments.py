"""The sums that a product keeps for a folded norm, and what they do to its results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.grid import unrolled
from edgefuse.templates.gpu.operands import Operands, join
from edgefuse.templates.gpu.tiles import Tile

_ONES = {F16: 0x3C003C00, F32: 0x3F800000}


class Moments:
    """For each row of a tile, the sum of its elements and that of their squares."""

    def __init__(self, operands: Operands, tile: Tile, places: Sequence[tuple[Expr, Expr]]) -> None:
        """A row is added up in parts. `places` has the part and the row of each of a work-item's
        chunks. A part past the last does not count."""
        assert operands.norm is not None and operands.data is not None
        self._operands, self._tile, self._places = operands, tile, places
        self._norm, context = operands.norm, operands.context
        builder = self._builder = context.builder
        # A warp's own products would have to wait for those of its warpgroup.
        self._by_matrices = tile.is_matrix and not tile.by_warpgroups
        zero, lanes = E.const(0, F32), 4 if self._by_matrices else 2
        self._sums = [builder.register("moments", zero, lanes) for _ in places]
        self._parts, self._pitch = tile.moments_shape
        self._local = builder.array("moments", F32, self._parts * self._pitch, "local")
        held, given = (w.reshape(-1, w.shape[-1]) for w in (operands.data, fold(operands.w)))
        self._gains, self._shifts = (
            context.constant("offsets", x.astype(np.float32), operands.w)
            for x in (held.sum(1, np.float64), given @ self._norm.shift.astype(np.float32))
        )

    def add(self, xs: Sequence[Expr]) -> None:
        """Takes a chunk of each row. A tensor core multiplies the rows by themselves, of which the
        diagonal counts, and by ones."""
        builder, arithmetic = self._builder, self._operands.arithmetic
        for x, sums in zip((ir.splat(x, 4) for x in xs), self._sums, strict=True):
            if not self._by_matrices:
                elements = builder.let("x", E.bitcast(x, arithmetic.element).cast(F32))
                for n in range(elements.lanes):
                    one = ir.shuffle(elements, [n])
                    builder.assign(sums, E.fma(one, join([one, E.const(1, F32)]), sums))
                continue
            ones = ir.splat(E.const(_ONES[arithmetic.element], I32), 4)
            for half in (0, 2):
                a, b = ir.shuffle(x, [half, 4, half + 1, 4], ones), ir.shuffle(x, [half, half + 1])
                instructions.multiply_matrices(builder, arithmetic.name, sums, a, b)

    def share(self, speaks: Expr) -> None:
        """Leaves each row's mean and factor in local memory. Of the warps, or without tensor cores
        the work-items, that have the same places, one `speaks`."""
        builder, tile, local = self._builder, self._tile, self._local
        span, item = 2 if self._by_matrices else 1, ir.item_id(0, tile.items)
        for j in range(span):
            on_diagonal = (item // 4 % 8).eq(item % 4 * 2 + j) if self._by_matrices else E.TRUE
            with builder.when(speaks & on_diagonal):
                for (part, row), sums in zip(self._places, self._sums, strict=True):
                    with builder.when(part < self._parts):
                        at = part * self._pitch + row * 2 + E.lane(2)
                        builder.store(local, at, ir.shuffle(sums, [j, j + span]))
        builder.barrier()
        for first in range(0, tile.rows, tile.items):
            row = item + first
            with builder.when(row < tile.rows):
                both = builder.register("both", E.const(0, F32), 2)
                with unrolled(self._operands.context, "slice", self._parts, most=16) as number:
                    part = ir.load(local, number * self._pitch + row * 2 + E.lane(2))
                    builder.assign(both, both + part)
                numbers = self._norm.numbers(ir.shuffle(both, [1]), ir.shuffle(both, [0]))
                builder.store(local, row * 2 + E.lane(2), ir.splat(join(numbers), 2))
        if tile.slices == 1:  # Otherwise the slices are about to wait for each other anyway.
            builder.barrier()

    def normed(self, row: Expr, column: Expr, total: Expr) -> Expr:
        """For a row of the tile."""
        numbers = ir.load(self._local, row * 2 + E.lane(2))
        if not self._norm.mean.is_const:
            total = E.fma(ir.load(self._gains, column), -ir.shuffle(numbers, [0]), total)
        shift = ir.load(self._shifts, column) if self._norm.shift.any() else 0
        return E.fma(total, ir.shuffle(numbers, [1]), shift)
