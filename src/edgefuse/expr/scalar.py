"""Operations on data.

Integers wrap. Floats are strict: nothing is reassociated or contracted, so every backend rounds
alike, and a fused multiply-add happens only where `fma` asks for one.
"""

from __future__ import annotations

import math
import operator
from typing import Any

from edgefuse.dtypes import BOOL, I32, I64, INDEX, DType
from edgefuse.expr import index
from edgefuse.expr.evaluate import apply_numpy
from edgefuse.expr.node import FALSE, ONE, TRUE, Expr, Operand, const, make, remembered

TRANSCENDENTAL = frozenset(
    {"exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "pow", "atan2"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"}
)
"""Functions whose last bits differ between backends."""
UNARY = (TRANSCENDENTAL - {"pow", "atan2"}) | {
    *("neg", "abs", "not", "clz", "sqrt"),
    *("floor", "ceil", "trunc", "rint", "round"),  # Ties: rint to even, round away from zero.
}
BINARY = frozenset(
    {"add", "sub", "mul", "div", "rem", "min", "max", "pow", "atan2"}
    | {"and", "or", "xor", "shl", "shr"}
)


class OperandError(TypeError):
    """An operation is not defined for the types of its operands."""


def as_expr(x: Operand, dtype: DType = INDEX) -> Expr:
    """`x` itself, or a number or symbolic size as an expression of `dtype`."""
    if isinstance(x, Expr):
        return x
    if type(x) is int:
        return const(x, dtype)
    if hasattr(x, "expr"):
        return cast(x.expr, dtype)
    if dtype.is_integer and isinstance(x, float) and not x.is_integer():
        raise OperandError(f"{x} is not a value of {dtype}")
    return const(x, dtype)


