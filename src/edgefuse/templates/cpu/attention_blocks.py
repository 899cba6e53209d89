"""Attention for many queries, with a running softmax over blocks of keys.

A row is one query of one head. The rows of all the heads that share their keys go together:

    for head of keys, block of rows:                # tasks share these out
        for block of keys that some row sees:
            panels = transpose(k[keys]), v[keys]
            for tile of rows, on the keys that it sees:
                logits = mask(q[tile] @ panels.k)
                new = max(peak[tile], max(logits)); fade = exp(peak[tile] - new); peak[tile] = new
                powers = exp(logits - new)
                total[tile] = total[tile] * fade + sum(powers)
                mixed[tile] = mixed[tile] * fade + powers @ panels.v
        y[rows] = mixed / total

Tiles and blocks of keys start at fixed places, so a result does not depend on the tasks.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from edgefuse import expr as E
from edgefuse.dtypes import F32, INDEX
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.kernel.functions import softmax_power
from edgefuse.templates.attention import LOWEST_PEAK
from edgefuse.templates.cpu import tiles
from edgefuse.templates.cpu.attention_rows import Softmax, Stretch, larger
from edgefuse.templates.cpu.extents import round_up
from edgefuse.templates.cpu.formats import OperandFormat
from edgefuse.templates.cpu.operands import transposed
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.sweep import count_tasks, shape_text, share, task_loop, vector_loop

_FORMAT = OperandFormat(F32, F32, F32)
_PANEL_FLOATS = 32 << 10
"""Of the keys and values of one block. Each tile reads them all, from the second-level cache."""
_MOST_KEYS = 512
_MOST_TILES = 48
"""With so many in a block of rows, copying the panels takes about a hundredth of the time."""
_ZERO = E.const(0, F32)


class Blocks:
    def __init__(self, softmax: Softmax) -> None:
        context, chain, lanes = softmax.context, softmax.chain, softmax.lanes
        self.softmax, self.context, self.chain, self.lanes = softmax, context, chain, lanes
        self.builder, self.rows = context.builder, chain.queries * chain.shared
        self.depth, self.columns = (int(round_up(n, lanes)) for n in (chain.depth, chain.columns))
        self.step = 4 if tiles.by_lane(context.target) else 1
        """Terms of a sum that one load of the left operand brings."""

        def tile(columns: int, heights: range) -> tiles.Tile:
            rows = tiles.covered(self.rows)
            return tiles.choose_tile(context.target, _FORMAT, rows, columns, heights)

        self.mixing = tile(self.columns, range(1, tiles.MOST_POINTERS + 1))
        self.height = self.mixing.rows
        self.scoring = tile(tiles.covered(chain.keys), range(self.height, self.height + 1))
        fitting = min(_PANEL_FLOATS // (self.depth + self.columns), _MOST_KEYS)
        self.length = max(fitting // self.scoring.width, 1) * self.scoring.width
        """Keys in a block."""
        if isinstance(chain.keys, int):
            self.length = min(self.length, int(round_up(chain.keys, lanes)))

        self.groups, self.count = chain.heads // chain.shared, E.ceil_div(self.rows, self.height)
        work = chain.heads * chain.queries * chain.keys * (self.depth + self.columns) // lanes
        self.tasks = count_tasks(context, work, self.groups * self.count)
        shares = E.ceil_div(self.tasks, E.larger(self.groups, 1))
        self.blocks = E.smaller(E.larger(E.ceil_div(self.count, _MOST_TILES), shares), self.count)
        self._lay_out_scratch()

    def _lay_out_scratch(self) -> None:
        lanes, builder = self.lanes, self.builder
        rows = E.smaller(self.count, _MOST_TILES) * self.height
        self.pitch, self.key_pitch = self.length + lanes, (self.depth + 1) * lanes
        width = int(round_up(self.columns, self.mixing.width))
        sizes = [
            *(self.length // lanes * self.key_pitch, self.length * width),
            *(rows * self.depth, rows * self.columns, rows * lanes, rows),
        ]
        self.scratch, start = thread_scratch(self.context, "panels", F32, sum(sizes), self.tasks)
        self.k, self.v, self.q, self.mixed, self.totals, self.peaks, _ = (
            start + offset for offset in accumulate(sizes, initial=0)
        )
        self.scores = builder.array("scores", F32, self.height * self.pitch)
        self.latest = builder.array("latest", F32, self.height)
        self.fades = builder.array("fades", F32, self.height)
        self.limits = builder.array("limits", INDEX, 2 * _MOST_TILES)
        self.square = builder.array("square", F32, lanes * lanes)

    def emit(self) -> None:
        builder, chain, length = self.builder, self.chain, self.length
        with task_loop(builder, "unit", self.tasks, self.groups * self.blocks) as unit:
            group, block = E.unflatten(unit, E.exprs((self.groups, self.blocks)))
            self._head = builder.let("group", group, below=self.groups) * chain.shared
            # Later queries see more keys. They go first, so that short tasks are left for the end.
            first, last = share(self.blocks - 1 - block, self.blocks, self.count)
            self._first_row = builder.let("tile", first, below=self.count) * self.height
            count = builder.let("tiles", last - first, below=_MOST_TILES + 1)
            self._start_rows(count)
            start, stop = self._find_limits(count)
            with builder.loop("block", (stop + length - 1) // length, start=start // length) as n:
                keys = self.softmax.stretch(n * length, length, start, stop)
                self._copy(keys, of_keys=True)
                self._copy(keys, of_keys=False)
                with builder.loop("tile", count) as tile:
                    self._attend(tile, n * length)
            self._finish_rows(count)
        comment = (
            f"scores of {shape_text((chain.heads, chain.queries, chain.keys))} in tiles of "
            f"{self.scoring}, {length} keys at a time for {chain.shared} head(s)"
        )
        self.context.launch("attention", comment, [self.tasks])

    def _point(self, row: Expr) -> tuple[Expr, Expr]:
        """The query and head of one of the block's rows. Those past the end repeat the last."""
        let, shared = self.builder.let, self.chain.shared
        number = let("row", E.minimum(self._first_row + row, self.rows - 1), below=self.rows)
        query = let("query", number // shared, below=self.chain.queries)
        return query, self._head + let("member", number % shared, below=shared)

    def _start_rows(self, count: Expr) -> None:
        builder, chain, lanes, scratch = self.builder, self.chain, self.lanes, self.scratch
        with builder.loop("row", count * self.height) as row:
            point, later = self._point(row), self._point(row + lanes)
            self.softmax.prefetch(
                lambda at: self.context.load(chain.q, (*later, at)), 0, chain.depth
            )
            with builder.loop("at", self.depth // lanes) as n:
                at = n * lanes + E.lane(lanes)
                q = self.context.load_padded(chain.q, (*point, at), at < chain.depth)
                builder.store(scratch, self.q + row * self.depth + at, q)
            with builder.loop("at", self.columns // lanes) as n:
                at = n * lanes + E.lane(lanes)
                builder.store(scratch, self.mixed + row * self.columns + at, _ZERO)
            builder.store(scratch, self.totals + row * lanes + E.lane(lanes), _ZERO)
            builder.store(scratch, self.peaks + row, LOWEST_PEAK)

    def _find_limits(self, count: Expr) -> tuple[Expr, Expr]:
        """Notes the keys that each tile sees, and gives those that any does."""
        builder, chain = self.builder, self.chain
        start = builder.register("start", E.as_expr(chain.keys))
        stop = builder.register("stop", E.ZERO)
        with builder.loop("tile", count) as tile:
            first, last = (self._point(tile * self.height + n)[0] for n in (0, self.height - 1))
            limits = self.softmax.visible(self._head, chain.shared, first, last)
            for n, limit in enumerate(limits):
                builder.store(self.limits, 2 * tile + n, limit)
            builder.assign(start, E.minimum(start, limits[0]))
            builder.assign(stop, E.maximum(stop, limits[1]))
        return builder.let("start", start), builder.let("stop", stop)

    def _key_place(self, key: Expr, feature: Expr) -> Expr:
        lanes = self.lanes
        return self.k + key // lanes * self.key_pitch + feature * lanes + key % lanes

    def _value_place(self, key: Expr, column: Expr) -> Expr:
        width = self.mixing.width
        return self.v + (column // width * self.length + key) * width + column % width

    def _copy(self, keys: Stretch, *, of_keys: bool) -> None:
        """Fills panels, a square at a time. Vectors of keys lie along the keys, and vectors of
        values along their features."""
        builder, lanes, softmax = self.builder, self.lanes, self.softmax
        size, place = (
            (self.depth, self._key_place) if of_keys else (self.columns, self._value_place)
        )
        along_keys = softmax.lies_along_keys(of_keys=of_keys)
        with (
            builder.loop("vector", keys.stop, start=keys.start) as n,
            builder.loop("features", size // lanes) as part,
        ):

            def line(number: E.Operand, *, along_keys: bool) -> tuple[Expr, Expr]:
                key, feature = (E.lane(lanes), number) if along_keys else (number, E.lane(lanes))
                return n * lanes + key, part * lanes + feature

            with builder.loop("line", lanes) as number:
                key, feature = line(number, along_keys=along_keys)
                at, exists = keys.first + key, softmax.exists(keys.first + key)
                if not along_keys:
                    softmax.prefetch_row(
                        self._head, at + lanes, part, size // lanes, of_keys=of_keys
                    )
                x = softmax.element(
                    of_keys=of_keys, head=self._head, key=at, feature=feature, exists=exists
                )
                if along_keys == of_keys:
                    builder.store(self.scratch, place(key, feature), x)
                    return
                builder.store(self.square, number * lanes + E.lane(lanes), x)
            lines = [ir.load(self.square, row * lanes + E.lane(lanes)) for row in range(lanes)]
            for row, x in enumerate(transposed([builder.let("line", x) for x in lines])):
                builder.store(self.scratch, place(*line(row, along_keys=of_keys)), x)

    def _attend(self, tile: Expr, first: Expr) -> None:
        """One tile of rows, on the block of keys at `first`."""
        builder, top = self.builder, tile * self.height
        start, stop = (builder.let("limit", ir.load(self.limits, 2 * tile + n)) for n in (0, 1))
        keys = self.softmax.stretch(first, self.length, start, stop)
        with builder.when(keys.start < keys.stop):
            self._score(top, keys)
            self._weigh(top, keys)
            low, high = (E.clamp(n - first, 0, self.length) for n in (start, stop))
            self._mix(top, low // self.step, (high + self.step - 1) // self.step)

    def _multiply(
        self,
        steps: tuple[E.Operand, E.Operand],
        left: Callable[[int, Expr], Expr],
        right: Callable[[Expr, int], Expr],
        count: int,
    ) -> list[list[Expr]]:
        """The sums of a tile with `count` vectors, by row and vector."""
        builder, step = self.builder, self.step
        sums = [
            [builder.register("sum", _ZERO, self.lanes) for _ in range(count)]
            for _ in range(self.height)
        ]
        with builder.loop("k", steps[1], start=steps[0]) as k:
            inputs: dict[int, Expr] = {}
            for term in range(step):
                vectors = [builder.let("w", right(k * step + term, n)) for n in range(count)]
                for row, totals in enumerate(sums):
                    if not term:
                        inputs[row] = builder.let("x", left(row, k * step + E.lane(step)))
                    x = ir.shuffle(inputs[row], [term])
                    for total, w in zip(totals, vectors, strict=True):
                        builder.assign(total, E.fma(x, w, total))
        return sums

    def _score(self, top: Expr, keys: Stretch) -> None:
        builder, lanes, wide = self.builder, self.lanes, self.scoring.vectors

        def panel(first: Expr, count: int) -> None:
            def at(n: int) -> Expr:
                return (first + n) * lanes + E.lane(lanes)

            sums = self._multiply(
                (0, E.ceil_div(self.chain.depth, self.step)),
                lambda row, k: ir.load(self.scratch, self.q + (top + row) * self.depth + k),
                lambda k, n: ir.load(self.scratch, self._key_place(at(n), k)),
                count,
            )
            for row, totals in enumerate(sums):
                for n, total in enumerate(totals):
                    builder.store(self.scores, row * self.pitch + at(n), total)

        rest = builder.let("rest", keys.stop - E.maximum(keys.stop - keys.start, 0) % wide)
        with builder.loop("panel", rest, start=keys.start, step=wide) as first:
            panel(first, wide)
        if wide > 1:
            with builder.loop("panel", keys.stop, start=rest) as first:
                panel(first, 1)

    def _weigh(self, top: Expr, keys: Stretch) -> None:
        """Each step is done for all the tile's rows, so that none waits for the one before."""
        builder, scratch, softmax = self.builder, self.scratch, self.softmax
        with builder.loop("row", self.height) as row:
            peak = softmax.logits(*self._point(top + row), keys, self.scores, row * self.pitch)
            builder.store(self.latest, row, peak)
        rows = E.lane(self.height)
        old = builder.let("old", ir.load(scratch, self.peaks + top + rows))
        new = builder.let("new", larger(old, ir.load(self.latest, rows)))
        builder.store(scratch, self.peaks + top + rows, new)
        builder.store(self.fades, rows, softmax_power(old - new))
        with builder.loop("row", self.height) as row:
            peak = ir.load(scratch, self.peaks + top + row)
            total = softmax.powers(keys, self.scores, row * self.pitch, peak)
            self._add(self.totals + (top + row) * self.lanes + E.lane(self.lanes), row, total)

    def _add(self, at: Expr, row: E.Operand, part: Expr) -> None:
        """Brings a running sum under the row's new peak, and adds this block's `part`."""
        faded = E.fma(ir.load(self.scratch, at), ir.load(self.fades, row), part)
        self.builder.store(self.scratch, at, faded)

    def _mix(self, top: Expr, start: Expr, stop: Expr) -> None:
        lanes, width = self.lanes, self.mixing.width

        def panel(first: Expr, count: int) -> None:
            def at(n: int) -> Expr:
                return first + n * lanes + E.lane(lanes)

            sums = self._multiply(
                (start, stop),
                lambda row, key: ir.load(self.scores, row * self.pitch + key),
                lambda key, n: ir.load(self.scratch, self._value_place(key, at(n))),
                count,
            )
            for row, totals in enumerate(sums):
                for n, total in enumerate(totals):
                    self._add(self.mixed + (top + row) * self.columns + at(n), row, total)

        whole, rest = divmod(self.columns, width)
        with self.builder.loop("panel", whole) as number:
            panel(number * width, self.mixing.vectors)
        if rest:
            panel(E.const(whole * width), rest // lanes)

    def _finish_rows(self, count: Expr) -> None:
        builder, chain, lanes, scratch = self.builder, self.chain, self.lanes, self.scratch
        with builder.loop(
            "row", E.minimum(count * self.height, self.rows - self._first_row)
        ) as row:
            point = self._point(row)
            parts = ir.load(scratch, self.totals + row * lanes + E.lane(lanes))
            total = builder.let("total", ir.fold_lanes("add", parts))
            peak = builder.let("peak", ir.load(scratch, self.peaks + row))

            def store(at: Expr) -> None:
                mixed = ir.load(scratch, self.mixed + row * self.columns + at)
                y = builder.let("y", chain.result(*point, mixed, peak, total))
                self.context.store((*point, at), y)

            vector_loop(builder, "column", chain.columns, lanes, store)
