"""Tiles of a block-quantized product whose input is int8, or is rounded to it.

Before, each code becomes a float:

    for k: sum += x[k] * (code[k] - zero) * scale

After, a block is summed in integers, by the processor's dot product of bytes:

    part = -zero * sum(x)                       # the sum was taken when `x` was rounded
    for word: part += dot(word & 0x0F0F0F0F, x[0, 2, 4, 6]) + dot(word >> 4 ..., x[1, 3, 5, 7])
    sum += float(part) * (scale * step)

The codes that one mask picks from a word are a *plane*. The input is stored in the order of the
planes, so the codes stay in the order of the file.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from edgefuse import expr as E
from edgefuse.dtypes import F32, I8, I16, I32, U8
from edgefuse.expr import Dim, Expr
from edgefuse.kernel import ir
from edgefuse.templates.blocks import Blocks, steps_per_unit
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.block_panels import VECTORS, BlockPanels
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.cpu.tiles import by_lane

Tile = list[list[Expr]]
"""Vectors of sums, by row and then by their place in the panel."""
_SPARE_REGISTERS = 8
_HALVES = (0, 1, 4, 5), (2, 3, 6, 7)
"""Take two rows of four columns to two squares of 2x2, and back."""


class IntegerTiles:
    def __init__(self, context: KernelContext, blocks: Blocks) -> None:
        target = context.target
        self.context, self.blocks = context, blocks
        self._run = 16 if blocks.block % 32 else 32
        """The terms that are unrolled. Their products with codes of 4 bits sum within 16 bits."""
        self._planes = 8 // blocks.bits
        self._paired = target.has_feature("i8mm") and 8 * self._planes <= self._run
        self._word = 8 if self._paired else 4
        self._shift = 128 * (target.dot4 == "s8s8" and blocks.bits == 8)
        """What is taken from codes and zero points, where the dot product needs signed bytes."""
        self._is_roomy = target.vector_registers > 16 and target.has_dot4
        self.heights = (6, 2, 1) if self._is_roomy else (4, 2, 1)
        self.row_bytes = blocks.depth + 8 * blocks.count
        self.panels = BlockPanels(context, blocks, self._word)

    def allocate(self, rows: Dim, tasks: Dim) -> None:
        """Each tile has, for each block, its rows' bytes, then their steps, then their sums."""
        self._buffer, self._base = thread_scratch(
            self.context, "rows", I32, rows * (self.row_bytes // 4), tasks
        )

    def _record(self, tile: Expr, block: Expr) -> Expr:
        size = self.heights[0] * (self.blocks.block // 4 + 2)
        return self._base + (tile * self.blocks.count + block) * size

    def _terms(self, record: Expr, run: Expr, row: Expr, word: Expr | int) -> Expr:
        """Where a word of a run is. Arm's matrix instruction takes eight bytes from two rows."""
        height, length = self.heights[0], self._run // 4
        together = 2 if self._paired else length
        start = record + run * length * height + row * together
        return start + word // together * together * height + word % together

    def _step(self, record: Expr, row: Expr) -> Expr:
        return record + self.heights[0] * (self.blocks.block // 4) + row

    def _sum(self, record: Expr, row: Expr) -> Expr:
        return self._step(record, row) + self.heights[0]

    def copy_row(self, source: Expr, tile: Expr, row: Expr) -> None:
        builder, blocks, size = self.context.builder, self.blocks, self._run
        runs, lanes = blocks.block // size, min(self.context.target.lanes, size)
        order = [
            start + byte * self._planes + plane
            for start in range(0, size, self._word * self._planes)
            for plane in range(self._planes)
            for byte in range(self._word)
        ]
        with builder.loop("block", blocks.count) as block:

            def load(run: Expr) -> Expr:
                at = block * blocks.block + run * size + E.lane(size)
                return self.context.load(blocks.x, (source, at))

            record, factor = self._record(tile, block), None
            if blocks.rounds_input:
                # The bits of magnitudes are in the order of their values, and a NaN's come last.
                most = builder.register("most", E.const(0, I32), lanes)
                with builder.loop("run", runs) as run:
                    bits = E.bitcast(abs(load(run)), I32)
                    builder.assign(most, E.maximum(most, _folded("max", bits, lanes)))
                reach = builder.let("reach", E.bitcast(ir.fold_lanes("max", most), F32))
                factor = builder.let("factor", steps_per_unit(reach))
                builder.store(self._buffer, self._step(record, row), reach / 127)
            total = builder.register("total", E.const(0, I32), lanes)
            with builder.loop("run", runs) as run:
                x = load(run) if factor is None else E.unary("rint", load(run) * factor)
                whole = builder.let("whole", x.cast(I32))
                builder.assign(total, total + _folded("add", whole, lanes))
                words = builder.let("words", E.bitcast(ir.shuffle(whole.cast(I8), order), I32))
                together = 2 if self._paired else words.lanes
                for n in range(0, words.lanes, together):
                    at = self._terms(record, run, row, n) + E.lane(together)
                    builder.store(self._buffer, at, ir.shuffle(words, range(n, n + together)))
            zero = self.panels.zero
            weight = -1 if zero is None else self._shift - zero
            builder.store(
                self._buffer, self._sum(record, row), ir.fold_lanes("add", total) * weight
            )

    def select(self, panel: Expr, rows: Expr) -> None:
        """Makes a panel current, which `rows` rows will then be multiplied by."""
        self._panel = panel

    def multiply(self, tile: Expr, first: Expr, height: int, held: ir.Buffer) -> None:
        """Leaves in `held` the sums of `height` rows of a tile, from its row `first` on."""
        builder, target = self.context.builder, self.context.target
        lanes, zero = target.lanes, E.const(0, F32)
        places = {
            (row, n): (row * VECTORS + n) * lanes + E.lane(lanes)
            for row in range(height)
            for n in range(VECTORS)
        }
        fit = (
            2 * len(places) + _SPARE_REGISTERS + height * by_lane(target) <= target.vector_registers
        )
        totals = {cell: builder.register("sum", zero, lanes) for cell in places if fit}
        for place in () if fit else places.values():
            builder.store(held, place, zero)
        with builder.loop("block", self.blocks.count) as block:
            ours, theirs = self._record(tile, block), self.panels.record(self._panel, block)
            rows = [first + row for row in range(height)]
            parts = self._block(ours, theirs, rows)
            scales = [builder.let("scale", self.panels.scales(theirs, n)) for n in range(VECTORS)]
            for (row, n), place in places.items():
                scale = scales[n]
                if self.blocks.rounds_input:
                    scale *= ir.load(self._buffer, self._step(ours, rows[row]), dtype=F32)
                part = parts[row][n].cast(F32)
                if fit:
                    builder.assign(totals[row, n], E.fma(part, scale, totals[row, n]))
                else:
                    builder.store(held, place, E.fma(part, scale, ir.load(held, place)))
        for cell, total in totals.items():
            builder.store(held, places[cell], total)

    def _block(self, ours: Expr, theirs: Expr, rows: Sequence[Expr]) -> Tile:
        """The integer sums of one block."""
        builder, target = self.context.builder, self.context.target
        starts = []
        for row in rows:
            line = [ir.splat(ir.load(self._buffer, self._sum(ours, row)), target.lanes)] * VECTORS
            if self.panels.zero is None:
                zeros = [self.panels.zeros(theirs, n).cast(I32) for n in range(VECTORS)]
                line = [line[0] * (zero - self._shift) for zero in zeros]
            starts.append(line)
        if self._paired:
            starts = [_regrouped(starts[n], starts[n : n + 2][-1]) for n in range(0, len(rows), 2)]
        runs = self.blocks.block // self._run
        if target.has_dot4 or runs > 1:
            starts = [[builder.register("part", start) for start in line] for line in starts]
        with builder.loop("run", runs) as run:
            self.panels.prefetch(theirs, run, runs)
            if self._paired:
                self._squares(starts, ours, theirs, run, rows[::2])
            elif target.has_dot4:
                self._dots(starts, ours, theirs, run, rows)
            else:
                sums = self._short_sums(ours, theirs, run, rows)
                if runs == 1:
                    return [
                        list(map(Expr.__add__, *pair)) for pair in zip(starts, sums, strict=True)
                    ]
                for line, more in zip(starts, sums, strict=True):
                    for part, each in zip(line, more, strict=True):
                        builder.assign(part, part + each)
        if not self._paired:
            return starts
        return [
            [ir.shuffle(a, picks, b) for a, b in zip(line[::2], line[1::2], strict=True)]
            for line in starts
            for picks in _HALVES
        ]

    def _steps(self, height: int) -> Iterator[Expr]:
        """Counts the words of input in a run. Unrolled, a tile that fills the registers spills."""
        target, count = self.context.target, self._run // 4
        if self._is_roomy or height == 1:
            yield from map(E.const, range(count))
            return
        together = max(self._planes, 4 * by_lane(target))
        with self.context.builder.loop("word", count // together) as word:
            yield from (word * together + n for n in range(together))

    def _plane(self, theirs: Expr, run: Expr, step: Expr, vector: int, field: range) -> Expr:
        """The bits `field` of each byte of a vector of codes."""
        words, count = self._run // self._word // self._planes, VECTORS * self._word // 4
        codes = self.panels.codes(theirs, (run * words + step // self._planes) * count + vector)
        codes = E.bitcast(codes, U8)
        codes = codes >> field.start if field.start else codes
        codes = codes & ((1 << len(field)) - 1) if field.stop < 8 else codes
        return self.context.builder.let("w", E.bitcast(codes ^ self._shift, I32))

    def _field(self, step: Expr) -> range:
        start = (step % self._planes).value * self.blocks.bits
        return range(start, start + self.blocks.bits)

    def _input(self, ours: Expr, run: Expr, row: Expr, step: Expr, known: dict[Expr, Expr]) -> Expr:
        """Four bytes of a row, in every lane."""
        target = self.context.target
        together = 4 if by_lane(target) else 1
        at = self._terms(ours, run, row, step - step % together) + E.lane(together)
        if at not in known:
            known[at] = self.context.builder.let("x", ir.load(self._buffer, at))
        return ir.splat(ir.shuffle(known[at], [(step % together).value]), target.lanes)

    def _dots(self, parts: Tile, ours: Expr, theirs: Expr, run: Expr, rows: Sequence[Expr]) -> None:
        known: dict[Expr, Expr] = {}
        is_unsigned = self.context.target.dot4 == "u8s8"
        for step in self._steps(len(rows)):
            planes = [self._plane(theirs, run, step, n, self._field(step)) for n in range(VECTORS)]
            for row, line in zip(rows, parts, strict=True):
                x = self._input(ours, run, row, step, known)
                for part, w in zip(line, planes, strict=True):
                    total = ir.dot(part, w, x, "u8s8" if is_unsigned else "s8s8")
                    self.context.builder.assign(part, total)

    def _squares(
        self, parts: Tile, ours: Expr, theirs: Expr, run: Expr, tops: Sequence[Expr]
    ) -> None:
        """A lone row is paired with whatever follows it, which costs no more than `sdot` would."""
        builder = self.context.builder
        for step in map(E.const, range(self._run // 8)):
            field = self._field(step)
            planes = [self._plane(theirs, run, step, n, field) for n in range(2 * VECTORS)]
            for top, line in zip(tops, parts, strict=True):
                at = self._terms(ours, run, top, 2 * step) + E.lane(4)
                x = builder.let("x", ir.load(self._buffer, at))
                for part, w in zip(line, planes, strict=True):
                    builder.assign(part, ir.dot(part, x, w, "s8s8x2"))

    def _short_sums(self, ours: Expr, theirs: Expr, run: Expr, rows: Sequence[Expr]) -> Tile:
        """With no dot product, a run is summed in 16 bits. A byte's halves take a pass each."""
        if self.blocks.bits < 8:
            return self._short_pass(ours, theirs, run, rows, None)
        low, high = (self._short_pass(ours, theirs, run, rows, range(n, n + 4)) for n in (0, 4))
        return [
            [a + (b << 4) for a, b in zip(*pair, strict=True)]
            for pair in zip(low, high, strict=True)
        ]

    def _short_pass(
        self, ours: Expr, theirs: Expr, run: Expr, rows: Sequence[Expr], field: range | None
    ) -> Tile:
        builder, target = self.context.builder, self.context.target
        in_pairs = target.has_feature("ssse3")
        start = ir.splat(E.const(0, I16), target.lanes * (2 if in_pairs else 4))
        parts = [[builder.register("short", start) for _ in range(VECTORS)] for _ in rows]
        known: dict[Expr, Expr] = {}
        for step in self._steps(len(rows)):
            bits = field or self._field(step)
            planes = [self._plane(theirs, run, step, n, bits) for n in range(VECTORS)]
            for row, line in zip(rows, parts, strict=True):
                x = self._input(ours, run, row, step, known)
                for part, w in zip(line, planes, strict=True):
                    products = ir.byte_pairs(w, x) if in_pairs else _widened(w) * _widened(x)
                    builder.assign(part, part + products)

        def total(part: Expr) -> Expr:
            if not in_pairs:
                return _neighbours(_neighbours(part).cast(I32))
            return ir.dot(E.const(0, I32), E.bitcast(part, I32), E.const(0x10001, I32), "s16s16")

        return [[builder.let("part", total(part)) for part in line] for line in parts]


def _folded(kind: str, x: Expr, lanes: int) -> Expr:
    while x.lanes > lanes:
        half = x.lanes // 2
        x = E.binary(kind, ir.shuffle(x, range(half)), ir.shuffle(x, range(half, x.lanes)))
    return x


def _regrouped(top: Sequence[Expr], bottom: Sequence[Expr]) -> list[Expr]:
    return [ir.shuffle(a, picks, b) for a, b in zip(top, bottom, strict=True) for picks in _HALVES]


def _widened(words: Expr) -> Expr:
    return E.bitcast(words, I8).cast(I16)


def _neighbours(x: Expr) -> Expr:
    """The sum of each two lanes."""
    return ir.shuffle(x, range(0, x.lanes, 2)) + ir.shuffle(x, range(1, x.lanes, 2))
