"""The elements of small integer tensors, as sizes.

A model computes shapes with ordinary operators, such as `Concat(Gather(Shape(x), 0), [-1])`. Each
element is written as one expression, and then as index arithmetic, which the simplifier knows.
"""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce

import numpy as np

from edgefuse import expr as E
from edgefuse import limits
from edgefuse.dtypes import BOOL, F32, F64, INDEX, U64
from edgefuse.expr import LARGEST_SYMBOL, Dim, Expr
from edgefuse.graph import Value, current_trace
from edgefuse.graph import primitives as P
from edgefuse.graph.duplicates import original
from edgefuse.graph.elements import INLINABLE, element
from edgefuse.reference import fold

_DEEPEST = 100
_MOST_STEPS = 4 * limits.MAX_SHAPE_ELEMENTS
_MOST_TERMS = 64
_MOST_FLOAT_STEPS = 8
_FINEST_FRACTION = 256
_LARGEST_WHOLE_FLOAT = 1 << 24
_SIZE_OPERATIONS = frozenset(
    {"const", "sum", "product", "floordiv", "mod", "min", "max", "lt", "le", "eq", "not", "and"}
    | {"or", "xor", "select", "cast", "add", "sub", "mul", "div", "rem", "neg", "abs", "floor"}
    | {"ceil", "trunc", "rint", "round", "sqrt"}
)
"""What the runtime can compute from symbols, with no kernel."""


def elements_of(x: Value) -> list[Expr]:
    """Each element as an expression of symbols, and of variables that stand for data."""
    memo: dict[tuple[Value, P.Index], Expr] = {}
    data, depth = current_trace().elements, 0

    def load(value: Value, index: P.Index, valid: Expr) -> Expr:
        nonlocal depth
        if (value, index) not in memo:
            depth += 1
            memo[value, index] = compute(value, index, valid)
            depth -= 1
        return memo[value, index]

    def compute(value: Value, index: P.Index, valid: Expr) -> Expr:
        if value.is_constant and valid is E.TRUE and all(n.is_const for n in index):
            return E.const(fold(value)[tuple(n.value for n in index)].item(), value.dtype)
        if value.node is not None and depth <= _DEEPEST and len(memo) <= _MOST_STEPS:
            op = value.node.op
            if isinstance(op, INLINABLE):
                return element(value.node, index, valid, load)
            if isinstance(op, P.Reduce):
                (source,) = value.inputs
                if isinstance(source.size, int) and source.size <= _MOST_TERMS:
                    ranges = [
                        map(E.const, range(size)) if axis in op.axes else [index[axis]]
                        for axis, size in enumerate(source.shape)
                    ]
                    terms = [load(source, place, valid) for place in itertools.product(*ranges)]
                    start = E.identity(op.kind, value.dtype)
                    return reduce(partial(E.binary, op.kind), terms, start)
        return data.setdefault((original(value), index), E.var(f"data{len(data)}", value.dtype))

    places = np.ndindex(*map(int, x.shape))
    return [load(x, tuple(map(E.const, place)), E.TRUE) for place in places]


def as_size(x: Expr) -> Dim | None:
    """An integer or bool element as a size. None if it has to be read from data."""
    known = current_trace().sizes
    if x not in known:
        for part in E.postorder([x], known):  # In this order, nothing recurses deeply.
            if part is x or (part.dtype.is_integer and part.dtype is not INDEX):
                size = _translated(part, is_wanted=part is x)
                if size is not None:
                    known[part] = size
    return known.get(x)


def _is_computable(x: Expr) -> bool:
    return all(map(_is_size_operation, E.postorder([x])))


def _is_size_operation(x: Expr) -> bool:
    if x.op not in _SIZE_OPERATIONS:
        return E.is_symbol(x)
    if x.dtype.is_float:
        return x.dtype in (F32, F64)
    # In 64 bits the runtime's arithmetic stops at the largest number, where a kernel's wraps.
    is_unbounded = (x.lo, x.hi) == (x.dtype.lowest, x.dtype.highest)
    return not (x.op == "mul" and x.dtype.bits == 64 and is_unbounded) and x.dtype is not U64


def _translated(x: Expr, *, is_wanted: bool) -> Dim | None:
    symbols = current_trace().symbols
    if x.is_const:
        return int(x.value)
    size = _arithmetic(x)
    if size is not None or not _is_computable(x):
        return size
    whole = x.cast(INDEX)
    if abs(E.hint(E.Size(whole, symbols))) > LARGEST_SYMBOL:
        return symbols.fix(whole) if is_wanted else None
    low = 0 if symbols.settle(whole < 0) is E.FALSE else -LARGEST_SYMBOL
    symbols.assume((low <= whole) & (whole <= LARGEST_SYMBOL))
    return symbols.size(E.clamp(whole, low, LARGEST_SYMBOL))


