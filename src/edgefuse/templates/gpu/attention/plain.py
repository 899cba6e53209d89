"""Attention in float32 arithmetic, on any GPU.

In *blocks*, a team's members take different keys, and tell each other their weights:

    for round:
        scores[my rows, my keys] = queries @ transpose(keys)
        local = softmax's next terms(scores); barrier
        totals[my rows, my columns] += local @ values

In *dots*, they take different channels of the same few keys, and add up each score with shuffles.
That suits a few rows: neighbours read neighbouring memory, and a round has no barrier.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.gpu import instructions
from edgefuse.templates.gpu.attention.softmax import (
    NOTHING,
    Combine,
    Partial,
    across_lanes,
    lanes_of,
)
from edgefuse.templates.gpu.attention.walk import Walk
from edgefuse.templates.gpu.grid import unrolled
from edgefuse.templates.gpu.operands import join


class _PlainWalk(Walk):
    def _own_chunks(self, chunks: int) -> list[Expr]:
        return [self.member + first for first in range(0, chunks, self.tile.team)]

    def _totals(self) -> list[Expr]:
        lanes = 4 * len(self._own_chunks(self.value_chunks))
        return [self.builder.register("totals", NOTHING, lanes) for _ in self.places]

    def _shrink(self, totals: list[Expr], factors: list[Expr]) -> None:
        for total, factor in zip(totals, factors, strict=True):
            self.builder.assign(total, total * factor)

    def _read(self, load: Callable[..., Expr], key: Expr, chunks: list[Expr]) -> Expr:
        parts = [load(self.head, key, chunk * 4 + E.lane(4), E.TRUE, F32) for chunk in chunks]
        return self.builder.let("v", join(parts))

    def _queries(self, chunks: list[Expr]) -> list[Expr]:
        rows = [
            [self.heads.query(place, chunk * 4 + E.lane(4), F32) for chunk in chunks]
            for place in self.places
        ]
        return [self.builder.let("q", join(row)) for row in rows]


def _dots(total: Expr, query: Expr, keys: list[Expr]) -> Expr:
    """`total` plus the query's product with each key, a lane for each."""
    for n, x in enumerate(lanes_of(query)):
        total = E.fma(x, join([ir.shuffle(key, [n]) for key in keys]), total)
    return total


class BlockWalk(_PlainWalk):
    def walk(self, start: Expr, stop: Expr) -> list[Partial]:
        builder, tile, totals = self.builder, self.tile, self._totals()
        own, rows = self.slice * tile.slice_keys, tile.item_rows
        shared = builder.array("weights", F32, tile.keys * tile.weight_pitch, "local")

        def position(key: Expr) -> Expr:
            return key * tile.weight_pitch + self.row_item * rows + E.lane(rows)

        with self.rounds(start, stop) as first:
            keys = [own + n * tile.team + self.member for n in range(tile.item_keys)]
            products = self._score(first, keys)
            spread = first + keys[0] + E.lane(tile.item_keys) * tile.team
            weights = self.weigh(products, first, spread, partial(self._shrink, totals))
            for n, key in enumerate(keys):
                builder.store(shared, position(key), join([ir.shuffle(x, [n]) for x in weights]))
            self.turn_to_values(first)
            with unrolled(self.context, "term", tile.slice_keys, self._steps_at_once()) as term:
                values = self._values(first, own + term)
                factors = builder.let("p", ir.load(shared, position(own + term)))
                for total, factor in zip(totals, lanes_of(factors), strict=True):
                    builder.assign(total, E.fma(factor, values, total))
            if self.context.target.has_shuffles and not tile.stages:
                builder.barrier()  # The others pass one before they write weights again.
        return self.partials(totals)

    def _steps_at_once(self) -> int:
        """A mobile GPU has no registers to spare for loads that are in flight."""
        return 16 if self.context.target.fast_local_memory else 1

    def _score(self, first: Expr, keys: list[Expr]) -> list[Expr]:
        builder, staged = self.builder, self.tile.stages
        products = [builder.register("products", NOTHING, len(keys)) for _ in self.places]
        keys = keys if staged else [self.inside(first + key) for key in keys]
        steps = -(-self._steps_at_once() // len(keys))
        with unrolled(self.context, "chunk", self.key_chunks, steps) as chunk:
            if staged:
                places = [self.key_stage.position(key, chunk) + E.lane(4) for key in keys]
                chunks = [builder.let("k", ir.load(self.local, at)) for at in places]
            else:
                chunks = [self._read(self.heads.key, key, [chunk]) for key in keys]
            for total, query in zip(products, self._queries([chunk]), strict=True):
                builder.assign(total, _dots(total, query, chunks))
        return products

    def _values(self, first: Expr, key: Expr) -> Expr:
        chunks = self._own_chunks(self.value_chunks)
        if not self.tile.stages:
            return self._read(self.heads.value, self.inside(first + key), chunks)
        places = [self.value_stage.position(key, chunk) + E.lane(4) for chunk in chunks]
        return self.builder.let("v", join([ir.load(self.local, at) for at in places]))


class DotWalk(_PlainWalk):
    def prefetch(self, start: Expr, stop: Expr) -> None:
        """Asks the cache for the first round of these keys and their values. A decoder's weights
        have pushed them out, and they can come while the kernel before this one still runs."""
        heads, tile = self.heads, self.tile
        operands = (heads.key, self.key_chunks), (heads.value, self.value_chunks)
        for n, (load, chunks) in product(range(tile.item_keys), operands):
            key = start + n * tile.slices + self.slice
            for chunk in self._own_chunks(chunks):
                for x in ir.loads(load(self.head, key, chunk * 4, key < stop, F32)):
                    if not any(map(ir.loads, x.args)):
                        instructions.prefetch(self.builder, x.attr, *x.args)

    def walk(self, start: Expr, stop: Expr) -> list[Partial]:
        builder, tile, totals = self.builder, self.tile, self._totals()
        channels, columns = map(self._own_chunks, (self.key_chunks, self.value_chunks))
        queries = self._queries(channels)
        with self.rounds(start, stop) as first:
            own = [self.inside(first + n * tile.slices + self.slice) for n in range(tile.item_keys)]
            keys = [self._read(self.heads.key, key, channels) for key in own]
            values = [self._read(self.heads.value, key, columns) for key in own]
            parts = lanes_of(join([_dots(NOTHING, query, keys) for query in queries]))
            sums = across_lanes(builder, Expr.__add__, parts, 1, tile.team)
            products = [join(sums[n : n + len(own)]) for n in range(0, len(sums), len(own))]
            spread = first + E.lane(len(own)) * tile.slices + self.slice
            weighed = self.weigh(products, first, spread, partial(self._shrink, totals))
            for total, weights in zip(totals, weighed, strict=True):
                result = total
                for weight, value in zip(lanes_of(weights), values, strict=True):
                    result = E.fma(weight, value, result)
                builder.assign(total, result)
        span = tile.team, self.context.target.subgroup_size
        return [self.heads.softmax.merge_lanes(part, *span) for part in self.partials(totals)]

    def across_team(self, combine: Combine, values: list[Expr]) -> list[Expr]:
        return [self.builder.let("own", x) for x in values]

    def hands_over(self) -> tuple[Expr, int, Expr]:
        size = self.context.target.subgroup_size
        return self.item // size, self.tile.items // size, self.item % size < self.tile.team
