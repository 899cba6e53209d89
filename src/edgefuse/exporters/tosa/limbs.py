"""int64 arithmetic, which TOSA 1.0 lacks, on four int32 limbs of 16 bits each.

Two halves would not do: TOSA leaves a sum undefined if it overflows int32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from edgefuse import expr as E
from edgefuse.dtypes import I32, I64
from edgefuse.expr import Expr

Limbs = Sequence[Expr]
"""The lowest first. Each is from 0 to 65535."""
_MASK = 0xFFFF
_ZERO = E.const(0, I32)


def split(x: Expr) -> Limbs:
    """The limbs of an int32, or of an int64 that is known beforehand."""
    return [((x >> min(n, x.dtype.bits - 1)) & _MASK).cast(I32) for n in (0, 16, 32, 48)]


def _carried(columns: Sequence[Expr]) -> Limbs:
    limbs, carry = [], _ZERO
    for column in columns:
        limbs.append((column + carry) & _MASK)
        carry = (column + carry) >> 16
    return limbs


def _multiply(a: Limbs, b: Limbs) -> Limbs:
    columns = [_ZERO] * 5
    for i, x in enumerate(a):
        for j, y in enumerate(b[: 4 - i]):
            if x is not _ZERO and y is not _ZERO:
                columns[i + j] += (x * y) & _MASK
                columns[i + j + 1] += ((x * y) >> 16) & _MASK
    return _carried(columns[:4])


def _negative(a: Limbs) -> Expr:
    return a[3] >= 0x8000


def _less(a: Limbs, b: Limbs) -> Expr:
    borrow = _ZERO
    for x, y in zip([*a[:3], a[3] ^ 0x8000], [*b[:3], b[3] ^ 0x8000], strict=True):
        borrow = (x - y + borrow) >> 16
    return borrow < 0


def _equal(a: Limbs, b: Limbs) -> Expr:
    return sum((x ^ y for x, y in zip(a, b, strict=True)), _ZERO).eq(0)


def _select(condition: Expr, a: Limbs, b: Limbs) -> Limbs:
    return [E.select(condition, x, y) for x, y in zip(a, b, strict=True)]


def _negated(a: Limbs) -> Limbs:
    return _carried([0 - x for x in a])


def _moved_down(a: Limbs, count: Expr, fill: Expr) -> Limbs:
    """By the whole limbs in `count` bits, with `fill` as a fifth."""
    for step in (1, 2):
        a = _select((count & 16 * step).ne(0), [*a[step:], *[fill] * step], a)
    return [*a, fill]


def _shift_right(a: Limbs, count: Limbs) -> Limbs:
    moved, bits = _moved_down(a, count[0], E.select(_negative(a), _ZERO + _MASK, 0)), count[0] & 15
    return [((moved[n] >> bits) | (moved[n + 1] << (16 - bits))) & _MASK for n in range(4)]


def _shift_left(a: Limbs, count: Limbs) -> Limbs:
    moved, bits = _moved_down(a[::-1], count[0], _ZERO), count[0] & 15
    return [((moved[n] << bits) | (moved[n + 1] >> (16 - bits))) & _MASK for n in (3, 2, 1, 0)]


def _leading_zeros(a: Limbs) -> Limbs:
    count = _ZERO + 64
    for n, x in enumerate(a):
        count = E.select(x.eq(0), count, E.unary("clz", x) + 32 - 16 * n)
    return [count, _ZERO, _ZERO, _ZERO]


def _each(op: str) -> Callable[[Limbs, Limbs], Limbs]:
    return lambda a, b: [E.binary(op, x, y) for x, y in zip(a, b, strict=True)]


_ARITHMETIC: dict[str, Callable[..., Limbs]] = {
    "add": lambda a, b: _carried(_each("add")(a, b)),
    "sub": lambda a, b: _carried(_each("sub")(a, b)),
    "mul": _multiply,
    "neg": _negated,
    "abs": lambda a: _select(_negative(a), _negated(a), a),
    "min": lambda a, b: _select(_less(a, b), a, b),
    "max": lambda a, b: _select(_less(a, b), b, a),
    "not": lambda a: [x ^ _MASK for x in a],
    "shl": _shift_left,
    "shr": _shift_right,
    "clz": _leading_zeros,
    **{op: _each(op) for op in ("and", "or", "xor")},
}
_COMPARISONS: dict[str, Callable[[Limbs, Limbs], Expr]] = {
    "lt": _less,
    "le": lambda a, b: ~_less(b, a),
    "eq": _equal,
}


def limbs_of(node: Expr, operands: Sequence[Limbs | None]) -> Limbs | None:
    """The limbs of an int64 `node`, from those of its int64 operands."""
    known = [limbs for limbs in operands if limbs is not None]
    if node.op == "select" and len(known) == 2:
        return _select(node.args[0], *known)
    if node.op in _ARITHMETIC and len(known) == len(operands):
        return _ARITHMETIC[node.op](*known)
    return None


def narrow_result(node: Expr, operands: Sequence[Limbs | None]) -> Expr | None:
    """A comparison of int64s, or the low 32 bits of an operation on them."""
    if node.op in _COMPARISONS:
        a, b = operands
        return _COMPARISONS[node.op](a, b) if a and b else None
    if node.dtype is not I64 and not (node.op == "cast" and node.dtype.is_integer):
        return None
    limbs = operands[0] if node.op == "cast" else limbs_of(node, operands)
    return None if limbs is None else (limbs[0] | (limbs[1] << 16)).cast(node.dtype)
