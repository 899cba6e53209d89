"""The one scalar expression type, shared by extents, the graph and kernels.

Expressions are interned, so `is` and `==` both mean "the same expression". Build them with the
operators here and the functions of `index` and `scalar`, which simplify as they go.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from edgefuse.dtypes import BOOL, INDEX, DType
from edgefuse.locks import Lockable

if TYPE_CHECKING:
    from edgefuse.expr.size import Size

Operand: TypeAlias = "Expr | Size | int | float"


class Expr:
    """`op` applied to `args`. An expression with `lanes` above one is a vector.

    `lo` and `hi` bound the value, inclusive. `order` is a hash of the structure that is equal in
    every process, so that sorted terms, and with them generated code, are reproducible.
    """

    __slots__ = ("__weakref__", "args", "attr", "dtype", "hi", "lanes", "lo", "op", "order")
    __array_ufunc__ = None

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    attr: Any
    lanes: int
    lo: Any
    hi: Any
    order: int

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    @property
    def value(self) -> Any:
        """The Python number of a constant."""
        return float.fromhex(self.attr) if self.dtype.is_float else self.attr

    def __repr__(self) -> str:
        if self.op == "const":
            return repr(self.value)
        if self.op == "var":
            return str(self.attr[0])
        if self.op == "sum":
            pairs = zip(self.args, self.attr[0], strict=True)
            parts = [f"{k}*{x}" if k != 1 else repr(x) for x, k in pairs]
            return "(" + " + ".join(parts + [str(self.attr[1])] * bool(self.attr[1])) + ")"
        name = self.dtype.name if self.op == "cast" else self.op
        return f"{name}({', '.join(map(repr, self.args))})"

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use select, or compare with `is`")

    def __add__(self, other: Operand) -> Expr:
        return scalar.binary("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return scalar.binary("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return scalar.binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return scalar.binary("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return scalar.binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return scalar.binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        """Float division; for integer data, C's: toward zero, and 0 for a divisor of 0."""
        return scalar.binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return scalar.binary("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return scalar.floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Expr:
        return scalar.floor_divide(other, self)

    def __mod__(self, other: Operand) -> Expr:
        return scalar.floor_modulo(self, other)

    def __rmod__(self, other: Operand) -> Expr:
        return scalar.floor_modulo(other, self)

    def __neg__(self) -> Expr:
        return scalar.unary("neg", self)

    def __abs__(self) -> Expr:
        return scalar.unary("abs", self)

    def __invert__(self) -> Expr:
        return scalar.unary("not", self)

    def __and__(self, other: Operand) -> Expr:
        return scalar.binary("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return scalar.binary("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return scalar.binary("xor", self, other)

    def __lshift__(self, other: Operand) -> Expr:
        """The count is taken modulo the type's width, for `>>` too."""
        return scalar.binary("shl", self, other)

    def __rlshift__(self, other: Operand) -> Expr:
        return scalar.binary("shl", other, self)

    def __rshift__(self, other: Operand) -> Expr:
        return scalar.binary("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return scalar.compare("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return scalar.compare("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return scalar.compare("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return scalar.compare("le", other, self)

    def eq(self, other: Operand) -> Expr:
        return scalar.compare("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return ~scalar.compare("eq", self, other)

    def cast(self, dtype: DType) -> Expr:
        return scalar.cast(self, dtype)


_SMALLEST_SWEEP = 1 << 13


class _Interned(Lockable):
    """The nodes by their fields. A `WeakValueDictionary` would double the cost of making one."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[tuple[Any, ...], weakref.ref[Expr]] = {}
        self._limit = _SMALLEST_SWEEP

    def add(self, key: tuple[Any, ...], node: Expr) -> Expr:
        """`node`, or the equal one that another thread has just added."""
        entry = weakref.ref(node)
        with self.lock:
            if (first := self.nodes.setdefault(key, entry)()) is None:
                self.nodes[key] = entry
            if len(self.nodes) > self._limit:
                self._sweep()
        return node if first is None else first

    def _sweep(self) -> None:
        # Newest first, because a dead node's key is what keeps its arguments alive.
        entries = list(self.nodes.items())
        while entries:
            key, entry = entries.pop()
            if entry() is None:
                del self.nodes[key]
        self._limit = max(2 * len(self.nodes), _SMALLEST_SWEEP)


_interned = _Interned()

remembered = lru_cache(maxsize=4096)
"""For pure functions of expressions. Kernels ask for the same index arithmetic over and over."""


order_of: Callable[[Expr], int] = attrgetter("order")


@remembered
def _text_order(text: str) -> int:
    return zlib.crc32(text.encode())


def make(
    op: str,
    dtype: DType,
    args: tuple[Expr, ...] = (),
    attr: Any = None,
    *,
    lanes: int = 0,
    bounds: tuple[Any, Any] | None = None,
) -> Expr:
    """The node as given, with no simplification. `attr` is hashable, with a stable `repr`."""
    if not lanes:
        lanes = 1
        for arg in args:
            if arg.lanes != 1:
                assert lanes in (1, arg.lanes), f"{op} mixes {lanes} and {arg.lanes} lanes"
                lanes = arg.lanes
    key = (op, dtype, args, attr, lanes)
    entry = _interned.nodes.get(key)
    if entry is not None and (node := entry()) is not None:
        return node
    node = Expr()
    node.op, node.dtype, node.args, node.attr, node.lanes = key
    node.lo, node.hi = bounds or (dtype.lowest, dtype.highest)
    detail = hash(attr) if op == "sum" or type(attr) is int else _text_order(repr(attr))
    node.order = hash((_text_order(op), detail, *map(order_of, args)))
    return _interned.add(key, node)


def const(value: Any, dtype: DType = INDEX) -> Expr:
    """A constant, rounded or wrapped to `dtype`."""
    if dtype.is_float:  # Floats are keyed by text because 0.0 == -0.0 and nan != nan.
        return _float_const(float(value).hex(), dtype)
    return _integer_const(bool(value) if dtype is BOOL else int(value), dtype)


@remembered
def _float_const(text: str, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        number = float(np.array(float.fromhex(text)).astype(dtype.numpy))
    return make("const", dtype, (), number.hex(), bounds=(number, number))


@remembered
def _integer_const(number: int, dtype: DType) -> Expr:
    if dtype is not INDEX and dtype is not BOOL:
        low = int(dtype.lowest)
        number = (number - low) % (1 << dtype.bits) + low
    return make("const", dtype, (), number, bounds=(number, number))


TRUE, FALSE = const(True, BOOL), const(False, BOOL)
ZERO, ONE = const(0), const(1)


def var(
    name: str,
    dtype: DType = INDEX,
    *,
    lanes: int = 1,
    bounds: tuple[Any, Any] | None = None,
    below: Expr | None = None,
) -> Expr:
    """A named unknown. `below` is a symbolic exclusive upper bound."""
    return make("var", dtype, (), (name, bounds, below), lanes=lanes, bounds=bounds)


def postorder(roots: Iterable[Expr], known: Container[Expr] = ()) -> Iterator[Expr]:
    """Each distinct sub-expression once, arguments first; `known` ones are not entered."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            if not node.args:
                yield node
                continue
            stack.append((node, True))
            for arg in node.args[::-1]:
                if arg not in seen:
                    stack.append((arg, False))


def transform(
    root: Expr, done: dict[Expr, Expr], rule: Callable[[Expr], Expr] | None = None
) -> Expr:
    """Rebuilds `root` bottom-up, applying `rule` to each node.

    `done` holds replacements to start with, and remembers every result.
    """
    if root in done:
        return done[root]
    for node in postorder((root,), done):
        args = tuple(map(done.__getitem__, node.args))
        rebuilt = node if args == node.args else scalar.rebuild(node, args)
        done[node] = rebuilt if rule is None else rule(rebuilt)
    return done[root]


def substitute(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    return transform(root, dict(replacements))


def variables(*roots: Expr) -> list[Expr]:
    return [node for node in postorder(roots) if node.op == "var"]


from edgefuse.expr import scalar  # noqa: E402  (its functions need the class above)
