"""Splits vectors into scalars, for the C dialects.

Today's GPUs compute on scalars, and gain from vectors only in memory accesses. So a vector
survives only as a load or store of two or four aligned 32-bit words: a `load` whose index is the
scalar position of its first word, read through `word` nodes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, INDEX, U32, DType, unsigned
from edgefuse.expr import Expr
from edgefuse.expr.scalar import rebuild
from edgefuse.kernel import ir

Lanes = tuple[Expr, ...]
_WIDEST_ACCESS = 16


@dataclass(frozen=True)
class Access:
    """Consecutive `values`, stored at once from `index`, which counts elements of `unit`."""

    index: Expr
    unit: DType
    values: Lanes


class LaneSplitter:
    """Gives the scalar expression of each lane."""

    def __init__(self) -> None:
        self._lanes: dict[Expr, Lanes] = {}
        self._multiples: dict[Expr, int] = {}
        self._sources: dict[Lanes, Expr] = {}
        """The value that each run of narrow parts was cut from."""

    def __call__(self, x: Expr, count: int = 0) -> Lanes:
        """The lanes of `x`. A scalar is repeated `count` times."""
        for node in E.postorder([x], self._lanes):
            self._lanes[node] = self._split(node)
        return self._lanes[x] * (count if count and x.lanes == 1 else 1)

    def note_multiple(self, name: Expr, value: Expr, step: int = 0) -> None:
        """Keeps what alignment needs to know of an index that is `value` plus some steps."""
        if name.dtype is INDEX and name.lanes == 1:
            self._multiples[name] = math.gcd(self._multiple(value), step)

    def stores(self, store: ir.Store) -> Iterator[Access]:
        count, dtype = max(store.index.lanes, store.value.lanes), store.value.dtype
        index, values = self(store.index, count), self(store.value, count)
        run = self._run(store.buffer, index, dtype)
        for first in range(0, count, run):
            part = values[first : first + run]
            yield Access(
                index[first], dtype, part if run == 1 else self._regroup(part, _word(dtype))
            )

    def _multiple(self, index: Expr) -> int:
        terms, constant = E.terms_of(index)
        return math.gcd(constant, *[k * self._multiples.get(x, 1) for x, k in terms.items()])

    def _run(self, buffer: ir.Buffer, index: Lanes, dtype: DType) -> int:
        """How many lanes one access can move."""
        if len(index) == 1 or buffer.space == "private" or dtype is BOOL or dtype.itemsize > 4:
            return 1
        if any(position is not index[0] + n for n, position in enumerate(index)):
            return 1
        run = math.gcd(self._multiple(index[0]), len(index), _WIDEST_ACCESS // dtype.itemsize)
        return run if run * dtype.itemsize >= 4 else 1

    def _split(self, node: Expr) -> Lanes:
        args = [self._lanes[arg] for arg in node.args]
        if node.op == "lane":
            return tuple(E.const(n) for n in range(node.lanes))
        if node.op in ("var", "register") and node.lanes > 1:
            return tuple(_named_lane(node, n) for n in range(node.lanes))
        if node.op == "splat":
            return args[0] * node.lanes
        if node.op == "shuffle":
            joined = [lane for part in args for lane in part]
            return tuple(joined[pick] for pick in node.attr)
        if node.op == "bitcast":
            return self._regroup(args[0], node.dtype)
        columns = [part * node.lanes if len(part) == 1 else part for part in args]
        if node.op == "load":
            return self._load(node, *columns)
        if not args:
            return (node,)
        return tuple(_with_args(node, row) for row in zip(*columns, strict=True))

    def _load(self, node: Expr, index: Lanes, valid: Lanes) -> Lanes:
        buffer, dtype = node.attr, node.dtype
        run = self._run(buffer, index, dtype)
        while any(valid[n] is not valid[n - n % run] for n in range(len(valid))):
            run //= 2
        lanes: list[Expr] = []
        if run == 1 or run * dtype.itemsize < 4:
            return tuple(ir.load(buffer, *pair, dtype) for pair in zip(index, valid, strict=True))
        word, count = _word(dtype), run * dtype.itemsize // 4
        for first in range(0, len(index), run):
            # The third argument says how many bytes a step of the index is.
            place = (index[first], valid[first], E.const(dtype.itemsize))
            vector = E.make("load", word, place, buffer, lanes=count)
            words = [E.make("word", word, (vector,), n, lanes=1) for n in range(count)]
            lanes += self._regroup(words if count > 1 else [vector], dtype)
        return tuple(lanes)

    def _regroup(self, lanes: Sequence[Expr], dtype: DType) -> Lanes:
        """The same bytes as lanes of another type."""
        before, after = lanes[0].dtype.itemsize, dtype.itemsize
        if before == after:
            return tuple(E.bitcast(x, dtype) for x in lanes)
        if before > after:
            return tuple(part for x in lanes for part in self._cut(x, dtype))
        count = after // before
        return tuple(self._join(lanes[n : n + count], dtype) for n in range(0, len(lanes), count))

    def _cut(self, x: Expr, dtype: DType) -> Lanes:
        bits = E.bitcast(x, unsigned(x.dtype.itemsize))
        shifts = range(0, bits.dtype.bits, 8 * dtype.itemsize)
        parts = tuple(E.bitcast((bits >> n).cast(unsigned(dtype.itemsize)), dtype) for n in shifts)
        self._sources[parts] = x
        return parts

    def _join(self, parts: Sequence[Expr], dtype: DType) -> Expr:
        whole = self._sources.get(tuple(parts))
        if whole is None:
            narrow, wide = unsigned(parts[0].dtype.itemsize), unsigned(dtype.itemsize)
            whole = E.const(0, wide)
            for n, part in enumerate(parts):
                whole |= E.bitcast(part, narrow).cast(wide) << n * narrow.bits
        return E.bitcast(whole, dtype)


def _word(dtype: DType) -> DType:
    return dtype if dtype.itemsize == 4 else U32


def _named_lane(node: Expr, lane: int) -> Expr:
    bounds = (node.lo, node.hi) if node.dtype.is_integer else None
    if node.op == "var":
        return E.var(f"{node.attr[0]}_{lane}", node.dtype, bounds=bounds)
    return E.make("register", node.dtype, (), f"{node.attr}_{lane}", lanes=1, bounds=bounds)


def _with_args(node: Expr, args: Lanes) -> Expr:
    if args == node.args:
        return node
    # Simplifying pays for indices and conditions, whose lanes mostly become constants.
    if node.dtype is INDEX or node.dtype is BOOL or node.op == "select":
        return rebuild(node, args)
    return E.make(node.op, node.dtype, args, node.attr, lanes=1, bounds=(node.lo, node.hi))
