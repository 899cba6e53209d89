"""What a chain of a product, a softmax and a product computes, read off its expressions.

However a file spells it, such a chain is

    logit[query, head, key] = f(dot(q[query, head], k[head, key]))      # scales and masks
    y[query, head] = g(sum(exp(logit - peak) * v[head, key]), peak, total)

where `peak` is a row's largest logit, and `total` is its sum of `exp(logit - peak)`. So a kernel
may take the keys a block at a time, and rescale its sums whenever the peak rises. The expressions
also show which heads have the same keys, and which keys are hidden whatever their product is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F32, INDEX
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE, element
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.layer import Layer
from edgefuse.templates.links import member_index, row_point

LOWEST_PEAK = E.const(np.finfo(np.float32).min, F32)
"""Where a running peak starts. From minus infinity, a block of hidden keys would give NaN."""
_HIDING = -1e30
"""Below this a float's step is over 1e22, so that adding a score to it changes nothing."""
_FAR = 1 << 40

_PRODUCT, _POWER, _MIXED, _PEAK, _TOTAL = (
    E.var(name, F32) for name in ("product", "power", "mixed", "peak", "total")
)
_EXISTS = E.var("exists", BOOL)


def is_softmax(group: Group, weights: Value) -> bool:
    """Whether these reductions give `weights` that are a softmax's powers, scaled by the row."""
    kinds = [anchor.op.kind for anchor in group.anchors if isinstance(anchor.op, P.Reduce)]
    if kinds != ["max", "add"] or any(anchor.output.dtype is not F32 for anchor in group.anchors):
        return False
    (peak, total), point = (anchor.output for anchor in group.anchors), P.axes_of(group.domain)
    nodes, numbers = set(group.nodes), dict[Value, int]()
    leaves = {peak: _PEAK, total: _TOTAL, peak.inputs[0]: _PRODUCT}

    def load(value: Value, index: P.Index, valid: Expr) -> Expr:
        if value in leaves:
            return leaves[value]
        if value.node in nodes and isinstance(value.op, INLINABLE):
            return element(value.node, index, valid, load)
        return E.make("element", value.dtype, index, numbers.setdefault(value, len(numbers)))

    if load(total.inputs[0], point, E.TRUE) is not E.unary("exp", _PRODUCT - _PEAK):
        return False
    leaves[total.inputs[0]] = _POWER
    weight = load(weights, member_index(group, weights, point), E.TRUE)
    return _after_mixing(weight, point[-1]) is not None


