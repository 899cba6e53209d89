"""Index arithmetic: polynomials over atoms, simplified with the ranges of their variables.

A `sum` holds its atoms as arguments and `(coefficients, constant)` as its attribute. Division and
modulo round down, and their divisors are positive.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from edgefuse.dtypes import BOOL, INDEX
from edgefuse.expr import node as _node
from edgefuse.expr.node import FALSE, ONE, TRUE, ZERO, Expr, const, make, order_of, remembered, var

Terms = dict[Expr, int]


@remembered
def coordinate(name: str, extent: Expr) -> Expr:
    """A variable that runs over `range(extent)`."""
    if extent.hi <= 1:
        return ZERO
    return var(name, bounds=(0, extent.hi - 1), below=None if extent.is_const else extent)


def lane(count: int) -> Expr:
    """The vector `0, 1, ... count - 1`. Adding it to an index makes the expression a vector."""
    return ZERO if count == 1 else make("lane", INDEX, lanes=count, bounds=(0, count - 1))


def terms_of(x: Expr) -> tuple[Terms, int]:
    """`x` as coefficients of atoms, and a constant."""
    if x.op == "const":
        return {}, x.attr
    if x.op == "sum":
        return dict(zip(x.args, x.attr[0], strict=True)), x.attr[1]
    return {x: 1}, 0


def from_terms(terms: Terms, constant: int = 0) -> Expr:
    atoms = sorted([atom for atom, k in terms.items() if k], key=order_of)
    if not atoms:
        return const(constant)
    if len(atoms) == 1 and not constant and terms[atoms[0]] == 1:
        return atoms[0]
    lo = hi = constant
    for atom in atoms:
        k = terms[atom]
        lo += k * (atom.lo if k > 0 else atom.hi)
        hi += k * (atom.hi if k > 0 else atom.lo)
    attr = (tuple([terms[atom] for atom in atoms]), constant)
    return make("sum", INDEX, tuple(atoms), attr, bounds=(lo, hi))


@remembered
def add(a: Expr, b: Expr, scale: int = 1) -> Expr:
    """`a + scale * b`."""
    return a if b is ZERO else combination(((a, 1), (b, scale)))


def combination(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    """`constant` plus each part times its scale, without making the sums on the way."""
    terms: Terms = {}
    for part, scale in parts:
        more, offset = terms_of(part)
        constant += offset * scale
        for atom, k in more.items():
            terms[atom] = terms.get(atom, 0) + k * scale
    return from_terms(terms, constant)


def product_bounds(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _factors(atom: Expr) -> tuple[Expr, ...]:
    return atom.args if atom.op == "product" else (atom,)


def _monomial(factors: Sequence[Expr]) -> Expr:
    if len(factors) <= 1:
        return factors[0] if factors else ONE
    bounds = (1, 1)
    for factor in factors:
        bounds = product_bounds(bounds, (factor.lo, factor.hi))
    return make("product", INDEX, tuple(sorted(factors, key=order_of)), bounds=bounds)


@remembered
def multiply(a: Expr, b: Expr) -> Expr:
    if a.op == "const":
        a, b = b, a
    if b.op == "const":
        return a if b is ONE else add(ZERO, a, b.attr)
    (left, c), (right, d) = terms_of(a), terms_of(b)
    terms = {atom: k * d for atom, k in left.items()}
    for y, m in right.items():
        terms[y] = terms.get(y, 0) + m * c
        for x, k in left.items():
            atom = _monomial(_factors(x) + _factors(y))
            terms[atom] = terms.get(atom, 0) + k * m
    return from_terms(terms, c * d)


def _symbolic_top(atom: Expr) -> Expr | None:
    """A symbolic inclusive upper bound of a non-negative atom, where one is known."""
    if atom.op == "var":
        below: Expr | None = atom.attr[2]
        return None if below is None else add(below, ONE, -1)
    if atom.op == "mod" and not atom.args[1].is_const:
        return add(atom.args[1], ONE, -1)
    if atom.op == "min":
        return min(atom.args, key=lambda x: len(list(_node.postorder([x]))))
    return None


def is_negative(x: Expr, depth: int = 6) -> bool:
    """Whether `x < 0` can be proved, using symbolic bounds as well as numeric ones."""
    if x.hi < 0:
        return True
    if x.lo >= 0 or not depth:
        return False
    for atom, k in terms_of(x)[0].items():
        factors = _factors(atom)
        if k < 0 or any(factor.lo < 0 for factor in factors):
            continue
        for position, factor in enumerate(factors):
            rest = _monomial(factors[:position] + factors[position + 1 :])
            top = _symbolic_top(factor)
            if top is not None:
                return is_negative(add(add(x, atom, -k), multiply(top, rest), k), depth - 1)
    for atom, k in terms_of(x)[0].items():
        if k > 0 and atom.op == "floordiv" and atom.args[1].is_const:
            # d * (n // d) <= n
            scaled = multiply(add(x, atom, -k), atom.args[1])
            if is_negative(add(scaled, atom.args[0], k), depth - 1):
                return True
    return False


def _split(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`(q, r)` with `x == q * divisor + r`, where `r` has the terms that do not divide."""
    terms, constant = terms_of(x)
    whole = {atom: k // divisor for atom, k in terms.items() if k % divisor == 0}
    rest = {atom: k for atom, k in terms.items() if k % divisor}
    return from_terms(whole, constant // divisor), from_terms(rest, constant % divisor)


def _split_symbolic(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """One round of long division by the divisor's leading term."""
    lead, scale = max(terms_of(divisor)[0].items(), key=lambda term: len(_factors(term[0])))
    quotient = ZERO
    for atom, k in terms_of(x)[0].items():
        factors = list(_factors(atom))
        if k % scale == 0 and all(
            factors.count(f) >= _factors(lead).count(f) for f in _factors(lead)
        ):
            for factor in _factors(lead):
                factors.remove(factor)
            quotient = add(quotient, _monomial(factors), k // scale)
    return quotient, add(x, multiply(quotient, divisor), -1)


def _floor(bound: Any, divisor: int) -> Any:
    return bound if isinstance(bound, float) else bound // divisor


@remembered
def divide(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`divmod(x, divisor)`."""
    if divisor.op != "const":
        return _divide_symbolic(x, divisor)
    d: int = divisor.attr
    if d <= 1:  # Dividing by an extent of 0 only addresses tensors that have no elements.
        assert d >= 0, "index division needs a positive divisor"
        return x, ZERO
    whole, rest = _split(x, d)
    first, last = _floor(rest.lo, d), _floor(rest.hi, d)
    if first == last:
        return add(whole, const(first)), add(rest, const(first * d), -1)
    terms, constant = terms_of(rest)
    for factor in sorted({math.gcd(k, d) for k in terms.values()} - {1}, reverse=True):
        high, low = _split(rest, factor)
        if low.lo >= 0 and low.hi < factor:
            quotient, remainder = divide(high, const(d // factor))
            return add(whole, quotient), add(low, remainder, factor)
    if x.lo >= 0 > rest.lo:  # Splitting would lose the cheaper unsigned division.
        whole, rest, first, last = ZERO, x, _floor(x.lo, d), _floor(x.hi, d)
        terms, constant = terms_of(x)
    quotient = make("floordiv", INDEX, (rest, divisor), bounds=(first, last))
    remainder = make("mod", INDEX, (rest, divisor), bounds=(0, d - 1))
    if list(terms.values()) == [1]:
        (atom,) = terms
        if atom.op in ("floordiv", "mod") and atom.args[1].is_const:
            inner, e = atom.args[0], atom.args[1].attr
            if atom.op == "floordiv":
                quotient = divide(add(inner, const(constant * e)), const(d * e))[0]
            elif e % d == 0:
                remainder = divide(add(inner, const(constant)), divisor)[1]
    return add(whole, quotient), remainder


def _divide_symbolic(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    whole, rest = _split_symbolic(x, divisor)
    if rest is ZERO or (not_negative(rest) and is_negative(add(rest, divisor, -1))):
        return whole, rest
    if rest.lo < 0:
        whole, rest = ZERO, x
    bounds = (min(rest.lo, 0), max(_floor(rest.hi, max(divisor.lo, 1)), 0))
    quotient = make("floordiv", INDEX, (rest, divisor), bounds=bounds)
    return add(whole, quotient), make("mod", INDEX, (rest, divisor), bounds=(0, divisor.hi - 1))


def not_negative(x: Expr) -> bool:
    return x.lo >= 0 or is_negative(add(const(-1), x, -1))


@remembered
def less(a: Expr, b: Expr) -> Expr:
    gap = add(a, b, -1)
    if is_negative(gap):
        return TRUE
    if not_negative(gap):
        return FALSE
    terms, _ = terms_of(gap)
    if gap.lanes > 1:
        # A vector that starts on a multiple of its length is on one side of the limit as a whole.
        step = math.gcd(*[k for atom, k in terms.items() if atom.lanes == 1])
        if step > 1 and (coarse := divide(gap, const(step))[0]).lanes == 1:
            gap = coarse
    terms, constant = terms_of(gap)
    left = from_terms({atom: k for atom, k in terms.items() if k > 0})
    right = from_terms({atom: -k for atom, k in terms.items() if k < 0}, -constant)
    return make("lt", BOOL, (left, right))


def equal(a: Expr, b: Expr) -> Expr:
    gap = add(a, b, -1)
    if gap is ZERO:
        return TRUE
    if gap.lo > 0 or gap.hi < 0:
        return FALSE
    return make("eq", BOOL, (a, b))


@remembered
def extreme(op: str, a: Expr, b: Expr) -> Expr:
    """`min` or `max`."""
    for low, high in ((a, b), (b, a)):
        if not_negative(add(high, low, -1)):
            return low if op == "min" else high
    pick = min if op == "min" else max
    args = tuple(sorted((a, b), key=order_of))
    return make(op, INDEX, args, bounds=(pick(a.lo, b.lo), pick(a.hi, b.hi)))


def _divisions(x: Expr) -> int:
    return sum(part.op in ("floordiv", "mod") for part in _node.postorder([x]))


@remembered
def recombine(x: Expr) -> Expr:
    """Joins `y // d * d + y % d` back into `y`, as addresses of reshaped tensors need."""
    while True:
        for atom, k in terms_of(x)[0].items():
            factors = _factors(atom)
            joined = None
            for position, factor in enumerate(factors):
                if factor.op == "mod":
                    y, d = factor.args
                    rest = _monomial(factors[:position] + factors[position + 1 :])
                    expanded = add(y, multiply(divide(y, d)[0], d), -1)
                    trial = add(add(x, atom, -k), multiply(expanded, rest), k)
                    if _divisions(trial) < _divisions(x) - 1:
                        joined = trial
            if joined is not None:
                x = joined
                break
        else:
            return x


def linear(index: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    """The offset of `index` under `strides`."""
    pairs = zip(index, strides, strict=True)
    return recombine(combination((multiply(position, stride), 1) for position, stride in pairs))


def flatten(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major position of `index` in `shape`."""
    return _flatten(tuple(index), tuple(shape))


@remembered
def _flatten(index: tuple[Expr, ...], shape: tuple[Expr, ...]) -> Expr:
    total = ZERO
    for position, extent in zip(index, shape, strict=True):
        total = add(multiply(total, extent), position)
    return recombine(total)


def unflatten(position: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The inverse of `flatten`, for a position that is in range."""
    index = [ZERO] * len(shape)
    outermost = next((axis for axis, extent in enumerate(shape) if extent is not ONE), len(shape))
    for axis in reversed(range(outermost, len(shape))):
        if axis == outermost:
            index[axis] = position
        else:
            position, index[axis] = divide(position, shape[axis])
    return tuple(index)


@remembered
def lane_stride(x: Expr) -> tuple[Expr, int] | None:
    """`(base, stride)` if the lanes of `x` are `base + stride * lane`."""
    if x.lanes == 1:
        return x, 0
    terms, constant = terms_of(x)
    stride = terms.pop(lane(x.lanes), 0)
    base = from_terms(terms, constant)
    return (base, stride) if base.lanes == 1 else None
