"""Attention for a few queries, as when decoding. It reads each key and value once, where it is.

The keys are cut into spans of a fixed length, so that threads can share one long cache:

    for span, head of keys, query:                  # tasks share these out
        for key, member of the heads that share it:
            logits[member, key] = mask(dot(q[member], k[key]))
        peak[span] = max(logits); powers = exp(logits - peak[span]); total[span] = sum(powers)
        for key, member: mixed[span, member] += powers[member, key] * v[key]

Memory is kept busy throughout: the first loop prefetches the values, and the second the next keys.
A second kernel joins the spans, always in their order:

    fade = exp(peak - max(peak))
    y = sum(fade * mixed) / sum(fade * total)
"""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.kernel.functions import softmax_power
from edgefuse.templates.attention import LOWEST_PEAK
from edgefuse.templates.cpu.attention_rows import Softmax, Stretch, larger
from edgefuse.templates.cpu.extents import round_up
from edgefuse.templates.sweep import count_tasks, shape_text, sweep, task_loop, vector_loop

MOST_QUERIES = 3
"""With more, register tiles save more than it costs to copy the keys into panels."""
_SPAN = 128
_MOST_MEMBERS = 8
_ZERO = E.const(0, F32)


class Spans:
    def __init__(self, softmax: Softmax) -> None:
        context, chain, lanes = softmax.context, softmax.chain, softmax.lanes
        self.softmax, self.context, self.chain, self.lanes = softmax, context, chain, lanes
        self.members = max(n for n in range(1, _MOST_MEMBERS + 1) if chain.shared % n == 0)
        """Heads that share each load."""
        self.depth, self.columns = (int(round_up(n, lanes)) for n in (chain.depth, chain.columns))
        self.spans, self.pitch = E.ceil_div(chain.keys, _SPAN), self.columns + lanes
        queries = E.smaller(chain.queries, MOST_QUERIES)
        self.parts = context.scratch("spans", F32, queries * chain.heads * self.spans * self.pitch)
        """For each query, head and span: the mixed values, the peak and the total."""

    def _part(self, query: Expr, head: Expr, span: Expr) -> Expr:
        return ((query * self.chain.heads + head) * self.spans + span) * self.pitch

    def emit(self) -> None:
        context, chain, builder = self.context, self.chain, self.context.builder
        self.q = builder.array("q", F32, self.members * self.depth)
        self.scores = builder.array("scores", F32, self.members * _SPAN)
        teams = chain.heads // self.members
        units = self.spans, teams, chain.queries
        vectors = (self.members + 4) * (self.depth + self.columns) // self.lanes
        tasks = count_tasks(context, teams * chain.queries * chain.keys * vectors, E.volume(units))
        with task_loop(builder, "unit", tasks, E.volume(units)) as unit:

            def place(number: Expr) -> tuple[Expr, Expr, Expr]:
                parts = zip(E.unflatten(number, E.exprs(units)), units, strict=True)
                span, team, query = (builder.let("at", n, below=extent) for n, extent in parts)
                return span, team * self.members, query

            span, self._head, self._query = place(unit)
            self._next = place(E.minimum(unit + 1, E.volume(units) - 1))[:2]
            self._attend(span)
        comment = (
            f"scores of {shape_text((chain.heads, chain.queries, chain.keys))}, "
            f"{_SPAN} keys at a time for {self.members} head(s)"
        )
        context.launch("attention_spans", comment, [tasks])
        cost = (self.spans + 1) * (self.columns // self.lanes + 16)
        sweep(context, "attention_join", (chain.queries, chain.heads), self._join, cost=cost)

    def _attend(self, span: Expr) -> None:
        builder, softmax, query, head = self.context.builder, self.softmax, self._query, self._head
        start, stop = softmax.visible(head, self.members, query, query)
        keys = softmax.stretch(span * _SPAN, _SPAN, start, stop)
        with (
            builder.loop("member", self.members) as member,
            builder.loop("at", self.depth // self.lanes) as n,
        ):
            at = self._vector(n)
            point = query, head + member, at
            q = self.context.load_padded(self.chain.q, point, at < self.chain.depth)
            builder.store(self.q, member * self.depth + at, q)
        with builder.loop("vector", keys.stop, start=keys.start) as n:
            if softmax.lies_along_keys(of_keys=True):
                self._score_transposed(keys.first, n)
            else:
                self._score(keys.first, n)
        with builder.loop("member", self.members) as member:
            row, part = member * _SPAN, self._part(query, head + member, span) + self.columns
            peak = builder.let("peak", softmax.logits(query, head + member, keys, self.scores, row))
            total = ir.fold_lanes("add", softmax.powers(keys, self.scores, row, peak))
            builder.store(self.parts, part, peak)
            builder.store(self.parts, part + 1, total)
        parts = [self._part(query, head + member, span) for member in range(self.members)]
        if softmax.lies_along_keys(of_keys=False):
            self._mix_transposed(keys, parts)
        else:
            low, high = (E.clamp(n - keys.first, 0, _SPAN) for n in (start, stop))
            self._mix(keys.first, builder.let("low", low), builder.let("high", high), parts)

    def _vector(self, number: E.Operand) -> Expr:
        return E.lane(self.lanes) + E.as_expr(number) * self.lanes

    def _element(self, key: Expr, feature: Expr, *, of_keys: bool) -> Expr:
        exists = self.softmax.exists(key) if key.lanes > 1 else E.TRUE
        x = self.softmax.element(
            of_keys=of_keys, head=self._head, key=key, feature=feature, exists=exists
        )
        return self.context.builder.let("x", x)

    def _sums(self) -> list[Expr]:
        return [
            self.context.builder.register("sum", _ZERO, self.lanes) for _ in range(self.members)
        ]

    def _accumulate(self, sums: Sequence[Expr], x: Expr, rows: ir.Buffer, at: Expr) -> None:
        """Adds `x` times each member's row of `rows`."""
        for member, total in enumerate(sums):
            factor = ir.load(rows, member * (rows.size // self.members) + at)
            self.context.builder.assign(total, E.fma(x, factor, total))

    def _score(self, first: Expr, vector: Expr) -> None:
        """A vector of keys. The lanes of all their dot products are added up together."""
        builder, lanes = self.context.builder, self.lanes
        dots = builder.array("dots", F32, self.members * lanes * lanes)
        start = first + vector * lanes
        with builder.loop("key", E.minimum(self.chain.keys - start, lanes)) as n:
            key, sums = builder.let("key", start + n, below=self.chain.keys), self._sums()
            self.softmax.prefetch_row(self._head, key, of_keys=False)
            with builder.loop("at", self.depth // lanes) as part:
                at = self._vector(part)
                self._accumulate(sums, self._element(key, at, of_keys=True), self.q, at)
            for member, total in enumerate(sums):
                builder.store(dots, self._vector(member * lanes + n), total)
        with builder.loop("member", self.members) as head:
            lines = [ir.load(dots, self._vector(head * lanes + k)) for k in range(lanes)]
            builder.store(self.scores, head * _SPAN + self._vector(vector), _totals(lines))

    def _score_transposed(self, first: Expr, vector: Expr) -> None:
        builder, sums, keys = self.context.builder, self._sums(), self._vector(vector)
        with builder.loop("at", self.chain.depth) as at:
            self._accumulate(sums, self._element(first + keys, at, of_keys=True), self.q, at)
        for member, total in enumerate(sums):
            builder.store(self.scores, member * _SPAN + keys, total)

    def _mix(self, first: Expr, start: Expr, stop: Expr, parts: Sequence[Expr]) -> None:
        builder, vectors = self.context.builder, self.columns // self.lanes
        fitting = min((self.context.target.vector_registers - 3) // self.members, 8)
        count = max(n for n in range(1, fitting + 1) if vectors % n == 0)
        with builder.loop("panel", vectors // count) as panel:
            columns = {self._vector(panel * count + n): self._sums() for n in range(count)}
            with builder.loop("key", stop, start=start) as n:
                key = builder.let("key", first + n, below=self.chain.keys)
                later = self._next[0] * _SPAN + n
                self.softmax.prefetch_row(
                    self._next[1], later, panel, vectors // count, of_keys=True
                )
                for at, sums in columns.items():
                    self._accumulate(sums, self._element(key, at, of_keys=False), self.scores, n)
            for at, sums in columns.items():
                for part, total in zip(parts, sums, strict=True):
                    builder.store(self.parts, part + at, total)

    def _mix_transposed(self, keys: Stretch, parts: Sequence[Expr]) -> None:
        builder = self.context.builder
        with builder.loop("column", self.chain.columns) as column:
            sums = self._sums()
            with builder.loop("vector", keys.stop, start=keys.start) as n:
                values = self._element(keys.first + self._vector(n), column, of_keys=False)
                self._accumulate(sums, values, self.scores, self._vector(n))
            for part, total in zip(parts, sums, strict=True):
                builder.store(self.parts, part + column, ir.fold_lanes("add", total))

    def _join(self, point: P.Index) -> None:
        builder, chain, (query, head) = self.context.builder, self.chain, point

        def at(span: Expr, offset: E.Operand) -> Expr:
            return self._part(query, head, span) + offset

        peak, total = builder.register("peak", LOWEST_PEAK), builder.register("total", _ZERO)
        with builder.loop("span", self.spans) as span:
            builder.assign(peak, larger(peak, ir.load(self.parts, at(span, self.columns))))
        with builder.loop("span", self.spans) as span:
            own, part = (ir.load(self.parts, at(span, self.columns + n)) for n in (0, 1))
            fade = builder.let("fade", softmax_power(own - peak))
            builder.assign(total, E.fma(fade, part, total))
            builder.store(self.parts, at(span, self.columns), fade)
        row = builder.let("peak", peak), builder.let("total", total)

        def store(columns: Expr) -> None:
            mixed = builder.register("mixed", _ZERO, columns.lanes)
            with builder.loop("span", self.spans) as span:
                part, fade = (ir.load(self.parts, at(span, n)) for n in (columns, self.columns))
                builder.assign(mixed, E.fma(part, fade, mixed))
            y = builder.let("y", chain.result(query, head, mixed, *row))
            self.context.store((query, head, columns), y)

        vector_loop(builder, "column", chain.columns, self.lanes, store)


def _totals(lines: list[Expr]) -> Expr:
    """The vector whose lane `n` is the sum of the lanes of line `n`."""
    width = 2 * len(lines)
    while len(lines) > 1:
        lines = [
            ir.shuffle(a, range(0, width, 2), b) + ir.shuffle(a, range(1, width, 2), b)
            for a, b in zip(lines[::2], lines[1::2], strict=True)
        ]
    return lines[0]
