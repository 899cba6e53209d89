"""Extents that depend on symbols.

A `Size` acts as the integer that it currently is. Arithmetic keeps it symbolic. A comparison
answers for the current value and records that answer as a guard, and `int()` guards the value
itself, so both make a trace less general. The functions below avoid that: `same` is for a
shortcut, `agree` and `at_most` for what a model requires, and `smaller`, `larger` and `choose` for
a result that depends on a comparison.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from numbers import Integral
from operator import mul
from typing import TYPE_CHECKING, Any, TypeAlias

from edgefuse.expr import scalar
from edgefuse.expr.evaluate import evaluate_size
from edgefuse.expr.node import FALSE, TRUE, ZERO, Expr

if TYPE_CHECKING:
    from edgefuse.expr.symbols import Symbols


class Size:
    """An extent that depends on symbols."""

    __slots__ = ("expr", "symbols")
    __array_ufunc__ = None

    def __init__(self, expr: Expr, symbols: Symbols) -> None:
        self.expr, self.symbols = expr, symbols

    def __repr__(self) -> str:
        return str(hint(self))

    def __hash__(self) -> int:
        return hash(self.expr)

    def __index__(self) -> int:
        return self.symbols.fix(self.expr)

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def _arithmetic(self, op: str, a: Any, b: Any) -> Any:
        if not (isinstance(a, _EXTENTS) and isinstance(b, _EXTENTS)):
            return NotImplemented
        if op in ("floordiv", "mod"):
            # A symbolic divisor is 0 only where tensors are empty, so the quotient is not used.
            if (not self.symbols.is_sealed and b < 0) if isinstance(b, Size) else b <= 0:
                return divmod(int(a), int(b))[op == "mod"]
            quotient = scalar.floor_divide if op == "floordiv" else scalar.floor_modulo
            return self.symbols.size(quotient(a, b))
        return self.symbols.size(scalar.binary(op, a, b))

    def __add__(self, other: Dim) -> Dim:
        return self._arithmetic("add", self, other)  # type: ignore[no-any-return]

    def __radd__(self, other: Dim) -> Dim:
        return self + other

    def __sub__(self, other: Dim) -> Dim:
        return self._arithmetic("sub", self, other)  # type: ignore[no-any-return]

    def __rsub__(self, other: Dim) -> Dim:
        return self._arithmetic("sub", other, self)  # type: ignore[no-any-return]

    def __mul__(self, other: Dim) -> Dim:
        return self._arithmetic("mul", self, other)  # type: ignore[no-any-return]

    def __rmul__(self, other: Dim) -> Dim:
        return self * other

    def __floordiv__(self, other: Dim) -> Dim:
        return self._arithmetic("floordiv", self, other)  # type: ignore[no-any-return]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self._arithmetic("floordiv", other, self)  # type: ignore[no-any-return]

    def __mod__(self, other: Dim) -> Dim:
        return self._arithmetic("mod", self, other)  # type: ignore[no-any-return]

    def __rmod__(self, other: Dim) -> Dim:
        return self._arithmetic("mod", other, self)  # type: ignore[no-any-return]

    def __neg__(self) -> Dim:
        return 0 - self

    def __abs__(self) -> Dim:
        return larger(self, -self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size | Integral):
            return NotImplemented
        (theirs,), symbols = exprs([other if isinstance(other, Size) else int(other)]), self.symbols
        if symbols.is_sealed:
            return symbols.knows(self.expr.eq(theirs))
        return symbols.decide(self.expr.eq(theirs))

    def __lt__(self, other: Dim) -> bool:
        return self.symbols.decide(self.expr < other)

    def __le__(self, other: Dim) -> bool:
        return self.symbols.decide(self.expr <= other)

    def __gt__(self, other: Dim) -> bool:
        return self.symbols.decide(self.expr > other)

    def __ge__(self, other: Dim) -> bool:
        return self.symbols.decide(self.expr >= other)


_EXTENTS: Any = (Size, int, Integral)
"""`int` is named because the check for an `Integral` is slow."""

Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"


def hint(size: Dim) -> int:
    """The current value, with no guard: for choices that affect speed and never the answer."""
    return evaluate_size(size.expr, size.symbols.values) if isinstance(size, Size) else size


def hints(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple([hint(size) for size in shape])


def exprs(shape: Iterable[Dim]) -> tuple[Expr, ...]:
    return tuple([size.expr if isinstance(size, Size) else scalar.as_expr(size) for size in shape])


def volume(shape: Iterable[Dim]) -> Dim:
    constant, symbolic = 1, []
    for size in shape:
        if isinstance(size, Size):
            symbolic.append(size)
        else:
            constant *= size
    factors: list[Dim] = [*symbolic] if symbolic and constant == 1 else [constant, *symbolic]
    return reduce(mul, factors)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def smaller(a: Dim, b: Dim) -> Dim:
    """`min` that stays symbolic, where the built-in would guard which is smaller."""
    return _extreme("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def _extreme(op: str, a: Dim, b: Dim) -> Dim:
    symbols = _symbols_of(a, b)
    if symbols is None:
        return min(a, b) if op == "min" else max(a, b)
    result = scalar.binary(op, a, b)
    if result.op == op and set(result.args) == set(exprs((a, b))):
        for low, high in ((a, b), (b, a)):
            if symbols.settle(scalar.compare("le", low, high)) is TRUE:
                return low if op == "min" else high
    return symbols.size(result)


def choose(a: Dim, op: str, b: Dim, then: Dim, otherwise: Dim) -> Dim:
    """`then` where `a` is `lt`, `le` or `eq` to `b`, and else `otherwise`."""
    condition, symbols = scalar.compare(op, a, b), _symbols_of(a, b)
    if symbols is None or same(then, otherwise):
        return then if condition is TRUE else otherwise
    condition = symbols.settle(condition)
    if condition.is_const:
        return otherwise if condition is FALSE else then
    return symbols.size(scalar.select(condition, then, otherwise))


def same(a: Dim, b: Dim) -> bool:
    """Whether two extents are known to be equal at every size. It adds no guard."""
    symbols = _symbols_of(a, b)
    return a == b if symbols is None else symbols.are_equal(*exprs((a, b)))


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def agree(a: Dim, b: Dim) -> bool:
    """Whether two extents that the model requires to be equal are so, or can be."""
    symbols = _symbols_of(a, b)
    return a == b if symbols is None else symbols.assume(scalar.compare("eq", a, b))


def shapes_agree(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(agree, a, b))


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b`, which the model requires, is so or can be."""
    symbols = _symbols_of(a, b)
    if symbols is None:
        return a <= b
    low, high = exprs((a, b))
    if symbols.is_sealed and low is ZERO and not high.is_const:
        return True  # The compiler makes its extents from those that the trace has checked.
    return low.hi <= high.lo or symbols.assume(low <= high)


def either(*comparisons: tuple[Dim, str, Dim]) -> bool:
    """Whether one comparison (`lt`, `le` or `eq`) holds or can, as the model requires."""
    condition = reduce(Expr.__or__, [scalar.compare(op, a, b) for a, op, b in comparisons])
    symbols = next(filter(None, (_symbols_of(a, b) for a, _, b in comparisons)), None)
    return condition is TRUE if symbols is None else symbols.assume(condition)


def is_empty(shape: Iterable[Dim]) -> bool:
    """Whether a tensor is known to have no elements."""
    return any(same(size, 0) for size in shape)


def _symbols_of(a: Dim, b: Dim) -> Symbols | None:
    return a.symbols if isinstance(a, Size) else b.symbols if isinstance(b, Size) else None
