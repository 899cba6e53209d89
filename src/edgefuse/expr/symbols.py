"""The symbols of one trace, and the guards that make any use of them correct.

While a model is traced, each symbol has a value: a sample's, or else a guess. Code asks about
sizes in one of three ways, and each records a guard, which a run's sizes must pass.

- `decide` answers for the present values. It is for choices that change the graph.
- `assume` is for what a model requires. It moves the guesses until the condition holds.
- `settle` answers only if the answer seems to be the same at all sizes. Otherwise the choice stays
  in the expression, as a `min`, `max` or `select`.

Once a trace has ended its symbols are sealed, and the compiler can add no guard: two extents are
then equal only if they are known to be, and any other comparison must follow from what is known.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import reduce

from edgefuse.errors import NeedsDataError
from edgefuse.expr import index, probing, scalar
from edgefuse.expr.evaluate import evaluate_size
from edgefuse.expr.node import FALSE, ONE, TRUE, Expr, const, postorder, remembered, substitute, var
from edgefuse.expr.probing import Point, symbols_in
from edgefuse.expr.size import Dim, Size

LARGEST_SYMBOL = (1 << 31) - 1
_MOST_PARTS = 2000
_DEEPEST = 100


def symbol(key: str) -> Expr:
    """The variable that holds whatever value is observed under `key`."""
    return var(key, bounds=(-math.inf, math.inf))


def is_symbol(x: Expr) -> bool:
    """Whether `x` is one of the variables that extents are made of."""
    return x.op == "var" and x.attr[0][0] == "s" and x.attr[0][1:].isdigit()


def guards_hold(guards: Iterable[Expr], values: dict[Expr, int]) -> bool:
    return all(evaluate_size(guard, values) for guard in guards)


@dataclass
class Findings:
    """What one trace of a model has found out, and the next can use from its start."""

    numbers: dict[str, int] = field(default_factory=dict)
    """Of each key's symbol, so that it has one name in all traces."""
    guesses: dict[str, int] = field(default_factory=dict)
    solved: dict[Expr, Expr] = field(default_factory=dict)
    """Symbols that the model ties to others, or to a constant."""
    least: dict[str, int] = field(default_factory=dict)
    """For some keys, the value below which the model accepts none."""
    facts: list[Expr] = field(default_factory=list)
    loose: set[Expr] = field(default_factory=set)
    """Symbols that may be 1 where they broadcast against another extent."""


