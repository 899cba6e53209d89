"""Symbolic extents, and the guards that make any use of them correct.

A `Size` acts as the integer that it currently is. Arithmetic keeps it symbolic. A comparison
answers for the current value and records that answer as a guard; `int()` guards the value itself.
Compiled code is reused only while its guards hold.

Once a trace has ended its symbols are sealed, and the compiler can add no guard: two extents are
then equal only if they are known to be, and any other comparison must follow from what is known.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeAlias

from edgefuse.expr import scalar
from edgefuse.expr.evaluate import evaluate_size
from edgefuse.expr.node import TRUE, Expr, postorder, remembered, var

LARGEST_SYMBOL = (1 << 31) - 1
_MOST_PARTS = 300


def symbol(key: str) -> Expr:
    """The variable that holds whatever value is observed under `key`."""
    return var(key, bounds=(-math.inf, math.inf))


def is_symbol(x: Expr) -> bool:
    """Whether `x` is one of the variables that extents are made of."""
    return x.op == "var" and x.attr[0][0] == "s" and x.attr[0][1:].isdigit()


@dataclass
class Symbols:
    """The symbols of one trace, with their current values and the guards recorded so far."""

    varying: frozenset[str] = frozenset()
    """Keys whose values have changed between runs. All others are compiled as constants."""
    values: dict[Expr, int] = field(default_factory=dict)
    guards: dict[Expr, None] = field(default_factory=dict)
    sources: dict[Expr, str] = field(default_factory=dict)
    """For each symbol in use, the key that gives its value."""
    observed: dict[str, int] = field(default_factory=dict)
    is_sealed: bool = False

    def observe(self, key: str, value: int) -> Dim:
        """The extent to trace with for a size that was found to be `value`."""
        self.observed[key] = self.values[symbol(key)] = value
        # 0 and 1 change what broadcasts and what is empty, so they are always constants.
        if key not in self.varying or not 2 <= value <= LARGEST_SYMBOL:
            self.guards[symbol(key).eq(value)] = None
            return value
        # Sizes that are equal now, such as those of token ids and their mask, mostly stay equal.
        twin = next((known for known in self.sources if self.values[known] == value), None)
        if twin is None:
            twin = var(f"s{len(self.sources)}", bounds=(2, LARGEST_SYMBOL))
            self.sources[twin], self.values[twin] = key, value
            self.guards[(symbol(key) >= 2) & (symbol(key) <= LARGEST_SYMBOL)] = None
        else:
            self.guards[symbol(key).eq(twin)] = None
        return Size(twin, self)

    def knows(self, condition: Expr) -> bool:
        """Whether `condition` holds at all the sizes that the guards allow."""
        return condition is TRUE or condition in self.guards

    def decide(self, condition: Expr) -> bool:
        if self.is_sealed:
            holds = self.knows(condition)
            assert holds or self.knows(~condition), f"the compiler cannot depend on {condition}"
            return holds
        holds = bool(evaluate_size(condition, self.values))
        if not condition.is_const:
            self.guards[condition if holds else ~condition] = None
        return holds

    def size(self, x: Expr) -> Dim:
        """`x` as an extent. One that has grown too intricate is fixed at its present value."""
        if x.is_const:
            return int(x.attr)
        return int(Size(x, self)) if _is_intricate(x) and not self.is_sealed else Size(x, self)


@remembered
def _is_intricate(x: Expr) -> bool:
    """Bounding the parts of an extent bounds the time and the stack of all that handles it."""
    parts: dict[Expr, int] = {}
    for node in postorder([x]):
        parts[node] = 1 + sum([parts[arg] for arg in node.args])
    return parts[x] > _MOST_PARTS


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
        value = hint(self)
        self.symbols.decide(self.expr.eq(value))
        return value

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def _arithmetic(self, op: str, a: Any, b: Any) -> Any:
        if not all(isinstance(x, Size | Integral) for x in (a, b)):
            return NotImplemented
        if op in ("floordiv", "mod"):
            if (isinstance(b, int) and b <= 0) if self.symbols.is_sealed else b <= 0:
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
        return -self if self < 0 else self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size | Integral):
            return NotImplemented
        (theirs,), symbols = exprs([other if isinstance(other, Size) else int(other)]), self.symbols
        if symbols.is_sealed:
            return symbols.knows(self.expr.eq(theirs)) or symbols.knows(theirs.eq(self.expr))
        return symbols.decide(self.expr.eq(theirs))

    def __lt__(self, other: Dim) -> bool:
        return self.symbols.decide(self.expr < other)

    def __le__(self, other: Dim) -> bool:
        return self.symbols.decide(self.expr <= other)

    def __gt__(self, other: Dim) -> bool:
        return self.symbols.decide(self.expr > other)

    def __ge__(self, other: Dim) -> bool:
        return self.symbols.decide(self.expr >= other)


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
    total: Dim = 1
    for size in shape:
        total = total * size
    return total


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def smaller(a: Dim, b: Dim) -> Dim:
    """`min` that stays symbolic, where the built-in would guard which is smaller."""
    return _extreme("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def _extreme(op: str, a: Dim, b: Dim) -> Dim:
    for size in (a, b):
        if isinstance(size, Size):
            return size.symbols.size(scalar.binary(op, a, b))
    return min(a, b) if op == "min" else max(a, b)


def guards_hold(guards: Iterable[Expr], values: dict[Expr, int]) -> bool:
    return all(evaluate_size(guard, values) for guard in guards)
