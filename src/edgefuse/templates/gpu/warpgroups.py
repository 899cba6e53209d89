"""A tile's sums by warpgroups, whose tensor cores read the stages in local memory themselves.

Before, each warp brings both operands of every product into its registers:

    for round:
        barrier
        for step in round: a, b = stage[my columns, step], stage[my rows, step]; sums += a @ b

After, four warps start a round's products as one, and fetch a later stage while those run:

    for round:
        barrier
        start sums += stage[our columns] @ stage[our rows]
        start to fetch stage `round + ahead`
        wait for the products of the round before

Each work-item ends up with the same sums either way.
"""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.instructions import Lines
from edgefuse.templates.gpu.moments import Moments
from edgefuse.templates.gpu.operands import Operands
from edgefuse.templates.gpu.packing import TileWeights
from edgefuse.templates.gpu.staging import Move, Place, Stages
from edgefuse.templates.gpu.tiles import LINE_CHUNKS

_LINE_WORDS = 4 * LINE_CHUNKS


class WarpgroupStages(Stages):
    """A stage has a line for each slice of each row, and then one for each slice of each column."""

    alignment = instructions.LINES_ALIGNMENT

    def __init__(self, operands: Operands, weights: TileWeights, place: Place) -> None:
        super().__init__(operands, weights, place)
        self._chunk = self.item % LINE_CHUNKS
        # A work-item's lines are a multiple of eight apart, so its chunk has one place in them all.
        swizzled = self._chunk ^ self.item // LINE_CHUNKS % 8
        self._swizzled = self.builder.let("place", swizzled, below=LINE_CHUNKS)
        self._lines = [slot // LINE_CHUNKS for slot in self.mine(self.split)]
        """Those of the inputs that this work-item fetches a chunk of."""
        self._count = self.split // LINE_CHUNKS
        self._rows = [operands.locate(self.top + line % self.tile.rows) for line in self._lines]

    def _slot(self, line: Expr) -> Expr:
        return line * LINE_CHUNKS + self._swizzled

    def _chunk_of(self, round_: Expr, part: Expr) -> Expr:
        return (round_ * self.tile.slices + part) * LINE_CHUNKS + self._chunk

    def _inputs(self, round_: Expr) -> list[Move]:
        tile, moves = self.tile, []
        for line, row in zip(self._lines, self._rows, strict=True):
            chunk = self._chunk_of(round_, line // tile.rows % tile.slices)
            value = self.operands.input_chunk(row, self.group, chunk)
            moves.append((line < self._count, self._slot(line), value))
        return moves

    def _weights(self, round_: Expr) -> list[Move]:
        """A warp takes 16 neighbouring lines for each pair of its work-items' columns."""
        tile, weights, count, moves = self.tile, self.weights, self.size - self.split, []
        shape = E.exprs((tile.slices, tile.item_columns, tile.column_items))
        for slot in self.mine(count):
            part, within, run = E.unflatten(slot % count // LINE_CHUNKS, shape)
            if weights.in_order:
                value = weights.in_order.slot(self.group, self.column_tile, round_ * count + slot)
            else:
                column = self.column_tile * tile.columns + run * tile.item_columns + within
                (value,) = weights.chunks(self.group, column, 1, self._chunk_of(round_, part))
            line = self._first_line(part, within // 2, run // 8) + within % 2 * 8 + run % 8
            moves.append((slot < count, self._slot(line), value))
        return moves

    def _first_line(self, part: Expr, pair: E.Operand, warp: Expr) -> Expr:
        tile = self.tile
        return self._count + part * tile.columns + pair * 2 * tile.column_items + warp * 16

    def _multiply(self, round_: Expr, totals: Sequence[Sequence[Expr]]) -> None:
        builder, tile, at = self.builder, self.tile, self.weights.coordinates

        def lines(first: Expr, word: int, apart: int) -> Lines:
            return Lines(self.position(round_, first * LINE_CHUNKS) + word, apart * _LINE_WORDS)

        with instructions.batch_of_products(builder):
            for word in range(0, _LINE_WORDS, 8):
                rows = lines(at.slice * tile.rows + at.row // 8 * 8, word, tile.row_items)
                for pair, sums in enumerate(zip(*totals, strict=True)):
                    columns = lines(self._first_line(at.slice, pair, at.column // 32 * 4), word, 8)
                    name = self.operands.arithmetic.name
                    instructions.multiply_lines(builder, name, sums, self.local, columns, rows)

    def moments(self) -> Moments:
        """Each work-item adds up the chunks that it fetches."""
        rows = self.tile.rows
        places = [(x // rows * LINE_CHUNKS + self._chunk, x % rows) for x in self._lines]
        return Moments(self.operands, self.tile, places)

    def add_up(
        self, totals: Sequence[Sequence[Expr]], moments: Moments | None, early: bool
    ) -> None:
        """If it may start `early`, the first weights arrive while the kernel before still runs."""
        builder, rounds = self.builder, int(self.rounds)
        ahead = self.tile.rounds_ahead(rounds)
        with builder.loop("round", ahead, unroll=ahead) as round_:
            self.start(round_, self._weights)
        if early:
            instructions.await_inputs(builder)
        with builder.loop("round", ahead, unroll=ahead) as round_:
            self.start(round_, self._inputs)
            instructions.commit_copies(builder)
        with builder.loop("round", rounds, unroll=1) as round_:
            instructions.await_copies(builder, ahead - 1)
            instructions.release_local(builder)
            builder.barrier()
            self._multiply(round_, totals)
            self.start(round_ + ahead, lambda later: self._weights(later) + self._inputs(later))
            instructions.commit_copies(builder)
            if moments:
                lines = [E.minimum(x, self._count - 1) for x in self._lines]
                moments.add([self.read(round_, self._slot(x)) for x in lines])
            instructions.await_products(builder, 1)
        instructions.await_products(builder, 0, [total for row in totals for total in row])