@dataclass
class Symbols:
    findings: Findings = field(default_factory=Findings)
    values: dict[Expr, int] = field(default_factory=dict)
    """Of the symbols, and of whatever has been computed from them."""
    guards: dict[Expr, None] = field(default_factory=dict)
    sources: dict[Expr, str] = field(default_factory=dict)
    """For each symbol in use, the key that gives its value."""
    extents: dict[str, Expr] = field(default_factory=dict)
    """What stands for each key."""
    guessed: list[Expr] = field(default_factory=list)
    from_data: list[Expr] = field(default_factory=list)
    decisions: list[Expr] = field(default_factory=list)
    """The guards that came from `decide`: the model may have wanted the other answer."""
    pinned: set[Expr] = field(default_factory=set)
    """The guards that fix a guess, because the trace needed a plain integer."""
    meetings: list[tuple[Expr, Expr]] = field(default_factory=list)
    """Extents that met in a broadcast, and were taken to be equal."""
    stretched: set[Expr] = field(default_factory=set)
    """Extents that met in a broadcast, and may be 1 there."""
    is_sealed: bool = False
    _point: dict[Expr, int] = field(default_factory=dict)
    _equal: set[tuple[Expr, ...]] = field(default_factory=set)
    _answers: dict[Expr, Expr] = field(default_factory=dict)
    _joined: dict[Expr, frozenset[Expr]] = field(default_factory=dict)

    @property
    def observed(self) -> dict[str, int]:
        return {key: evaluate_size(x, self.values) for key, x in self.extents.items()}

    def tie(self, key: str, size: Dim) -> Dim:
        """Makes `size` stand for `key`."""
        self.extents[key] = scalar.as_expr(size)
        self.guards[symbol(key).eq(size)] = None
        return size

    def declare(
        self,
        key: str,
        value: int,
        *,
        low: int = 0,
        high: int = LARGEST_SYMBOL,
        is_guess: bool = False,
        is_data: bool = False,
    ) -> Dim:
        """A symbol for `key`, or what an earlier trace has found it to equal."""
        low = self.findings.least.get(key, low)
        if is_guess:
            value = min(max(self.findings.guesses.get(key, value), low), high)
        if not low <= value <= high or low == high:
            return self.tie(key, value)
        numbers = self.findings.numbers
        name = var(f"s{numbers.setdefault(key, len(numbers))}", bounds=(low, high))
        solution = self.findings.solved.get(name)
        if solution is not None and (not is_data or symbols_in(solution) <= self.sources.keys()):
            return self.tie(key, solution.attr if solution.is_const else Size(solution, self))
        self.findings.solved.pop(name, None)
        if is_guess:
            self.guessed.append(name)
        if is_data:
            self.from_data.append(name)
        self.sources[name], self.extents[key] = key, name
        self._point[name] = self.values[name] = value
        self.guards[(symbol(key) >= low) & (symbol(key) <= high)] = None
        return Size(name, self)

    def size(self, x: Expr) -> Dim:
        """`x` as an extent. One that has grown too intricate is fixed at its present value."""
        if x.is_const:
            return int(x.attr)
        return self.fix(x) if _is_intricate(x) and not self.is_sealed else Size(x, self)

    def is_guess(self, x: Expr) -> bool:
        return not symbols_in(x).isdisjoint(self.guessed)

    def knows(self, condition: Expr) -> bool:
        """Whether `condition` holds at all the sizes that the guards allow."""
        if condition is TRUE or condition in self.guards:
            return True
        return condition.op == "eq" and self.are_equal(*condition.args)

    def are_equal(self, a: Expr, b: Expr) -> bool:
        return a is b or (a, b) in self._equal

    def decide(self, condition: Expr) -> bool:
        if self.knows(condition) or self.knows(~condition):
            return self.knows(condition)
        assert not self.is_sealed, f"the compiler cannot depend on {condition}"
        holds = self._holds(condition)
        guard = condition if holds else ~condition
        self._record(guard)
        self.decisions.append(guard)
        return holds

    def fix(self, x: Expr) -> int:
        """The present value of `x`, which it must then keep."""
        value = evaluate_size(x, self.values)
        if self.is_sealed:
            self.decide(x.eq(value))
        elif self.settle(x.eq(value)) is not TRUE:
            unknown = symbols_in(self.reduced(x)).intersection(self.guessed)
            if not unknown.isdisjoint(self.from_data):
                raise NeedsDataError
            if unknown:
                self.pinned.add(x.eq(value))
            self._record(x.eq(value))
        return value

    def assume(self, condition: Expr, *, least: int = 0) -> bool:
        """Whether `condition` holds, or can be made to with no guess below `least`."""
        if self.is_sealed or condition.is_const or condition in self.guards:
            return self.knows(condition)
        if not self._holds(condition):
            wanted, facts = self.reduced(condition), self.constraints()
            points = (
                probing.point_where(wanted, facts, self._point, self.free, n)
                for n in range(1, least - 1, -1)
            )
            if (point := next(filter(None, points), None)) is None:
                return False
            self.move(point)
        self._record(condition)
        return True

    def settle(self, condition: Expr) -> Expr:
        """TRUE or FALSE if that seems to be the answer at every size, and else `condition`."""
        if condition.is_const or self.knows(condition) or self.knows(~condition):
            return TRUE if self.knows(condition) else FALSE
        if self.is_sealed:
            return condition
        if condition not in self._answers:
            self._answers[condition] = condition
            if self._seems_settled(condition):
                self._answers[condition] = TRUE if self._holds(condition) else FALSE
                self._record(condition if self._holds(condition) else ~condition)
        return self._answers[condition]

    def saved(self) -> Symbols:
        """A copy for `restore`."""
        other = Symbols(**{name: copy(part) for name, part in vars(self).items()})
        other.findings = replace(self.findings, solved=dict(self.findings.solved))
        return other

    def restore(self, saved: Symbols) -> None:
        vars(self).update(vars(saved.saved()))

    @contextmanager
    def provided(self, condition: Expr) -> Iterator[None]:
        """For code that runs only where `condition` holds: its guards apply only there.

        The compiler cannot rely on such guards. NeedsDataError therefore says that the code fixes
        an extent, which a template may need as a plain integer or a broadcast may take for 1.
        """
        outer, held = self.saved(), self._holds(condition)
        self.assume(condition)
        inside = self._point
        self.restore(outer)
        self.move(inside)
        yield
        added = [guard for guard in self.guards if guard not in outer.guards]
        is_pinned = self.pinned != outer.pinned
        self.guards, self.decisions, self.findings = outer.guards, outer.decisions, outer.findings
        self._answers, self._joined, self._equal = outer._answers, outer._joined, outer._equal
        if not held:  # What the code would have read is then zero.
            unread = {name: 0 for name in self._point if name not in self.guessed and name.lo <= 0}
            self.move({**self._point, **unread, **outer._point})
        for guard in added:
            is_range = not symbols_in(guard) <= self.sources.keys() and guard.op != "eq"
            self.guards[guard if is_range else ~condition | guard] = None
        fixed = [x for x in added if _fixes_an_extent(x) and symbols_in(x) <= self.sources.keys()]
        if is_pinned or any(self.settle(guard) is not TRUE for guard in fixed):
            raise NeedsDataError

    def could_settle_more(self) -> bool:
        """Whether a choice that was left open has since been ruled on by a guard."""
        return any(a is b and self._seems_settled(a) for a, b in self._answers.items())

    def conclusions(self, ones: set[Expr]) -> Findings:
        """What the next trace can start from. A pinned guess among `ones` becomes 1."""
        units = {x: ONE for guard in self.pinned for x in symbols_in(self.reduced(guard)) & ones}
        solved = {x: substitute(y, units) for x, y in self.findings.solved.items()} | units
        kept = self.constraints(guard for guard in self.guards if guard not in self.pinned)
        facts = [substitute(fact, solved) for fact in dict.fromkeys((*self.findings.facts, *kept))]
        facts = [part for fact in facts for part in _consequences(fact)]
        least, renamed = dict(self.findings.least), {}
        for name, key in self.sources.items():
            if name.lo < (low := probing.least_value(name, facts)) < name.hi:
                least[key], renamed[name] = low, var(name.attr[0], bounds=(low, name.hi))
        return replace(
            self.findings,
            guesses=self.observed,
            solved={name: substitute(x, renamed) for name, x in solved.items()},
            least=least,
            facts=[substitute(fact, renamed) for fact in facts],
            loose={renamed.get(name, name) for name in self.findings.loose},
        )

    def other_guesses(self, tried: set[Expr]) -> dict[str, int] | None:
        """Values at which the last decision that is not yet in `tried` goes the other way."""
        guards = list(self.guards)
        for guard in reversed(self.decisions):
            if guard not in tried:
                tried |= {guard, ~guard}
                earlier = self.constraints(guards[: guards.index(guard)])
                least = int(any(name.hi > 1 for name in symbols_in(guard)))
                wanted = self.reduced(~guard)
                if point := probing.point_where(wanted, earlier, self._point, self.free, least):
                    self.move(point)
                    return self.observed
        return None

    def broadcast(self, a: Expr, b: Expr) -> Expr | None:
        """The extent where `a` and `b` meet. None if they cannot."""
        if self.are_equal(a, b):
            return min(a, b, key=_parts)
        for unit, other in ((a, b), (b, a)):
            if unit.hi <= 1 < other.hi and self.assume(unit.eq(1)):
                self.stretched.add(unit)
                return other
        loose = {*self.findings.loose, *self.from_data}
        is_loose = any(x in self._joined or not loose.isdisjoint(symbols_in(x)) for x in (a, b))
        if is_loose and self.settle(a.eq(b)) is TRUE:
            return min(a, b, key=_parts)
        if not is_loose and self.assume(a.eq(b), least=1):
            self.meetings.append((a, b))
            return min(a, b, key=_parts)
        parts = self._joined.get(a, frozenset([a])) | self._joined.get(b, frozenset([b]))
        joined = next((x for x, known in self._joined.items() if known == parts), None)
        if joined is None:
            if not self.assume(a.eq(b) | a.eq(1) | b.eq(1)):
                return None
            joined = a if a.is_const else b if b.is_const else scalar.select(a.eq(1), b, a)
            if not joined.is_const:
                self._joined[joined] = parts
        self.stretched |= {a, b}
        return joined

    @property
    def free(self) -> list[Expr]:
        """The guesses that can move."""
        return [name for name in self.guessed if name not in self.findings.solved]

    @property
    def point(self) -> Point:
        return self._point

    def reduced(self, x: Expr) -> Expr:
        """`x` without the symbols that have been solved."""
        solved = self.findings.solved
        return x if symbols_in(x).isdisjoint(solved) else substitute(x, solved)

    def constraints(self, guards: Iterable[Expr] | None = None) -> list[Expr]:
        """The guards, in terms of the symbols that are not solved."""
        guards = self.guards if guards is None else guards
        return [self.reduced(x) for x in guards if symbols_in(x) <= self.sources.keys()]

    def move(self, point: Point) -> None:
        """Gives the symbols other values."""
        solved = self.findings.solved
        self._point = {
            name: evaluate_size(solved.get(name, name), dict(point)) for name in self.sources
        }
        self.values.clear()
        self.values.update(self._point)

    def _holds(self, condition: Expr) -> bool:
        return bool(evaluate_size(condition, self.values))

    def _record(self, guard: Expr) -> None:
        self.guards[guard] = None
        if guard.op == "eq" and guard.args[0].dtype.kind == "index":
            self._equal |= {guard.args, guard.args[::-1]}
            if guard not in self.pinned:
                self._solve(self.reduced(guard.args[0] - guard.args[1]))

    def _seems_settled(self, condition: Expr) -> bool:
        kept = [guard for guard in self.guards if guard not in self.pinned]
        facts = [part for fact in self.constraints(kept) for part in _consequences(fact)]
        facts += self.findings.facts
        answer = condition if self._holds(condition) else ~condition
        if answer.op == "not" and condition.op == "eq":
            # Two sides that cross are equal somewhere, though perhaps at no size that is tried.
            a, b = condition.args
            answer = a < b if self._holds(a < b) else b < a
        return probing.seems_certain(self.reduced(answer), facts)

    def _solve(self, gap: Expr) -> None:
        """Notes the value of one symbol, if that follows from `gap` being zero."""
        terms, constant = index.terms_of(_without_common_factors(gap))

        def stage(name: Expr) -> int:
            return self.from_data.index(name) if name in self.from_data else -1

        for name in reversed(self.sources):
            k = terms.get(name)
            if k is None or any(n % k for n in (*terms.values(), constant)):
                continue
            others = {atom: -n // k for atom, n in terms.items() if atom is not name}
            rest = index.from_terms(others, -constant // k)
            needed = symbols_in(rest)
            is_early = all(stage(x) <= stage(name) for x in needed)
            holds = evaluate_size(rest, self.values) == self._point[name]
            if holds and is_early and name not in needed and rest.lo >= name.lo:
                solved = self.findings.solved
                solved.update({x: substitute(y, {name: rest}) for x, y in solved.items()})
                solved[name] = rest
                return


def _fixes_an_extent(guard: Expr) -> bool:
    return guard.op == "eq" and any(side.is_const and side.attr for side in guard.args)


def _without_common_factors(x: Expr) -> Expr:
    terms, constant = index.terms_of(x)
    if constant or len(terms) < 2:
        return x
    factors = [Counter(atom.args if atom.op == "product" else [atom]) for atom in terms]
    common = reduce(Counter.__and__, factors)
    pairs = zip(factors, terms.values(), strict=True)
    return sum([math.prod((own - common).elements(), start=const(k)) for own, k in pairs], const(0))


@remembered
def _consequences(fact: Expr) -> tuple[Expr, ...]:
    """A fact about volumes, as facts about fewer extents."""
    if fact.op not in ("eq", "lt") or fact.args[0].dtype.kind != "index":
        return (fact,)
    gap = fact.args[1] - fact.args[0]
    if fact.op == "eq":
        return (_without_common_factors(gap).eq(0),)
    terms, constant = index.terms_of(gap)
    if constant or len(terms) != 1 or next(iter(terms)).op != "product":
        return (fact,)
    return (fact, *(factor.ne(0) for factor in next(iter(terms)).args))


@remembered
def _parts(x: Expr) -> int:
    parts: dict[Expr, int] = {}
    for node in postorder([x]):
        parts[node] = 1 + sum([parts[arg] for arg in node.args])
    return 0 if x.is_const else parts[x]


@remembered
def _is_intricate(x: Expr) -> bool:
    """These bounds on an extent bound the time and the stack of all that handles it."""
    depths: dict[Expr, int] = {}
    for node in postorder([x]):
        depths[node] = 1 + max([depths[arg] for arg in node.args], default=0)
    return depths[x] > _DEEPEST or _parts(x) > _MOST_PARTS
