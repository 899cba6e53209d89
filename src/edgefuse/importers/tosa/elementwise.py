"""Activations, comparisons and the elementwise operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I8, I32, I64, unsigned
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tosa.records import Tensor, decode
from edgefuse.importers.tosa.registry import ARITHMETIC, FLOATS, INTEGERS, forms, operator
from edgefuse.importers.tosa.rules import require, scalar, zero_point


def _each(function: Callable[..., Expr], *operands: Value) -> Value:
    shapes = " and ".join(str(x.shape) for x in operands)
    require(len({x.ndim for x in operands}) == 1, f"shapes {shapes} must have one rank")
    return apply(function, *operands)


def _logical_right_shift(a: Expr, count: Expr) -> Expr:
    bits = unsigned(a.dtype.itemsize)
    return (a.cast(bits) >> count.cast(bits)).cast(a.dtype)


_FLOAT_FUNCTION = forms("T -> T", T=FLOATS)
_ARITHMETIC = forms("T T -> T", T=ARITHMETIC)
_BITWISE = forms("T T -> T", T=INTEGERS)
_LOGICAL = forms("BOOL BOOL -> BOOL")
_COMPARISON = forms("T T -> BOOL", T=ARITHMETIC)

for _name, _forms, _function in (
    *(
        (name, _FLOAT_FUNCTION, partial(E.unary, name.lower()))
        for name in ("CEIL", "COS", "ERF", "EXP", "FLOOR", "LOG", "SIGMOID", "SIN", "TANH")
    ),
    ("RECIPROCAL", _FLOAT_FUNCTION, lambda a: 1 / a),
    ("RSQRT", _FLOAT_FUNCTION, lambda a: 1 / E.unary("sqrt", a)),
    ("ABS", forms("T -> T", T=ARITHMETIC), abs),
    ("BITWISE_NOT", forms("T -> T", T=INTEGERS), lambda a: ~a),
    ("LOGICAL_NOT", forms("BOOL -> BOOL"), lambda a: ~a),
    ("CLZ", forms("INT32 -> INT32"), partial(E.unary, "clz")),
):
    operator(_name, _forms)(partial(lambda function, x: apply(function, x), _function))

for _name, _forms, _function in (
    ("ADD", _ARITHMETIC, lambda a, b: a + b),
    ("SUB", _ARITHMETIC, lambda a, b: a - b),
    ("INTDIV", forms("INT32 INT32 -> INT32"), lambda a, b: a / b),
    ("POW", forms("T T -> T", T=FLOATS), partial(E.binary, "pow")),
    ("BITWISE_AND", _BITWISE, lambda a, b: a & b),
    ("BITWISE_OR", _BITWISE, lambda a, b: a | b),
    ("BITWISE_XOR", _BITWISE, lambda a, b: a ^ b),
    ("LOGICAL_AND", _LOGICAL, lambda a, b: a & b),
    ("LOGICAL_OR", _LOGICAL, lambda a, b: a | b),
    ("LOGICAL_XOR", _LOGICAL, lambda a, b: a ^ b),
    ("LOGICAL_LEFT_SHIFT", _BITWISE, lambda a, b: a << b),
    ("LOGICAL_RIGHT_SHIFT", _BITWISE, _logical_right_shift),
    ("EQUAL", _COMPARISON, lambda a, b: a.eq(b)),
    ("GREATER", _COMPARISON, lambda a, b: a > b),
    ("GREATER_EQUAL", _COMPARISON, lambda a, b: a >= b),
):
    operator(_name, _forms)(partial(lambda function, x, y: _each(function, x, y), _function))


def _extreme(kind: str, nan_mode: str, a: Expr, b: Expr) -> Expr:
    result = E.binary(kind, a, b)
    if nan_mode != "IGNORE":
        return result
    return E.select(E.is_nan(a), b, E.select(E.is_nan(b), a, result))


@operator("MAXIMUM", _ARITHMETIC)
def maximum(x: Value, y: Value, *, nan_mode: str) -> Value:
    return _each(partial(_extreme, "max", nan_mode), x, y)


@operator("MINIMUM", _ARITHMETIC)
def minimum(x: Value, y: Value, *, nan_mode: str) -> Value:
    return _each(partial(_extreme, "min", nan_mode), x, y)


@operator("CLAMP", forms("T -> T", T=("INT8", "INT16", *FLOATS)))
def clamp(x: Value, *, min_val: bytes, max_val: bytes, nan_mode: str, output: Tensor) -> Value:
    low, high = (decode(bound, output.type, 1).item() for bound in (min_val, max_val))
    require(low <= high, f"max_val, {high}, must be at least min_val, {low}")
    return apply(lambda a: E.minimum(_extreme("max", nan_mode, a, E.const(low, a.dtype)), high), x)


@operator("ARITHMETIC_RIGHT_SHIFT", _BITWISE)
def arithmetic_right_shift(x: Value, y: Value, *, round: bool) -> Value:
    def shifted(a: Expr, count: Expr) -> Expr:
        if not round:
            return a >> count
        return (a >> count) + E.select(count > 0, (a >> (count - 1)) & 1, 0)

    return _each(shifted, x, y)


@operator("MUL", forms("T T INT8 -> INT32", T=INTEGERS), forms("T T INT8 -> T", T=FLOATS))
def multiply(x: Value, y: Value, shift: Value) -> Value:
    count = int(scalar(shift, "shift"))
    require(0 <= count <= 63, f"shift must be from 0 to 63, not {count}")
    require(x.dtype is I32 or count == 0, f"shift must be 0 for {x.dtype}, not {count}")

    def product(a: Expr, b: Expr) -> Expr:
        if a.dtype.is_float:
            return a * b
        if not count:
            return a.cast(I32) * b.cast(I32)
        return ((a.cast(I64) * b.cast(I64) + (1 << (count - 1))) >> count).cast(I32)

    return _each(product, x, y)


@operator("NEGATE", forms("T T T -> T", T=(*INTEGERS, *FLOATS)))
def negate(x: Value, input1_zp: Value, output_zp: Value) -> Value:
    offset = zero_point(input1_zp, "input1_zp") + zero_point(output_zp, "output_zp")
    if x.dtype.is_float or x.dtype is I32:
        return -x
    return ops.saturate(offset - ops.cast(x, I32), x.dtype)


@operator("SELECT", forms("BOOL T T -> T", T=("BOOL", *INTEGERS, *FLOATS)))
def select(condition: Value, x: Value, y: Value) -> Value:
    return _each(E.select, condition, x, y)


@operator("TABLE", forms("INT8 INT8 -> INT8"), forms("INT16 INT16 -> INT32"))
def table(x: Value, entries: Value) -> Value:
    length = 256 if x.dtype is I8 else 513
    require(
        entries.shape == (length,), f"the table must have {length} entries, not {entries.shape}"
    )
    if x.dtype is I8:
        return ops.gather(entries, x.shape, [x], lambda _, n: [n[0] + 128])

    def entry(offset: int) -> Value:
        return ops.gather(entries, x.shape, [x], lambda _, n: [(n[0] + 32768) // 128 + offset])

    def between(a: Expr, base: Expr, following: Expr) -> Expr:
        slope = following.cast(I32) - base.cast(I32)
        return (base.cast(I32) << 7) + slope * (a.cast(I32) & 127)

    return apply(between, x, entry(0), entry(1))
