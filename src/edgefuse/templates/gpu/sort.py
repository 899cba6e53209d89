"""Top-k and sorting. Each work-item finds the rank of one entry, and writes the entry there.

The first launch sorts short runs, by counting:

    for n:                              # work-items
        rank = the entries of n's run that precede x[n]
        if rank < k: runs[n's run, rank] = x[n], n

Each further launch merges sixteen runs into one, until one run holds the row:

    for run, n:                         # work-items
        rank = n
        for each other of the sixteen: rank += a binary search for runs[run, n] in that one
        if rank < k: merged[run // 16, rank] = runs[run, n]

A run keeps only its first `k` entries. The launches that a short row does not need are skipped.
"""

from __future__ import annotations

from functools import partial

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX
from edgefuse.expr import Dim, Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.merge_sort import is_before
from edgefuse.templates.sweep import sweep

_FIRST_RUN = 128
_FAN_IN = 16


def emit_sort(context: KernelContext) -> None:
    sort = _Sort(context)
    sweep(context, "rank_sort", sort.x.shape, sort.count)
    width, side = _FIRST_RUN, 0
    while (needed := sort.exceeds(width)) is not E.FALSE:
        with context.only_when(needed):
            shape = (*sort.x.shape[:-1], sort.entries(width))
            sweep(context, "merge_runs", shape, partial(sort.merge, width, side))
        width, side = width * _FAN_IN, 1 - side


class _Sort:
    """Runs cover `width` entries of a row each. They pass back and forth between two sides."""

    def __init__(self, context: KernelContext) -> None:
        (node,) = context.group.anchors
        assert isinstance(node.op, P.Sort)
        self.context, self.descending, (self.x,) = context, node.op.descending, node.inputs
        self.length, self.wanted = self.x.shape[-1], node.output.shape[-1]
        self.shape = (*self.x.shape[:-1], self.entries(_FIRST_RUN))
        self.keys, self.places = (
            [context.scratch(stem, dtype, E.volume(self.shape)) for _ in range(2)]
            for stem, dtype in (("keys", self.x.dtype), ("places", I32))
        )

    def exceeds(self, width: int) -> Expr:
        """Whether a row is longer than one run. Its positions are int32."""
        return E.as_expr(self.length) > width if width <= I32.highest else E.FALSE

    def entries(self, width: int) -> Dim:
        """The room that a row's runs take."""
        kept = E.smaller(self.wanted, width)
        return E.smaller(self.length, E.ceil_div(self.length, width) * kept)

    def count(self, point: P.Index) -> None:
        context, builder, (*row, n) = self.context, self.context.builder, point
        key, rank = (
            builder.let("key", context.load(self.x, point)),
            builder.register("rank", E.ZERO),
        )
        run = n // _FIRST_RUN
        first = run * _FIRST_RUN
        with builder.loop("other", E.minimum(self.length - first, _FIRST_RUN), unroll=4) as at:
            other = builder.let("at", first + at, below=self.length)
            precedes = self._precedes(context.load(self.x, (*row, other)), key, other < n)
            builder.assign(rank, rank + precedes.cast(INDEX))
        self._put(_FIRST_RUN, 0, (*row, run), rank, key, n.cast(I32))

    def merge(self, width: int, side: int, point: P.Index) -> None:
        builder, (*row, entry), kept = self.context.builder, point, E.smaller(self.wanted, width)
        run, n = (builder.let("at", x) for x in (entry // kept, entry % kept))
        base = builder.let("base", E.flatten((*row, E.ZERO), E.exprs(self.shape)))
        with builder.when(n < self.length - run * width):
            key = builder.let("key", ir.load(self.keys[side], base + entry))
            rank, first = builder.register("rank", n), run // _FAN_IN * _FAN_IN
            runs = E.minimum(E.ceil_div(self.length, width) - first, _FAN_IN)
            with builder.loop("run", runs, unroll=1) as at, builder.when((first + at).ne(run)):
                other = first + at
                # Once the rank reaches `wanted`, the entry is dropped whatever else precedes it.
                size = E.minimum(E.minimum(self.length - other * width, kept), self.wanted - rank)
                low, high = builder.register("low", E.ZERO), builder.register("high", size)
                with builder.repeat_while(low < high):
                    probe = builder.let("probe", (low + high) // 2)
                    rival = ir.load(self.keys[side], base + other * kept + probe)
                    precedes = builder.let("precedes", self._precedes(rival, key, other < run))
                    builder.assign(low, E.select(precedes, probe + 1, low))
                    builder.assign(high, E.select(precedes, high, probe))
                builder.assign(rank, rank + low)
            place = ir.load(self.places[side], base + entry)
            self._put(width * _FAN_IN, 1 - side, (*row, run // _FAN_IN), rank, key, place)

    def _precedes(self, a: Expr, b: Expr, wins_ties: Expr) -> Expr:
        ahead, behind = (is_before(*pair, self.descending) for pair in ((a, b), (b, a)))
        return ahead | (wins_ties & ~behind)

    def _put(self, width: int, side: int, run: P.Index, rank: Expr, key: Expr, place: Expr) -> None:
        """Writes an entry to its run or, if that is the row's only one, to the output."""
        builder, (*row, number), goes_on = self.context.builder, run, self.exceeds(width)
        with builder.when(rank < self.wanted):
            if goes_on is not E.FALSE:
                with builder.when(goes_on):
                    at = E.flatten((*row, E.ZERO), E.exprs(self.shape))
                    at += number * E.smaller(self.wanted, width) + rank
                    builder.store(self.keys[side], at, key)
                    builder.store(self.places[side], at, place)
            if goes_on is not E.TRUE:
                with builder.when(~goes_on):
                    self.context.store((*row, builder.let("place", rank, below=self.wanted)), place)