def _arithmetic(x: Expr) -> Dim | None:
    symbols, known = current_trace().symbols, current_trace().sizes
    if x.dtype is BOOL or x.op == "select":
        condition = _condition(x if x.dtype is BOOL else x.args[0])
        if condition is None:
            return None
        options = [1, 0] if x.dtype is BOOL else [_operand(arg) for arg in x.args[1:]]
        then, otherwise = options
        if condition.is_const:
            return then if condition is E.TRUE else otherwise
        if then is None or otherwise is None:
            return None
        return symbols.size(E.select(condition, then, otherwise))
    if x.dtype is INDEX and x.op != "cast":
        return symbols.size(x) if _is_computable(x) else None
    if x.dtype.bits < 32:
        return None
    if x.op == "cast" and x.args[0].dtype.is_float:
        exact = _exact(x.args[0], 0) if x.dtype.kind == "int" else None
        return None if exact is None else _rounded("trunc", *exact)
    args = [size for size in map(_operand, x.args) if size is not None]
    if not args or len(args) < len(x.args):
        return known.get(x)
    size = _operation(x.op, *args)
    if size is None or x.dtype is INDEX:
        return size
    # Integers wrap, and sizes do not.
    value = E.as_expr(size)
    fits = (value >= x.dtype.lowest) & (value <= x.dtype.highest)
    if x.dtype.bits == 64 and x.dtype.lowest < 0 and not value.is_const:
        return size if x.dtype.lowest <= E.hint(size) <= x.dtype.highest else None
    return size if symbols.decide(fits) else None


def _exact(x: Expr, depth: int) -> tuple[Dim, int] | None:
    """A float as a size over a power of two, if no step towards it rounds. Exporters write
    `floor(height * 0.5)` and the like in floats."""
    result: tuple[Dim, int] | None = None
    if x.dtype not in (F32, F64) or depth > _MOST_FLOAT_STEPS:
        return None
    if x.is_const:
        result = x.value.as_integer_ratio() if math.isfinite(x.value) else None
    elif x.op == "cast" and x.args[0].dtype.is_integer:
        size = _operand(x.args[0])
        result = None if size is None else (size, 1)
    elif x.op in ("cast", "floor", "ceil", "trunc"):
        result = _exact(x.args[0], depth + 1)
        if result is not None and x.op != "cast":
            result = _rounded(x.op, *result), 1
    elif x.op in ("add", "sub", "mul"):
        left, right = (_exact(arg, depth + 1) for arg in x.args)
        if left is not None and right is not None:
            (a, b), (c, d) = left, right
            result = a * c if x.op == "mul" else a * d + b * c * (1 if x.op == "add" else -1), b * d
    if result is None or result[1] > _FINEST_FRACTION:
        return None
    top = E.as_expr(result[0])
    is_whole = (top >= -_LARGEST_WHOLE_FLOAT) & (top <= _LARGEST_WHOLE_FLOAT)
    return result if current_trace().symbols.assume(is_whole) else None


def _rounded(op: str, a: Dim, b: int) -> Dim:
    down, up = a // b, E.ceil_div(a, b)
    return down if op == "floor" else up if op == "ceil" else E.choose(a, "lt", 0, up, down)


def _operand(x: Expr) -> Dim | None:
    return as_size(x) if x.dtype is INDEX or x.dtype is BOOL else current_trace().sizes.get(x)


def _operation(op: str, a: Dim, b: Dim = 0) -> Dim | None:
    symbols = current_trace().symbols
    if op in ("cast", "neg", "abs"):
        return a if op == "cast" else -a if op == "neg" else abs(a)
    if op in ("add", "sub", "mul"):
        return symbols.size(E.binary(op, *E.exprs((a, b))))
    if op in ("min", "max"):
        return E.smaller(a, b) if op == "min" else E.larger(a, b)
    if op in ("div", "rem") and not E.same(b, 0) and symbols.settle(E.as_expr(b) < 0) is E.FALSE:
        if op == "div":
            return E.choose(a, "lt", 0, -(-a // b), a // b)
        return E.choose(a, "lt", 0, -(-a % b), a % b)
    return None


def _condition(x: Expr) -> Expr | None:
    """A bool element in terms of symbols: a constant, if it is the same at all sizes."""
    symbols, known = current_trace().symbols, current_trace().sizes
    if x in known:
        return E.as_expr(known[x]).ne(0)
    if x.op in ("lt", "le", "eq") and x.args[0].dtype.is_integer:
        a, b = map(_operand, x.args)
        if a is not None and b is not None:
            return symbols.settle(E.compare(x.op, *E.exprs((a, b))))
    if x.op in ("not", "and", "or", "xor"):
        args = [arg for arg in map(_condition, x.args) if arg is not None]
        if len(args) == len(x.args):
            return ~args[0] if x.op == "not" else E.binary(x.op, *args)
    return symbols.settle(x) if _is_computable(x) else None