def _pair(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    if not isinstance(a, Expr):
        a = as_expr(a, b.dtype if isinstance(b, Expr) else INDEX)
    if not isinstance(b, Expr):
        b = as_expr(b, a.dtype)
    if a.dtype is not b.dtype:
        raise OperandError(f"operands have different types, {a.dtype} and {b.dtype}")
    return a, b


def _node(op: str, dtype: DType, *args: Expr, attr: Any = None, bounds: Any = None) -> Expr:
    if args[0].op == "const" and all(arg.op == "const" for arg in args):
        numbers = [arg.dtype.numpy.type(arg.value) for arg in args]
        return const(apply_numpy(op, dtype, attr, numbers), dtype)
    if bounds is not None and not (dtype.lowest <= bounds[0] and bounds[1] <= dtype.highest):
        bounds = None
    return make(op, dtype, args, attr, bounds=bounds)


def _integer_bounds(op: str, a: Expr, b: Expr) -> tuple[Any, Any] | None:
    if op == "add":
        return a.lo + b.lo, a.hi + b.hi
    if op == "sub":
        return a.lo - b.hi, a.hi - b.lo
    if op == "mul":
        return index.product_bounds((a.lo, a.hi), (b.lo, b.hi))
    if op in ("min", "max"):
        pick = min if op == "min" else max
        return pick(a.lo, b.lo), pick(a.hi, b.hi)
    if op == "and" and b.lo >= 0:
        return 0, b.hi
    if op in ("shl", "shr") and b.lo >= 0 and b.hi < a.dtype.bits:
        shift = operator.lshift if op == "shl" else operator.rshift
        return min(shift(a.lo, b.lo), shift(a.lo, b.hi)), max(shift(a.hi, b.lo), shift(a.hi, b.hi))
    return None


def binary(op: str, x: Operand, y: Operand) -> Expr:
    a, b = _pair(x, y)
    dtype = a.dtype
    if dtype is INDEX:
        if op == "add" or op == "sub":
            return index.add(a, b, 1 if op == "add" else -1)
        if op == "mul":
            return index.multiply(a, b)
        if op in ("min", "max"):
            return index.extreme(op, a, b)
        return cast(binary(op, cast(a, I64), cast(b, I64)), INDEX)
    if op not in BINARY or (dtype.is_float and op in ("and", "or", "xor", "shl", "shr")):
        raise OperandError(f"{op} is not defined for {dtype}")
    if op in TRANSCENDENTAL and not dtype.is_float:
        raise OperandError(f"{op} needs floats, not {dtype}")
    if a.op == "const" and op in ("add", "mul", "min", "max", "and", "or", "xor"):
        a, b = b, a
    if dtype is BOOL:
        return _logical({"min": "and", "mul": "and", "max": "or", "add": "or"}.get(op, op), a, b)
    if b.op == "const":
        if b.lo == 0 and op in ("add", "sub", "or", "xor", "shl", "shr"):
            return a
        if b.lo == 1 and op in ("mul", "div", "pow"):
            return a
        if (op, b.lo) in (("max", dtype.lowest), ("min", dtype.highest)):
            return a
        if op == "pow" and b.lo in (0.5, 2, 3):
            return unary("sqrt", a) if b.lo == 0.5 else a * a if b.lo == 2 else a * a * a
    if dtype.is_float:
        if op == "div" and b.op == "const" and _has_exact_reciprocal(b.lo):
            return binary("mul", a, 1 / b.lo)
        return _node(op, dtype, a, b)
    if op in ("min", "max") and (a.hi <= b.lo or b.hi <= a.lo):
        return a if (a.hi <= b.lo) == (op == "min") else b
    if b.op == "const" and op in ("add", "sub"):
        offset = b.lo if op == "add" else -b.lo
        if a.op in ("add", "sub") and a.args[1].is_const:
            offset += a.args[1].lo if a.op == "add" else -a.args[1].lo
            return binary("add", a.args[0], offset)
    return _node(op, dtype, a, b, bounds=_integer_bounds(op, a, b))


def _has_exact_reciprocal(x: float) -> bool:
    return abs(math.frexp(x)[0]) == 0.5 and 1e-30 < abs(x) < 1e30


def _logical(op: str, a: Expr, b: Expr) -> Expr:
    if op not in ("and", "or", "xor"):
        raise OperandError(f"{op} is not defined for bool")
    if b.op == "const":
        if op == "xor":
            return ~a if b is TRUE else a
        return a if (b is TRUE) == (op == "and") else b
    if a is b and op != "xor":
        return a
    return make(op, BOOL, (a, b))


def unary(op: str, x: Expr) -> Expr:
    if x.dtype is INDEX and op in ("neg", "abs"):
        return 0 - x if op == "neg" else maximum(x, 0 - x)
    if op in ("floor", "ceil", "trunc", "rint", "round") and not x.dtype.is_float:
        return x
    if op not in UNARY or (x.dtype is BOOL and op != "not"):
        raise OperandError(f"{op} is not defined for {x.dtype}")
    if op not in ("neg", "abs") and x.dtype.is_float == (op in ("not", "clz")):
        raise OperandError(f"{op} is not defined for {x.dtype}")
    if op == "not" and x.op == "not":
        return x.args[0]
    if op == "abs" and x.dtype.is_integer and x.lo >= 0:
        return x
    return _node(op, x.dtype, x, bounds=(0, x.dtype.bits) if op == "clz" else None)


def compare(op: str, x: Operand, y: Operand) -> Expr:
    """`lt`, `le` or `eq`. Each is false where an operand is NaN."""
    a, b = _pair(x, y)
    if a.dtype is INDEX:
        return index.equal(a, b) if op == "eq" else index.less(a, b if op == "lt" else b + ONE)
    if a.dtype is BOOL:
        return ~(a ^ b) if op == "eq" else ~a & b if op == "lt" else ~a | b
    if a.dtype.is_integer:
        if op == "eq":
            if a is b or a.hi < b.lo or b.hi < a.lo:
                return const(a is b, BOOL)
        elif a.hi < b.lo + (op == "le"):
            return TRUE
        elif a.lo >= b.hi + (op == "le"):
            return FALSE
    return _node(op, BOOL, a, b)


def select(condition: Expr, x: Operand, y: Operand) -> Expr:
    """`x` where the condition holds, else `y`. Both are evaluated."""
    if condition.dtype is not BOOL:
        raise OperandError(f"a condition must be bool, not {condition.dtype}")
    a, b = _pair(x, y)
    if condition.op == "const" or a is b:
        return b if condition is FALSE else a
    if condition.op == "not":
        return select(condition.args[0], b, a)
    bounds = (min(a.lo, b.lo), max(a.hi, b.hi)) if a.dtype.is_integer else None
    return make("select", a.dtype, (condition, a, b), bounds=bounds)


def cast(x: Expr, dtype: DType) -> Expr:
    """Integers wrap. Floats round to nearest even, or toward zero on the way to an integer.

    A float that the integer type cannot hold gives an unspecified value of that type.
    """
    if x.dtype is dtype:
        return x
    if dtype is BOOL:
        return cast(x, x.dtype.wide).ne(0)
    if x.dtype.is_float:
        return cast(cast(x, I64), INDEX) if dtype is INDEX else _node("cast", dtype, x)
    if x.op == "const" and dtype.is_integer:
        return const(x.attr, dtype)
    if x.op == "cast" and x.args[0].dtype.is_integer:
        inner = x.args[0]
        if x.dtype.lowest <= inner.lo and inner.hi <= x.dtype.highest:
            return cast(inner, dtype)
    bounds = (int(x.lo), int(x.hi)) if x.dtype is BOOL else (x.lo, x.hi)
    if dtype is INDEX and bounds[1] > I64.highest:
        return cast(cast(x, I64), INDEX)
    return _node("cast", dtype, x, bounds=bounds if dtype.is_integer else None)


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bytes as another type. A change of size changes the number of lanes."""
    if x.op == "bitcast":
        x = x.args[0]
    if x.dtype is dtype:
        return x
    if x.dtype.itemsize == dtype.itemsize and x.op == "const":
        folded = _node("bitcast", dtype, x)
        if folded.lo == folded.lo:  # A constant would lose the payload of a NaN.
            return folded
    lanes, odd = divmod(x.lanes * x.dtype.itemsize, dtype.itemsize)
    assert not odd, f"{x.lanes} of {x.dtype} do not make whole {dtype}"
    return make("bitcast", dtype, (x,), lanes=lanes)


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """`a * b + c`; for floats, rounded once where the hardware can."""
    b, c = as_expr(b, a.dtype), as_expr(c, a.dtype)
    return _node("fma", a.dtype, a, b, c) if a.dtype.is_float else a * b + c


def rescale(x: Expr, multiplier: Operand, shift: Operand, *, double: bool) -> Expr:
    """`x * multiplier / 2**shift` in int32, for `0 <= multiplier < 2**31` and `1 <= shift <= 62`.

    One rounding takes halves up. With `double`, a shift past 31 rounds at bit 31 and then takes
    halves away from zero: TOSA's DOUBLE_ROUND, which is also gemmlowp's doubling high multiply
    followed by its rounding shift.
    """
    args = (x, cast(as_expr(multiplier, I32), I32), cast(as_expr(shift, I32), I32))
    if x.dtype is not I32:
        raise OperandError(f"rescale needs int32, not {x.dtype}")
    return _node("rescale", I32, *args, attr=double)


def minimum(a: Operand, b: Operand) -> Expr:
    """NaN propagates, for `maximum` too."""
    return binary("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return binary("max", a, b)


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def is_nan(x: Expr) -> Expr:
    return x.ne(x) if x.dtype.is_float else FALSE


def floor_divide(x: Operand, y: Operand) -> Expr:
    a, b = _pair(x, y)
    if a.dtype is INDEX:
        return index.divide(a, b)[0]
    if a.dtype.is_float:
        return unary("floor", a / b)
    rest = binary("rem", a, b)
    return select(rest.ne(0) & ((rest < 0) ^ (b < 0)), a / b - 1, a / b)


def floor_modulo(x: Operand, y: Operand) -> Expr:
    """The remainder that has the divisor's sign. The operation `rem` has the dividend's."""
    a, b = _pair(x, y)
    if a.dtype is INDEX:
        return index.divide(a, b)[1]
    rest = binary("rem", a, b)
    return select(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@remembered
def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` with other arguments, simplified again."""
    op = node.op
    if op == "sum":
        return index.combination(zip(args, node.attr[0], strict=True), node.attr[1])
    if op == "product":
        return math.prod(args, start=ONE)
    if op in ("floordiv", "mod"):
        return index.divide(*args)[op == "mod"]
    if op in BINARY and node.attr is None:
        return binary(op, *args)
    if op in UNARY and node.attr is None:
        return unary(op, args[0])
    if op in ("lt", "le", "eq"):
        return compare(op, *args)
    if op in ("cast", "bitcast"):
        return (cast if op == "cast" else bitcast)(args[0], node.dtype)
    if op == "rescale":
        return rescale(*args, double=node.attr)
    if op in ("select", "fma"):
        return select(*args) if op == "select" else fma(*args)
    # Kernels add operations of their own, which no rule here simplifies.
    lanes = 0 if node.lanes == max(arg.lanes for arg in node.args) else node.lanes
    return make(op, node.dtype, args, node.attr, lanes=lanes, bounds=(node.lo, node.hi))


def identity(kind: str, dtype: DType) -> Expr:
    """The value that the reduction `kind` (add, mul, min or max) starts from."""
    start = {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[kind]
    return const(start, dtype)
