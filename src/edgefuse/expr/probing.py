"""Questions about conditions on symbols, answered by trying many values at once.

An answer only steers a trace. Whatever the trace then relies on is still recorded as a guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.expr.evaluate import evaluate
from edgefuse.expr.node import Expr, postorder, remembered, variables

Point = Mapping[Expr, int]
"""A value for each symbol."""

_PROBES = (0, 1, 2, 3, 4, 5, 7, 12, 31, 64, 97, 250, 1024, 4099, 100_003)
_LARGEST_PROBE = 1 << 22
_MOST_PROBES = 4096
_MOST_MOVED = 8
_CANDIDATES = np.concatenate([np.arange(4096), np.arange(4096, 1 << 17, 32)])


@remembered
def symbols_in(x: Expr) -> frozenset[Expr]:
    return frozenset(variables(x))


def _all_hold(conditions: Iterable[Expr], values: Mapping[Expr, Array | int], count: int) -> Array:
    result = np.ones(count, bool)
    for condition in conditions:
        result &= evaluate(condition, values)
    return result


def _thresholds(conditions: Iterable[Expr]) -> set[int]:
    """The constants in `conditions`, and their neighbours: that is where answers change."""
    numbers = {
        abs(x.attr[1] if x.op == "sum" else x.attr)
        for x in postorder(conditions)
        if x.op == "sum" or (x.is_const and x.dtype.is_integer)
    }
    return {n + step for n in numbers for step in (-1, 0, 1) if n < _LARGEST_PROBE}


def _probes(condition: Expr) -> dict[Expr, Array]:
    names, numbers = variables(condition), {*_PROBES, *_thresholds([condition])}
    if len(names) == 1:  # A product of several such numbers would overflow.
        numbers.add(_LARGEST_PROBE)
    numbers |= {-n for n in numbers}
    edges = [{name.lo, name.lo + 1} if name.lo > 0 else set() for name in names]
    columns = [
        sorted(n for n in numbers | edge if name.lo <= n <= name.hi)
        for name, edge in zip(names, edges, strict=True)
    ]
    if math.prod(map(len, columns)) <= _MOST_PROBES:
        return {x: grid.ravel() for x, grid in zip(names, np.meshgrid(*columns), strict=True)}
    chooser, probes = np.random.default_rng(0), {}
    for n, (name, column) in enumerate(zip(names, columns, strict=True)):
        # Chance alone would never make a sum of many counts 0 or 1.
        nearest = np.resize(sorted(column, key=abs), 3)
        small = np.full((len(names), 3), nearest[0])
        small[n] = nearest
        probes[name] = np.concatenate([chooser.choice(column, _MOST_PROBES), small.ravel()])
    return probes


def seems_certain(condition: Expr, facts: Iterable[Expr]) -> bool:
    """Whether `condition` held at every size that was tried and that `facts` allow."""
    probes = _probes(condition)
    if not probes:
        return bool(condition.attr)
    holds = evaluate(condition, probes)
    relevant = [fact for fact in facts if symbols_in(fact) <= probes.keys()]
    allowed = _all_hold(relevant, probes, len(holds))
    filled = np.all([column != 0 for column in probes.values()], axis=0)
    if not holds[filled].all():
        # An empty tensor fits almost anything, so it alone does not show that a size is in use.
        allowed &= filled
    return bool(allowed.any() and holds[allowed].all())


def suitable_values(
    moving: Sequence[Expr], conditions: Sequence[Expr], point: Point, extra: Iterable[int] = ()
) -> Array:
    """Values at which all `conditions` hold, if each of `moving` takes that one value."""
    relevant = [c for c in conditions if not symbols_in(c).isdisjoint(moving)]
    near = np.arange(-64, 65) + point[moving[0]]
    given = np.array([n for n in extra if abs(n) < 1 << 31], np.int64)
    values = np.unique(np.concatenate([_CANDIDATES, near, given]))
    values = values[(values >= max(x.lo for x in moving)) & (values <= min(x.hi for x in moving))]
    holds = _all_hold(relevant, {**point, **dict.fromkeys(moving, values)}, len(values))
    return np.extract(holds, values)


def least_value(name: Expr, facts: Iterable[Expr]) -> int:
    """A lower bound of `name`, from the facts that are about it alone."""
    values = np.concatenate([[name.lo], -_CANDIDATES[:0:-1], _CANDIDATES])
    values = values[values >= name.lo]
    own = [fact for fact in facts if symbols_in(fact) == {name}]
    first = _all_hold(own, {name: values}, len(values)).argmax()
    return int(values[first - 1] + 1 if first else name.lo)


def point_where(
    condition: Expr, facts: Sequence[Expr], point: Point, free: Sequence[Expr], least: int
) -> Point | None:
    """A point where `condition` holds beside `facts`. It differs from `point` only in `free`."""
    names = [name for name in reversed(free) if name in symbols_in(condition)]
    trials = [([name], point) for name in names[:_MOST_MOVED]]
    if len(names) > 1:
        units = {**point, **dict.fromkeys(names, 1)}
        trials += [(names, point), *(([name], units) for name in names[:_MOST_MOVED])]
    for moving, start in trials:
        exact = _crossings(condition, moving[0], start)
        values = suitable_values(moving, [condition, *facts], start, exact)
        values = values[values >= least]
        if len(values):
            # At either end of the range, extents are 0 or 1 by accident.
            found = {**start, **dict.fromkeys(moving, int(values[len(values) // 2]))}
            if start is point or _all_hold(facts, found, 1).all():
                return found
    return None


def _crossings(condition: Expr, name: Expr, point: Point) -> list[int]:
    """Where the two sides of a comparison meet, if they are linear in `name`."""
    if condition.op not in ("eq", "lt") or condition.args[0].dtype.kind != "index":
        return []
    gap = condition.args[0] - condition.args[1]
    start, following = (int(evaluate(gap, {**point, name: n})) for n in (0, 1))
    return [] if start == following else [start // (start - following) + n for n in (-1, 0, 1)]
