"""What the three forms share: a work-group's walk over the keys, and its end."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.attention import LOWEST_PEAK
from edgefuse.templates.gpu.attention.heads import Heads
from edgefuse.templates.gpu.attention.softmax import (
    NOTHING,
    Combine,
    Partial,
    Records,
    across_lanes,
    fold,
    higher,
)
from edgefuse.templates.gpu.attention.staging import Stage, land
from edgefuse.templates.gpu.attention.tiles import Tile, record_words, stage_words
from edgefuse.templates.gpu.grid import unrolled
from edgefuse.templates.gpu.operands import join

Deliver = Callable[[Expr, Expr, Partial], None]
"""Takes a row, a vector of its columns, and what the keys that were walked give there."""


class Walk(ABC):
    """One tile of the rows that share the keys of `head`."""

    run = 4
    """Neighbouring columns that a member keeps. The team's members take such runs in turn."""

    def __init__(self, heads: Heads, tile: Tile, head: Expr, top: Expr) -> None:
        self.heads, self.tile, self.head, self.top = heads, tile, head, top
        self.context, self.builder = heads.context, heads.context.builder
        self.item = ir.item_id(0, tile.items)
        extents = E.exprs((tile.slices, tile.row_items, tile.team))
        self.slice, self.row_item, self.member = E.unflatten(self.item, extents)
        self.places = [
            heads.locate(head, top + n * tile.row_items + self.row_item)
            for n in range(tile.item_rows)
        ]
        self.peaks = [self.builder.register("peak", LOWEST_PEAK) for _ in self.places]
        self.weights = [self.builder.register("weight", NOTHING) for _ in self.places]
        self.key_chunks, self.value_chunks = heads.sizes.chunks(tile)
        self.local = self.builder.array("rounds", F32, heads.sizes.shared_words(tile), "local")
        """The stages, and afterwards the slices' results."""
        element, split = heads.sizes.element(tile), stage_words(tile.keys, self.key_chunks)
        self.key_stage = Stage(self.context, tile, self.local, 0, self.key_chunks, element)
        self.value_stage = Stage(self.context, tile, self.local, split, self.value_chunks, element)
        self._round_words = split + stage_words(tile.keys, self.value_chunks)

    @abstractmethod
    def walk(self, start: Expr, stop: Expr) -> list[Partial]:
        """For each of this work-item's rows, what its slice of these keys gives."""

    def hands_over(self) -> tuple[Expr, int, Expr]:
        """Whose results `walk` gave, among how many, and whether this work-item speaks for them."""
        return self.slice, self.tile.slices, E.TRUE

    @contextmanager
    def rounds(self, start: Expr, stop: Expr) -> Iterator[Expr]:
        """Gives each round's first key. The body calls `weigh` and then `turn_to_values` between
        its products."""
        builder, tile, stages = self.builder, self.tile, [self.key_stage, self.value_stage]
        self._start, self._stop = start, stop
        self._fetch_round(start)
        land(stages)
        with builder.loop("key", stop, start=start, step=tile.keys, unroll=1) as first:
            if tile.stages:
                builder.barrier()
            if tile.stages == 1:
                self._fetch(self.value_stage, self.heads.value, first)
            self._use_stage_of(first)
            yield first
            land(stages[: tile.stages])

    def turn_to_values(self, first: Expr) -> None:
        if self.tile.stages < 2:
            land([self.value_stage])
            self.builder.barrier()
        if self.tile.stages == 1:
            self._fetch_round(first + self.tile.keys)
        self._use_stage_of(first)

    def _use_stage_of(self, first: Expr) -> None:
        number = (first - self._start) // self.tile.keys % max(self.tile.stages, 1)
        self.key_stage.shift = self.value_stage.shift = number * self._round_words

    def _fetch_round(self, first: Expr) -> None:
        """Its keys and, with two stages, its values too."""
        self._use_stage_of(first)
        if self.tile.stages:
            self._fetch(self.key_stage, self.heads.key, first)
        if self.tile.stages > 1:
            self._fetch(self.value_stage, self.heads.value, first)

    def _fetch(self, stage: Stage, load: Callable[..., Expr], first: Expr) -> None:
        stage.fetch(lambda *at: load(self.head, *at, stage.element), first, self._stop)

    def inside(self, key: Expr) -> Expr:
        """A key past the end stands for the last."""
        return self.builder.let("key", E.minimum(key, self._stop - 1), below=self.heads.chain.keys)

    def weigh(
        self, products: list[Expr], first: Expr, keys: Expr, shrink: Callable[[list[Expr]], None]
    ) -> list[Expr]:
        """The weights of these keys for each row. `shrink` multiplies each row's totals by a
        factor, where the peaks have risen."""
        builder, softmax = self.builder, self.heads.softmax
        scores = [builder.register("score", product) for product in products]

        def finish(exists: Expr) -> None:
            for place, score in zip(self.places, scores, strict=True):
                builder.assign(score, self.heads.score(place, keys, score, exists))

        with builder.when((first + self.tile.keys > self._stop) | (self.tile.form == "dots")):
            finish(keys < self._stop)
        with builder.otherwise():
            finish(E.TRUE)
        peaks = [higher(fold(higher, x), peak) for x, peak in zip(scores, self.peaks, strict=True)]
        if self.tile.stages > 1:  # Here the copies do not hold up any reads of local memory.
            self._fetch_round(first + self.tile.keys)
        pairs = list(zip(self.peaks, self.across_team(higher, peaks), strict=True))
        have_risen = E.TRUE
        if self.tile.form == "matrix":
            have_risen = reduce(Expr.__or__, [softmax.is_far_below(*pair) for pair in pairs])
        with builder.when(have_risen):
            factors = [builder.let("shrink", softmax.power(*pair)) for pair in pairs]
            for pair, weight, factor in zip(pairs, self.weights, factors, strict=True):
                builder.assign(*pair)
                builder.assign(weight, weight * factor)
            shrink(factors)
        rows = zip(scores, self.peaks, strict=True)
        results = [builder.let("weights", softmax.power(*pair)) for pair in rows]
        for weight, row in zip(self.weights, results, strict=True):
            builder.assign(weight, weight + fold(Expr.__add__, row))
        return results

    def across_team(self, combine: Combine, values: list[Expr]) -> list[Expr]:
        """Each of `values`, combined over the members that hold different keys."""
        builder, team, count = self.builder, self.tile.team, len(values)
        if self.context.target.has_shuffles:
            return across_lanes(builder, combine, values, 1, team)
        shared = builder.array("members", F32, self.tile.items * count, "local")
        builder.store(shared, self.item * count + E.lane(count), join(values))
        builder.barrier()
        start = (self.item - self.member) * count + E.lane(count)
        result = builder.register("team", ir.load(shared, start))
        with unrolled(self.context, "member", team - 1) as n:
            builder.assign(result, combine(result, ir.load(shared, start + (n + 1) * count)))
        return [ir.shuffle(result, [n]) for n in range(count)]

    def partials(self, totals: list[Expr]) -> list[Partial]:
        weights = self.across_team(Expr.__add__, self.weights)
        return [Partial(*row) for row in zip(self.peaks, weights, totals, strict=True)]

    def compute(self, start: Expr, stop: Expr, deliver: Deliver) -> None:
        partials, (own, count, speaks) = self.walk(start, stop), self.hands_over()
        tile, builder, columns = self.tile, self.builder, self.heads.sizes.columns
        if count == 1:
            with builder.when(speaks):
                self._hand_over(partials, self.top, deliver)
            return
        records = Records(self.local, columns)
        each = min(
            self.local.size // (count * tile.row_items * record_words(columns)), len(partials)
        )
        pitch = each * tile.row_items

        def keep(row: Expr, at: Expr, partial: Partial) -> None:
            records.write(self.context, own * pitch + row, at, partial)

        for first in range(0, len(partials), each):
            if first or tile.stages:
                builder.barrier()
            some = partials[first : first + each]
            with builder.when(speaks):
                self._hand_over(some, E.ZERO, keep)
            builder.barrier()
            top = self.top + first * tile.row_items
            self._merge(records, count, pitch, top, len(some) * tile.row_items, deliver)

    def _hand_over(self, partials: list[Partial], top: Expr, deliver: Deliver) -> None:
        # Through an array, so that the epilogue is written once.
        context, builder, tile, columns = (
            self.context,
            self.builder,
            self.tile,
            self.heads.sizes.columns,
        )
        count, width = partials[0].total.lanes, math.gcd(self.run, columns)
        held = builder.array("held", F32, len(partials) * (count + 2))
        rows = [join([x.total, x.peak, x.weight]) for x in partials]
        builder.store(held, E.lane(held.size), join(rows))
        with (
            unrolled(context, "row", len(partials)) as n,
            unrolled(context, "run", count // width) as run,
        ):
            outer, inner = run * width // self.run, run % (self.run // width)
            number = (outer * tile.team + self.member) * (self.run // width) + inner
            with builder.when(number < columns // width):
                at = builder.let("run", number, below=columns // width) * width + E.lane(width)
                places = (count, count + 1, run * width + E.lane(width))
                partial = Partial(*(ir.load(held, n * (count + 2) + x) for x in places))
                deliver(top + n * tile.row_items + self.row_item, at, partial)

    def _merge(
        self, records: Records, count: int, pitch: int, top: Expr, rows: int, deliver: Deliver
    ) -> None:
        """Each of `count` parts has a record for `pitch` rows."""
        builder, items, columns = self.builder, self.tile.items, records.columns
        width = math.gcd(columns, 4 if rows * columns >= 2 * items else 1)
        runs = rows * columns // width
        with unrolled(self.context, "turn", -(-runs // items)) as turn:
            run = turn * items + self.item
            with builder.when(run < runs):
                run = builder.let("run", run, below=runs)
                row, at = (
                    run // (columns // width),
                    run % (columns // width) * width + E.lane(width),
                )
                merged = self.heads.softmax.merge(
                    count, lambda n: records.read(n * pitch + row, at)
                )
                deliver(top + row, at, merged)
