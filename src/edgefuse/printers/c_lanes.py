"""Splits vectors into scalars, for the printers of GPU code.

Today's GPUs compute on scalars, and gain from vectors only in memory accesses. So a vector
survives only as a load or store of two or four aligned 32-bit words: a `load` whose index is the
scalar position of its first word, read through `word` nodes. Such a load has two more
arguments: the bytes in a step of its index, and how many such loads further on it lies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, INDEX, U32, DType, unsigned
from edgefuse.expr import Expr
from edgefuse.expr.scalar import rebuild
from edgefuse.kernel import ir
from edgefuse.target import Target

Lanes = tuple[Expr, ...]
_WIDEST_ACCESS = 16


@dataclass(frozen=True)
class Access:
    """Consecutive `values`, stored at once, `offset` such stores after element `index`."""

    index: Expr
    offset: int
    unit: DType
    """What `index` counts."""
    values: Lanes


class LaneSplitter:
    """Gives the scalar expression of each lane."""

    def __init__(self, target: Target) -> None:
        self._keeps_offsets = not target.has_fast_int64 or target.dialect == "spirv"
        self._has_short_vectors = target.dialect == "opencl" and not target.ptx
        """Whether a word is cut into its `part`s, and `pack`ed from them, without shifts."""
        self._lanes: dict[Expr, Lanes] = {}
        self._multiples: dict[Expr, int] = {}
        self._sources: dict[Lanes, Expr] = {}
        """The value that each run of narrow parts was cut from."""

    def __call__(self, x: Expr, count: int = 0) -> Lanes:
        """The lanes of `x`. A scalar is repeated `count` times."""
        for node in E.postorder([x], self._lanes):
            self._lanes[node] = self._split(node)
        return self._lanes[x] * (count if count and x.lanes == 1 else 1)

    def scalars(self, statements: Iterable[ir.Statement]) -> list[Expr]:
        """All that a kernel's statements evaluate. A printer calls it before anything else."""
        roots: list[Expr] = []
        for statement in statements:
            if isinstance(statement, ir.Let):
                self._note_multiple(statement.name, statement.value)
            elif isinstance(statement, ir.For):
                self._note_multiple(statement.name, statement.start, statement.step)
            if isinstance(statement, ir.Store):
                roots += [x for a in self.stores(statement) for x in (a.index, *a.values)]
            else:
                roots += [lane for x in ir.expressions(statement) for lane in self(x)]
        return roots

    def _note_multiple(self, name: Expr, value: Expr, step: int = 0) -> None:
        """Keeps what alignment needs to know of an index that is `value` plus some steps."""
        if name.dtype is INDEX and name.lanes == 1:
            self._multiples[name] = math.gcd(self._multiple(value), step)

    def stores(self, store: ir.Store) -> Iterator[Access]:
        count, dtype = max(store.index.lanes, store.value.lanes), store.value.dtype
        index, values = self(store.index, count), self(store.value, count)
        run = self._run(store.buffer, index, dtype)
        for first in range(0, count, run):
            part = values[first : first + run]
            words = part if run == 1 else self._regroup(part, _word(dtype))
            yield Access(*self._apart(store.buffer, index[first], run, dtype), dtype, words)

    def _apart(self, buffer: ir.Buffer, index: Expr, run: int, unit: DType) -> tuple[Expr, int]:
        """An index without its constant, where accesses gain from sharing the rest. A place before
        a stepped pointer is always given so, because an index is taken to have no sign."""
        is_worth = run * unit.itemsize > 1 or index.hi < 0
        gains = self._keeps_offsets and buffer.space == "global" and is_worth
        constant = E.terms_of(index)[1] if gains else 0
        return (index - constant, constant // run) if index.lo >= constant else (index, 0)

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
            pairs = zip(index, valid, strict=True)
            return tuple(self._placed(ir.load(buffer, *pair, dtype), 1, dtype) for pair in pairs)
        word, count = _word(dtype), run * dtype.itemsize // 4
        for first in range(0, len(index), run):
            load = E.make("load", word, (index[first], valid[first]), buffer, lanes=count)
            vector = self._placed(load, run, dtype)
            words = [E.make("word", word, (vector,), n, lanes=1) for n in range(count)]
            lanes += self._regroup(words if count > 1 else [vector], dtype)
        return tuple(lanes)

    def _placed(self, load: Expr, run: int, unit: DType) -> Expr:
        if load.is_const:
            return load
        index, offset = self._apart(load.attr, load.args[0], run, unit)
        place = (index, load.args[1], E.const(unit.itemsize), E.const(offset))
        bounds = (load.lo, load.hi)
        return E.make("load", load.dtype, place, load.attr, lanes=load.lanes, bounds=bounds)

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
        narrow, numbers = unsigned(dtype.itemsize), range(x.dtype.itemsize // dtype.itemsize)
        if self._has_short_vectors and bits.dtype is U32 and not bits.is_const:
            cuts = [E.make("part", narrow, (bits,), n) for n in numbers]
        else:
            cuts = [(bits >> n * narrow.bits).cast(narrow) for n in numbers]
        parts = tuple(E.bitcast(cut, dtype) for cut in cuts)
        self._sources[parts] = x
        return parts

    def _join(self, parts: Sequence[Expr], dtype: DType) -> Expr:
        whole = self._sources.get(tuple(parts))
        narrow, wide = unsigned(parts[0].dtype.itemsize), unsigned(dtype.itemsize)
        is_known = all(part.is_const for part in parts)
        if whole is None and self._has_short_vectors and wide is U32 and not is_known:
            whole = E.make("pack", U32, tuple(E.bitcast(part, narrow) for part in parts))
        elif whole is None:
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
