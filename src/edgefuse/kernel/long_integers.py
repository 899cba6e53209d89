"""64-bit integers as pairs of words, for a device that has none.

A variable of `n` lanes becomes one of `2 * n` words: the low ones, and then the high ones.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F32, I32, I64, INDEX, U32, U64, DType
from edgefuse.expr import Expr
from edgefuse.expr.scalar import rebuild
from edgefuse.kernel import ir

_LONG = (I64, U64)
_ZERO = E.const(0, U32)


class _Pair(NamedTuple):
    low: Expr
    high: Expr


def as_words(body: ir.Block) -> ir.Block:
    return _Rewriter().block(body)


class _Rewriter:
    def __init__(self) -> None:
        self._done: dict[Expr, Expr] = {}
        self._pairs: dict[Expr, _Pair] = {}
        self._stores = 0

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(new for old in block for new in self._statement(old))

    def _statement(self, x: ir.Statement) -> ir.Block:
        match x:
            case ir.Let(name, value) | ir.Declare(name, value) | ir.Assign(name, value) if (
                name.dtype in _LONG
            ):
                return (type(x)(_doubled(name), self._words(value, name.lanes)),)
            case ir.Store(buffer, index, value) if value.dtype in _LONG:
                self._stores += 1
                lanes, at = max(index.lanes, value.lanes), self._plain(index) * 2
                held = E.var(f"long{self._stores}", U32, lanes=2 * lanes)
                stores = (ir.Store(buffer, at + n, half) for n, half in enumerate(_halves(held)))
                return (ir.Let(held, self._words(value, lanes)), *stores)
            case ir.For(start=start, stop=stop):
                start, stop = self._plain(start), self._plain(stop)
                return (replace(x, start=start, stop=stop, body=self.block(x.body)),)
            case ir.While(condition, body):
                return (ir.While(self._plain(condition), self.block(body)),)
            case ir.If(condition, body, otherwise):
                return (ir.If(self._plain(condition), self.block(body), self.block(otherwise)),)
        return ir.map_expressions((x,), self._plain)

    def _words(self, x: Expr, lanes: int) -> Expr:
        self._visit(x)
        return ir.joined([ir.splat(half, lanes) for half in self._pairs[x]])

    def _plain(self, x: Expr) -> Expr:
        self._visit(x)
        return self._done[x]

    def _visit(self, root: Expr) -> None:
        for x in E.postorder([root], self._done):
            self._done[x] = x
            pairs = [self._pairs[arg] for arg in x.args if arg.dtype in _LONG]
            others = tuple(self._done[arg] for arg in x.args if arg.dtype not in _LONG)
            if x.dtype in _LONG:
                self._pairs[x] = _long(x, pairs, others)
            elif pairs:
                self._done[x] = _short(x, pairs)
            elif others != x.args:
                self._done[x] = rebuild(x, others)


def _doubled(x: Expr) -> Expr:
    if x.op == "var":
        return E.var(x.attr[0], U32, lanes=2 * x.lanes)
    return E.make("register", U32, (), x.attr, lanes=2 * x.lanes)


def _halves(words: Expr) -> _Pair:
    lanes = words.lanes // 2
    return _Pair(ir.shuffle(words, range(lanes)), ir.shuffle(words, range(lanes, 2 * lanes)))


def _short(x: Expr, pairs: list[_Pair]) -> Expr:
    """A result of another type."""
    a, source = pairs[0], x.args[0]
    if x.op == "eq":
        return a.low.eq(pairs[1].low) & a.high.eq(pairs[1].high)
    if x.op in ("lt", "le"):
        b = pairs[1]
        return _less(a, b, source.dtype) if x.op == "lt" else ~_less(b, a, source.dtype)
    if x.op == "bitcast":
        low, high = (ir.splat(half, source.lanes) for half in a)
        picks = [n // 2 + n % 2 * source.lanes for n in range(2 * source.lanes)]
        return E.bitcast(ir.shuffle(low, picks, high), x.dtype)
    if x.dtype is INDEX:
        return E.make("cast", INDEX, (a.low.cast(I32),), bounds=(x.lo, x.hi))
    if not x.dtype.is_float:
        return a.low.cast(x.dtype)
    is_negative = _is_negative(a, source.dtype)
    size = _negated_if(is_negative, a)
    spare = _leading_zeros(size) & 63
    top = _shifted("shl", size, spare, U64)
    # The bits that are dropped matter only where the rest are a tie.
    rounded = (top.high | top.low.ne(0).cast(U32)).cast(F32)
    value = rounded * E.bitcast((127 + 32 - spare) << 23, F32)
    return E.select(is_negative, -value, value)


def _long(x: Expr, pairs: list[_Pair], others: tuple[Expr, ...]) -> _Pair:
    op, dtype = x.op, x.dtype
    if op == "const":
        return _Pair(E.const(x.value, U32), E.const(x.value >> 32, U32))
    if op in ("var", "register"):
        return _halves(_doubled(x))
    if op == "load":
        return _Pair(*(ir.load(x.attr, others[0] * 2 + n, others[1], U32) for n in (0, 1)))
    if op == "select":
        return _chosen(others[0], *pairs)
    if op == "cast" and others:
        return _widened(others[0])
    if op == "bitcast" and others:
        words = E.bitcast(others[0], U32)
        return _Pair(*(ir.shuffle(words, range(n, words.lanes, 2)) for n in (0, 1)))
    if op in ("splat", "shuffle"):
        whole = [[ir.splat(h, arg.lanes) for h in p] for p, arg in zip(pairs, x.args, strict=True)]
        halves = zip(*whole, strict=True)
        return _Pair(*(E.make(op, U32, half, x.attr, lanes=x.lanes) for half in halves))
    a, b = pairs[0], pairs[-1]
    match op:
        case "add":
            return _sum(a, b)
        case "sub":
            return _difference(a, b)
        case "mul":
            cross = a.low * b.high + a.high * b.low
            return _Pair(a.low * b.low, _high_product(a.low, b.low) + cross)
        case "neg" | "abs":
            return _negated_if(E.TRUE if op == "neg" else _is_negative(a, dtype), a)
        case "not":
            return _Pair(~a.low, ~a.high)
        case "and" | "or" | "xor":
            return _Pair(E.binary(op, a.low, b.low), E.binary(op, a.high, b.high))
        case "shl" | "shr":
            return _shifted(op, a, b.low, dtype)
        case "min" | "max":
            return _chosen(_less(a, b, dtype), *((a, b) if op == "min" else (b, a)))
        case "clz":
            return _Pair(_leading_zeros(a), _ZERO)
        case "div" | "rem":
            return _divided(x, a, b)
    assert op in ("cast", "bitcast", "within"), op
    return a


def _widened(x: Expr) -> _Pair:
    if x.dtype.is_float:
        size = E.unary("trunc", abs(x))
        high = E.unary("floor", size * 2.0**-32)
        return _negated_if(x < 0, _Pair((size - high * 2.0**32).cast(U32), high.cast(U32)))
    signs = _ZERO if x.dtype is BOOL or x.lo >= 0 else (x.cast(I32) >> 31).cast(U32)
    return _Pair(x.cast(U32), signs)


def _chosen(condition: Expr, a: _Pair, b: _Pair) -> _Pair:
    return _Pair(E.select(condition, a.low, b.low), E.select(condition, a.high, b.high))


def _is_negative(a: _Pair, dtype: DType) -> Expr:
    return a.high.cast(I32) < 0 if dtype is I64 else E.FALSE


def _less(a: _Pair, b: _Pair, dtype: DType) -> Expr:
    word = I32 if dtype is I64 else U32
    return (a.high.cast(word) < b.high.cast(word)) | (a.high.eq(b.high) & (a.low < b.low))


def _sum(a: _Pair, b: _Pair) -> _Pair:
    low = a.low + b.low
    return _Pair(low, a.high + b.high + (low < a.low).cast(U32))


def _difference(a: _Pair, b: _Pair) -> _Pair:
    return _Pair(a.low - b.low, a.high - b.high - (a.low < b.low).cast(U32))


def _negated_if(condition: Expr, a: _Pair) -> _Pair:
    return _chosen(condition, _difference(_Pair(_ZERO, _ZERO), a), a)


def _high_product(a: Expr, b: Expr) -> Expr:
    """The high word of an unsigned product."""
    x, y = a.cast(I32), b.cast(I32)
    return (E.make("mul_hi", I32, (x, y)) + ((x >> 31) & y) + ((y >> 31) & x)).cast(U32)


def _shifted(op: str, a: _Pair, count: Expr, dtype: DType) -> _Pair:
    n, is_far = count & 31, (count & 32).ne(0)
    if op == "shl":
        low = a.low << n
        return _chosen(is_far, _Pair(_ZERO, low), _Pair(low, a.high << n | a.low >> 1 >> (31 - n)))
    word = I32 if dtype is I64 else U32
    high = (a.high.cast(word) >> n.cast(word)).cast(U32)
    signs = (a.high.cast(I32) >> 31).cast(U32) if dtype is I64 else _ZERO
    return _chosen(is_far, _Pair(high, signs), _Pair(a.low >> n | a.high << 1 << (31 - n), high))


def _leading_zeros(a: _Pair) -> Expr:
    return E.select(a.high.eq(0), E.unary("clz", a.low) + 32, E.unary("clz", a.high))


def _divided(x: Expr, a: _Pair, b: _Pair) -> _Pair:
    """Long division, a bit at a time, unless both numbers fit a word."""
    signs = _is_negative(a, x.dtype), _is_negative(b, x.dtype)
    a, b = _negated_if(signs[0], a), _negated_if(signs[1], b)
    top, bottom = (int(max(-arg.lo, arg.hi)).bit_length() for arg in x.args)
    if max(top, bottom) <= 32:
        result = _Pair(E.make(x.op, U32, (a.low, b.low), "guarded"), _ZERO)
    else:
        rest, quotient = _Pair(_ZERO, _ZERO), [_ZERO, _ZERO]
        for bit in reversed(range(top)):
            word, place = divmod(bit, 32)
            rest = _Pair(rest.low << 1 | a[word] >> place & 1, rest.high << 1 | rest.low >> 31)
            is_short = _less(rest, b, U64)
            rest = _chosen(is_short, rest, _difference(rest, b))
            quotient[word] |= (~is_short).cast(U32) << place
        result = _Pair(*quotient) if x.op == "div" else rest
    return _negated_if(signs[0] ^ signs[1] if x.op == "div" else signs[0], result)