class Chain:
    """For a kernel whose group ends a chain of three, with `is_softmax` in the middle.

    A point is `(query, head, key)`, and heads run over the batch too. The operands are
    `q[query, head, depth]`, `k[head, key, depth]` and `v[head, column, key]`.
    """

    def __init__(self, context: KernelContext) -> None:
        scoring, reductions, mixing = context.group.chain()
        assert scoring.result is not None and reductions.result is not None
        self.scoring, self.mixing = Layer(scoring), Layer(mixing)
        self.q, self.k, self.v = self.scoring.x, self.scoring.w, self.mixing.w
        self.queries, self.heads, self.keys = scoring.domain
        self.depth, self.columns = self.scoring.depth, mixing.domain[-1]
        names = zip(("query", "head", "key"), E.exprs(scoring.domain), strict=True)
        self._point = tuple(E.coordinate(name, extent) for name, extent in names)
        _, head, key = self._point

        score = context.evaluate(scoring, scoring.result, self._point, {self.scoring.y: _PRODUCT})
        context.supplied[scoring.result] = lambda *_: score
        peak, total = (anchor.output for anchor in reductions.anchors)
        point = row_point(reductions, self._point)
        logit = context.evaluate(reductions, peak.inputs[0], point, {})
        known = {peak: _PEAK, total: _TOTAL, total.inputs[0]: _POWER}
        result = _after_mixing(context.evaluate(reductions, reductions.result, point, known), key)
        assert result is not None
        del context.supplied[scoring.result]
        self._logit, self._result = _guarded(logit, key), result

        self.shared = self._heads_alike(
            [context.load(w, (head, *P.axes_of(w.shape)[1:])) for w in (self.k, self.v)]
        )
        """How many consecutive heads have the same keys and values. It divides `heads`."""

        self._limits = {
            reason: limit
            for reason in _alternatives(_at_most(logit, -math.inf))
            if (limit := self._limit(~reason)) is not None
        }
        others = [x for x in _alternatives(_at_most(logit, _HIDING)) if x not in self._limits]
        self._hidden = _guarded(functools.reduce(Expr.__or__, others, E.FALSE), key)
        self.masked_alike = self._heads_alike([self._hidden, *self._limits])
        """How many consecutive heads have the same `key_range` and `is_hidden`."""

    def _at(self, x: Expr, point: Sequence[Expr], known: dict[Expr, Expr]) -> Expr:
        pairs = zip(self._point, point, strict=False)
        return E.transform(x, {name: at for name, at in pairs if not name.is_const} | known)

    def logit(self, point: P.Index, product: Expr, exists: Expr = E.TRUE) -> Expr:
        """What the softmax takes. Where the key does not `exist`, it is minus infinity."""
        logit = self._at(self._logit, point, {_PRODUCT: product, _EXISTS: exists})
        return E.select(exists, logit, -math.inf)

    def result(self, query: Expr, head: Expr, mixed: Expr, peak: Expr, total: Expr) -> Expr:
        """The second product's element, for `context.store((query, head, column), ...)`.

        `mixed` and `total` are sums under `peak`, which started at `LOWEST_PEAK`.
        """
        blind = total.eq(0)
        known = {_PEAK: E.select(blind, -math.inf, peak), _TOTAL: E.select(blind, math.nan, total)}
        y = self._at(self._result, (query, head), known | {_MIXED: mixed})
        return E.select(E.as_expr(self.keys) > 0, y, 0)

    def key_range(self, head: Expr, first: Expr, last: Expr) -> tuple[Expr, Expr]:
        """The start and stop of the keys that queries `first` to `last`, inclusive, may see.

        Outside it every logit is minus infinity, for each head that shares `head`'s keys. Both
        lie in `[0, keys]`, and the stop may come before the start.
        """
        start, stop, keys = E.ZERO, E.as_expr(self.keys), E.as_expr(self.keys)
        for is_stop, limit in self._limits.values():
            rises = E.terms_of(limit)[0].get(self._point[0], 0) > 0
            at = self._at(limit, (last if rises == is_stop else first, head), {})
            if is_stop:
                stop = E.minimum(stop, E.maximum(at, 0))
            else:
                start = E.maximum(start, E.minimum(at, keys))
        return start, stop

    @property
    def has_mask(self) -> bool:
        """Whether `is_hidden` can tell more than `key_range` does."""
        return self._hidden is not E.FALSE

    def is_hidden(self, point: P.Index, exists: Expr = E.TRUE) -> Expr:
        """Whether a mask hides the key. It may then be left out, but only if its query has a key
        in `key_range` that is not hidden: under a finite mask, a blind query weighs them all."""
        return self._at(self._hidden, point, {_EXISTS: exists}) | ~exists

    def _heads_alike(self, parts: Sequence[Expr]) -> int:
        count = 1
        for factor in _prime_factors(E.as_expr(self.heads)):
            if all(self._is_common(x, count * factor) for x in parts):
                count *= factor
        return count

    def _is_common(self, x: Expr, count: int) -> bool:
        """Whether `x` is the same for each run of `count` heads."""
        run = E.coordinate("run", E.as_expr(self.heads // count))
        member = E.coordinate("member", E.const(count))
        return count == 1 or not _uses(
            E.substitute(x, {self._point[1]: run * count + member}), member
        )

    def _limit(self, seen: Expr) -> tuple[bool, Expr] | None:
        """A comparison as a limit on the key: whether that is a stop or a start, and its place."""
        query, _, key = self._point
        test = seen.args[0] if seen.op == "not" else seen
        if test.op not in ("lt", "le") or not test.args[0].dtype.is_integer:
            return None
        left, right = (_as_index(x, query, key) for x in test.args)
        excess = left - right + int(test.op == "lt")  # The test is that it is at most zero.
        terms, constant = E.terms_of(excess if test is seen else 1 - excess)
        sign = terms.pop(key, 0)
        if abs(sign) != 1 or any(_uses(x, query, key) for x in terms if x is not query):
            return None
        rest = E.from_terms(terms, constant)
        if not self._is_common(rest, self.shared):
            return None
        return (True, 1 - rest) if sign > 0 else (False, rest)


def _uses(x: Expr, *names: Expr) -> bool:
    return not set(names).isdisjoint(E.variables(x))


def _prime_factors(extent: Expr) -> Iterator[int]:
    """Of the largest number that divides the extent at every size."""
    terms, constant = E.terms_of(extent)
    rest, factor = math.gcd(constant, *terms.values()), 2
    while rest > 1:
        factor = rest if factor * factor > rest else factor
        if rest % factor:
            factor += 1
        else:
            rest //= factor
            yield factor


def _guarded(x: Expr, key: Expr) -> Expr:
    """`x`, reading nothing for a key that does not exist."""

    def guard(part: Expr) -> Expr:
        if part.op != "load" or not _uses(part, key):
            return part
        return ir.load(part.attr, part.args[0], part.args[1] & _EXISTS, part.dtype)

    return E.transform(x, {}, guard)


def _after_mixing(weight: Expr, key: Expr) -> Expr | None:
    """The sum of `weight * value` over the keys, from that of `power * value`, if it follows."""
    if weight is _POWER:
        return _MIXED
    if weight.is_const:
        return weight if weight.value == 0 else None
    args: list[Expr | None] = list(weight.args)
    varying = [n for n, x in enumerate(weight.args) if _uses(x, key, _PRODUCT, _POWER)]
    if weight.op == "select":
        test, varying = weight.args[0], [1, 2]
        if test.op == "eq" and test.args[0] is test.args[1] and test.args[0] in weight.args[1:]:
            test = E.substitute(test, {_POWER: E.const(1, F32)})  # A row is NaN as a whole.
        args[0] = None if _uses(test, key, _PRODUCT, _POWER) else test
    elif (weight.op, varying) not in (("mul", [0]), ("mul", [1]), ("div", [0])):
        return None
    for n in varying:
        args[n] = _after_mixing(weight.args[n], key)
    parts = [x for x in args if x is not None]
    if len(parts) < len(args):
        return None
    return E.select(*parts) if weight.op == "select" else E.binary(weight.op, *parts)


def _at_most(logit: Expr, limit: float) -> Expr:
    """A condition, free of the product, under which the logit is at most a very low `limit`."""
    op, args = logit.op, logit.args
    if op == "select" and not _uses(args[0], _PRODUCT):
        test, a, b = args[0], _at_most(args[1], limit), _at_most(args[2], limit)
        if E.TRUE in (a, b):
            return test | b if a is E.TRUE else ~test | a
        return (test & a) | (~test & b)
    if op == "add":
        return _at_most(args[0], limit) | _at_most(args[1], limit)
    if not _uses(logit, _PRODUCT):
        return logit <= limit
    if op == "mul" and args[1].is_const and args[1].value > 0:
        return _at_most(args[0], limit / args[1].value)
    if op == "max":
        return _at_most(args[0], limit) & _at_most(args[1], limit)
    return E.FALSE


def _alternatives(condition: Expr) -> list[Expr]:
    """Conditions of which one holds exactly where this one does."""
    if condition.op == "or":
        return [x for part in condition.args for x in _alternatives(part)]
    if condition.op == "not" and condition.args[0].op == "and":
        return [x for part in condition.args[0].args for x in _alternatives(~part)]
    return [] if condition is E.FALSE else [condition]


def _as_index(x: Expr, *positions: Expr) -> Expr:
    """Integer arithmetic on positions as an index, which shows its terms. Positions never wrap."""
    if x.dtype is INDEX:
        return x
    if not _uses(x, *positions):
        return E.clamp(x.cast(INDEX), -_FAR, _FAR)
    if x.dtype.kind == "int" and x.dtype.bits >= 32:
        if x.op == "cast" and x.args[0].dtype.is_integer:
            return _as_index(x.args[0], *positions)
        if x.op in ("add", "sub", "mul"):
            return E.binary(x.op, *(_as_index(part, *positions) for part in x.args))
    return x.cast(INDEX)
