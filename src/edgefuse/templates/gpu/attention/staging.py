"""Passes each round's keys and values through local memory, one while the other is in use.

for round:
    start to fetch the values
    scores = queries @ transpose(local keys); barrier
    start to fetch the next keys
    totals += weights @ local values; barrier

With two stages, a whole round is fetched while the one before it is in use. That leaves one
barrier, and so the softmax of some rows overlaps the products of others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from edgefuse import expr as E
from edgefuse.dtypes import DType
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.attention.tiles import Tile, stage_words
from edgefuse.templates.gpu.operands import as_copy

Chunk = Callable[[Expr, Expr, Expr], Expr]
"""Takes a key, a vector of channels, and whether the key exists. Gives zeros where not."""


class Stage:
    """The keys, or the values, of one round. Each has `chunks` of 16 bytes."""

    def __init__(
        self,
        context: KernelContext,
        tile: Tile,
        local: ir.Buffer,
        offset: int,
        chunks: int,
        element: DType,
    ) -> None:
        self.context, self.tile, self.local, self.offset = context, tile, local, offset
        self.chunks, self.element = chunks, element
        self.shift = E.ZERO
        """Words by which the present stage lies after the first."""
        self.fetched: list[tuple[Expr, Expr, Expr]] = []
        """In registers: whether this work-item takes part, a place, and what goes there."""
        self.copies = False

    def position(self, key: Expr, chunk: E.Operand) -> Expr:
        """In words."""
        return key * stage_words(1, self.chunks) + chunk * 4 + self.offset + self.shift

    def fetch(self, source: Chunk, first: Expr, stop: Expr) -> None:
        builder, tile, lanes = self.context.builder, self.tile, 16 // self.element.itemsize
        item = ir.item_id(0, tile.items)
        for start in range(0, tile.keys * self.chunks, tile.items):
            key, chunk = (item + start) // self.chunks, (item + start) % self.chunks
            takes_part, to = key < tile.keys, self.position(key, chunk)
            valid = takes_part & (first + key < stop)
            value = source(first + key, chunk * lanes + E.lane(lanes), valid)
            if self.context.target.has_async_copies and (copy := as_copy(value)):
                self.copies = True
                with builder.when(takes_part):
                    instructions.copy_chunk(builder, self.local, to, *copy)
            else:
                self.fetched.append((takes_part, to, builder.let("v", value)))
        if self.copies:
            instructions.commit_copies(builder)


def land(stages: Sequence[Stage]) -> None:
    """Finishes this work-item's share of each one's last `fetch`."""
    for stage in stages:
        builder, lanes = stage.context.builder, 16 // stage.element.itemsize
        for takes_part, to, value in stage.fetched:
            with builder.when(takes_part):
                builder.store(stage.local, to * (lanes // 4) + E.lane(lanes), value)
        stage.fetched = []
    if any(stage.copies for stage in stages):
        instructions.await_copies(stages[0].context.builder, 0)
