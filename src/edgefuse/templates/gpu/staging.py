"""Passes a tile's operands through local memory, so that the work-group loads each of them once.

Before, work-items that share a row or a column each load it from global memory:

    for step: sums += x[my rows, step] * w[my columns, step]

After, each work-item fetches its share of a *stage*, which is the whole tile's operands for a few
steps. The next stage is on its way while this one is multiplied:

    for round:
        next = my share of stage `round + 1`, from global memory
        stage = local[round % 2]
        for step in round: sums += stage[my rows, step] * stage[my columns, step]
        local[(round + 1) % 2][my share] = next; barrier

Where the GPU has asynchronous copies, `next` needs no registers, and several stages are in flight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.grid import unrolled
from edgefuse.templates.gpu.operands import Operands, as_copy
from edgefuse.templates.gpu.packing import TileWeights
from edgefuse.templates.gpu.tiles import STAGE_CHUNKS

Multiply = Callable[[Sequence[Expr], Sequence[Expr]], None]
Place = tuple[Expr, Expr, Expr]
"""A tile's group, its first row, and its number along the columns."""
Move = tuple[Expr, Expr, Expr]
"""Whether this work-item takes part, a slot of a stage, and the chunk that goes there."""


def pipeline(
    operands: Operands,
    weights: TileWeights,
    place: Place,
    multiply: Multiply,
    end_round: Callable[[], None],
    early: bool,
) -> None:
    """Calls `multiply` with this work-item's chunks at each step, and `end_round` for a stage."""
    stages = _RegisterStages(operands, weights, place, end_round)
    if early:
        instructions.await_inputs(operands.context.builder)
    if operands.problem().copies and operands.context.target.has_async_copies:
        stages.by_copies(multiply)
    else:
        stages.by_registers(multiply)


class Stages:
    """A stage holds the inputs' slots, and then the weights'."""

    alignment = 16

    def __init__(self, operands: Operands, weights: TileWeights, place: Place) -> None:
        self.operands, self.weights, self.tile = operands, weights, weights.tile
        self.builder, (self.group, self.top, self.column_tile) = operands.context.builder, place
        tile, arithmetic, chunks = self.tile, operands.arithmetic, self.tile.round_chunks
        self.item = ir.item_id(0, tile.items)
        self.rounds = E.ceil_div(operands.chunks, chunks)
        self.split, self.size = (n * chunks for n in (tile.rows, tile.rows + tile.columns))
        dtype = I32 if arithmetic.is_packed else arithmetic.element
        words = tile.stages * self.size * 4
        self.local = self.builder.array("stages", dtype, words, "local", self.alignment)

    def mine(self, count: int) -> list[Expr]:
        return [self.item + first for first in range(0, count, self.tile.items)]

    def position(self, round_: Expr, slot: Expr) -> Expr:
        return (round_ % self.tile.stages * self.size + slot) * 4

    def read(self, round_: Expr, slot: Expr) -> Expr:
        return self.builder.let("v", ir.load(self.local, self.position(round_, slot) + E.lane(4)))

    def start(self, round_: Expr, moves: Callable[[Expr], list[Move]]) -> None:
        """Starts to copy them, if there is such a round."""
        builder = self.builder
        with builder.when(round_ < self.rounds):
            for takes_part, slot, value in moves(builder.let("next", round_, below=self.rounds)):
                source, to = as_copy(value), self.position(round_, slot)
                with builder.when(takes_part):
                    if source is None:
                        builder.store(self.local, to + E.lane(4), value)
                    else:
                        instructions.copy_chunk(builder, self.local, to, *source)


class _RegisterStages(Stages):
    """Work-items read their operands from these, which have the chunks of each row in turn."""

    def __init__(
        self, operands: Operands, weights: TileWeights, place: Place, end_round: Callable[[], None]
    ) -> None:
        super().__init__(operands, weights, place)
        self.end_round = end_round
        self.rows = {
            slot: operands.locate(self.top + slot // STAGE_CHUNKS) for slot in self.mine(self.split)
        }

    def _moves(self, round_: Expr) -> list[Move]:
        operands, weights, tile = self.operands, self.weights, self.tile
        chunk, count = round_ * STAGE_CHUNKS + self.item % STAGE_CHUNKS, self.size - self.split
        moves = [
            (slot < self.split, slot, operands.input_chunk(row, self.group, chunk))
            for slot, row in self.rows.items()
        ]
        for slot in self.mine(count):
            if weights.in_order:
                value = weights.in_order.slot(self.group, self.column_tile, round_ * count + slot)
                moves.append((slot < count, self.split + slot, value))
            else:
                column = self.column_tile * tile.columns + slot // STAGE_CHUNKS
                (value,) = weights.chunks(self.group, column, 1, chunk)
                moves.append((slot < count, self.split + self._unpacked(slot), value))
        return moves

    def _unpacked(self, slot: Expr) -> Expr:
        """Where a chunk goes that is number `slot` when each column's come in turn."""
        tile, near = self.tile, self.weights.coordinates.neighbours
        shape = (tile.column_items, tile.item_columns, STAGE_CHUNKS // near, near)
        run, column, outer, inner = E.unflatten(slot, E.exprs(shape))
        return (outer * tile.columns + column * tile.column_items + run) * near + inner

    def _consume(self, round_: Expr, multiply: Multiply) -> None:
        tile, coordinates, read = self.tile, self.weights.coordinates, partial(self.read, round_)
        with unrolled(self.operands.context, "step", STAGE_CHUNKS // tile.step_chunks) as step:
            ws = self.weights.columns(step, lambda slot: read(self.split + slot))
            rows = [n * tile.row_items + coordinates.row for n in range(tile.item_rows)]
            multiply([read(row * STAGE_CHUNKS + step + coordinates.chunk) for row in rows], ws)
        self.end_round()

    def by_registers(self, multiply: Multiply) -> None:
        builder = self.builder
        count = self.rounds + E.smaller(self.rounds, 1)  # An empty sum has no stage to fetch.
        with builder.loop("round", count, unroll=1) as round_:
            coming = builder.let("next", E.minimum(round_, self.rounds - 1), below=self.rounds)
            moves = [(*move, builder.let("v", value)) for *move, value in self._moves(coming)]
            with builder.when(round_ > 0):
                self._consume(round_ + (self.tile.stages - 1), multiply)
            for takes_part, slot, value in moves:
                with builder.when(takes_part):
                    builder.store(self.local, self.position(round_, slot) + E.lane(4), value)
            builder.barrier()

    def by_copies(self, multiply: Multiply) -> None:
        builder, ahead = self.builder, self.tile.stages - 1

        def start(round_: Expr) -> None:
            self.start(round_, self._moves)
            instructions.commit_copies(builder)

        with builder.loop("round", ahead, unroll=ahead) as round_:
            start(round_)
        with builder.loop("round", self.rounds, unroll=1) as round_:
            instructions.await_copies(builder, ahead - 1)
            builder.barrier()
            start(round_ + ahead)
            self._consume(round_, multiply)
