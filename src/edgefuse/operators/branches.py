"""Branches. Both are compiled, each as a loop of at most one step, unless they differ in rank.

Branches that give the same shapes take their condition on the device. For others the condition is
a size, 0 or 1, and so is each loop's count. An extent of the result is then `select(size, a, b)`.
A branch that reads sizes from data becomes one loop for each stage.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, I32
from edgefuse.errors import InputError, ModelError, NeedsDataError
from edgefuse.expr import Dim, Expr, Size
from edgefuse.graph import Node, NotInLoopError, Value, add_node, ancestors, current_trace, emit
from edgefuse.graph import primitives as P
from edgefuse.operators.control import (
    Outside,
    add_loop,
    are_alike,
    hidden_state,
    set_hidden_state,
    trace_apart,
)
from edgefuse.operators.elementwise import cast, full
from edgefuse.operators.movement import reshape
from edgefuse.operators.sizes import is_known, sizes_of
from edgefuse.reference import fold

Branch = Callable[[], Sequence[Value]]

_DEEPEST = 4
"""Of branches on sizes. Each level that falls back on a guard traces those inside it again."""


def cond(condition: Value, then: Branch, otherwise: Branch) -> Sequence[Value]:
    """The results of the branch that `condition` picks. The other branch does not run."""
    if not E.agree(condition.size, 1):
        raise ModelError(f"a branch needs one condition, not shape {condition.shape}")
    trace, taken = current_trace(), reshape(cast(condition, BOOL), ())
    if not is_known(taken):
        with _attempt():
            return _on_device(taken, then, otherwise)
    (size,) = sizes_of(taken)
    if isinstance(size, Size) and trace.branch_depth < _DEEPEST:
        with _attempt():
            return _on_sizes(size, then, otherwise)
    return then() if size else otherwise()


@contextmanager
def _attempt() -> Iterator[None]:
    """Leaves the trace as it was if the branches cannot both be compiled. The one that is not
    taken may not even fit its inputs."""
    trace = current_trace()
    hidden, symbols, effects = hidden_state(), trace.symbols.saved(), len(trace.effects)
    readings = copy(trace.readings)
    with suppress(NotInLoopError, NeedsDataError, ModelError, InputError), _own_sizes():
        yield
        return
    set_hidden_state(hidden)
    trace.symbols.restore(symbols)
    trace.readings = readings
    del trace.effects[effects:]


@contextmanager
def _own_sizes() -> Iterator[None]:
    """What a branch has found out about sizes does not hold outside it."""
    trace = current_trace()
    sizes = dict(trace.sizes)
    try:
        yield
    finally:
        trace.sizes = sizes


def _traced(branch: Branch, hidden: Sequence[Value]) -> Sequence[Value]:
    return trace_apart(lambda: (branch(), []), hidden)[0]


def _changes(results: Sequence[Value], before: Sequence[Value]) -> list[int]:
    def is_same(a: Value, b: Value) -> bool:
        scalars = a.is_constant and b.is_constant and a.size == b.size == 1
        return a is b or (scalars and fold(a).tobytes() == fold(b).tobytes())

    return [n for n, y in enumerate(results) if not is_same(y, before[n])]


def _on_device(taken: Value, then: Branch, otherwise: Branch) -> Sequence[Value]:
    """Each branch is traced once, so that nested ones take no more than linear time."""
    outside, hidden = Outside(), hidden_state()
    first, second = _traced(then, hidden), _traced(otherwise, hidden)
    shown = len(first) - len(hidden)
    before = [*(full(y.shape, 0, y.dtype) for y in first[:shown]), *hidden]
    if not are_alike(first, before) or not _have_one_shape(first, second):
        raise NotInLoopError
    values = list(before)
    for runs, results in ((taken, first), (~taken, second)):
        changed = _changes(results, before)
        carried = [runs, *(values[n] for n in changed)]
        own = [Value((), I32), *(Value(x.shape, x.dtype) for x in carried)]
        following = [own[1], *(results[n] for n in changed)]
        outputs = add_loop(own, (following, []), carried, outside, 1, True)
        for n, value in zip(changed, outputs[1:], strict=True):
            values[n] = value
    set_hidden_state(values[shown:])
    return values[:shown]


def _always(condition: Expr) -> bool:
    """A false condition is not settled, because nothing here relies on its staying false."""
    symbols = current_trace().symbols
    return bool(E.evaluate_size(condition, symbols.values)) and symbols.settle(condition) is E.TRUE


def _have_one_rank(a: Sequence[Value], b: Sequence[Value]) -> bool:
    return [(x.dtype, x.ndim) for x in a] == [(y.dtype, y.ndim) for y in b]


def _have_one_shape(a: Sequence[Value], b: Sequence[Value]) -> bool:
    return _have_one_rank(a, b) and all(
        _always(E.as_expr(m).eq(n))
        for x, y in zip(a, b, strict=True)
        for m, n in zip(x.shape, y.shape, strict=True)
    )


@dataclass(frozen=True)
class _SizedBranch:
    condition: Expr
    results: Sequence[Value]
    readings: Sequence[Node]
    """Its `Bind` nodes, in order."""
    symbols: Sequence[Expr]
    """Those that it reads from data. They are zero when it does not run."""
    outside: Outside

    def when_idle(self, size: Dim) -> Expr:
        return E.substitute(E.as_expr(size), dict.fromkeys(self.symbols, E.ZERO))


def _on_sizes(taken: Size, then: Branch, otherwise: Branch) -> Sequence[Value]:
    hidden, expr = hidden_state(), taken.expr
    is_choice = expr.op == "select" and expr.args[1:] in ((E.ONE, E.ZERO), (E.ZERO, E.ONE))
    holds = expr.ne(0)
    if is_choice:
        holds = expr.args[0] if expr.args[1] is E.ONE else ~expr.args[0]
    first, second = _sized(holds, then, hidden), _sized(~holds, otherwise, hidden)
    shown = len(first.results) - len(hidden)
    if not _have_one_rank(first.results, second.results):
        raise NotInLoopError
    runs = (taken, first), (1 - taken, second)
    for count, branch in runs:
        _read_sizes(count, branch)
    before = []
    for a, b in zip(first.results[:shown], second.results, strict=False):
        extents = [_either(first, m, second, n) for m, n in zip(a.shape, b.shape, strict=True)]
        before.append(full(extents, 0, a.dtype))
    before += hidden
    values = list(before)
    for count, branch in runs:
        if not are_alike(branch.results[shown:], hidden):
            raise NotInLoopError
        changed = _changes(branch.results, before)
        changed = [n for n in changed if not E.is_empty(branch.results[n].shape)]
        results = [_with_shape(branch.results[n], before[n].shape) for n in changed]
        outputs = _step(count, branch, results, [values[n] for n in changed])
        for n, value in zip(changed, outputs, strict=True):
            values[n] = value
    set_hidden_state(values[shown:])
    return values[:shown]


def _sized(condition: Expr, branch: Branch, hidden: Sequence[Value]) -> _SizedBranch:
    trace, outside = current_trace(), Outside()
    effects, known = len(trace.effects), len(trace.symbols.from_data)
    trace.branch_depth += 1
    try:
        with _own_sizes(), trace.symbols.provided(condition):
            results = _traced(branch, hidden)
    finally:
        trace.branch_depth -= 1
    readings, trace.effects[effects:] = trace.effects[effects:], []
    return _SizedBranch(condition, results, readings, trace.symbols.from_data[known:], outside)


def _either(first: _SizedBranch, a: Dim, second: _SizedBranch, b: Dim) -> Dim:
    """An extent that is `a` where the first branch runs, and `b` where the second does."""
    for branch, own, other in ((first, a, b), (second, b, a)):
        if _always(branch.condition | branch.when_idle(own).eq(other)):
            return own
    return current_trace().symbols.size(E.select(first.condition, a, b))


def _with_shape(x: Value, shape: E.Shape) -> Value:
    """`x` under other expressions for its extents, which are equal wherever it is computed."""
    if E.same_shape(x.shape, shape):
        return x
    return emit(P.Slice((0,) * x.ndim, (1,) * x.ndim), [x], shape, x.dtype)


def _step(
    count: Dim, branch: _SizedBranch, after: Sequence[Value], before: Sequence[Value]
) -> Sequence[Value]:
    """The branch's tensors `after` if `count` is 1, and else `before`."""
    own = [Value((), I32), *(Value(x.shape, x.dtype) for x in before)]
    return add_loop(own, (after, []), before, branch.outside, count, False) if after else ()


def _read_sizes(count: Dim, branch: _SizedBranch) -> None:
    """Adds the branch's readings to the trace, each after a loop that computes what it reads."""
    outside, sources = branch.outside, [reading.inputs[0] for reading in branch.readings]
    waiting = ancestors([*branch.results, *sources], stop=outside)
    _require_extents(waiting)
    for reading, source in zip(branch.readings, sources, strict=True):
        part = dict.fromkeys(ancestors([source], stop=outside))
        waiting = [node for node in waiting if node not in part]
        needed = {*branch.results, *sources, *(x for node in waiting for x in node.inputs)}
        made = [y for node in part for y in node.outputs if y in needed and not y.is_constant]
        after = made if source in made else [*made, source]
        outputs = _step(count, branch, after, [full(y.shape, 0, y.dtype) for y in after])
        read = outputs[after.index(source)]
        current_trace().effects.append(add_node(reading.op, [read], [], reading.origin))
        outside.replaced.update(zip(made, outputs, strict=False))


def _require_extents(nodes: Sequence[Node]) -> None:
    """A branch's tensors get memory whether or not it runs, so no extent may ever be negative."""
    for node in nodes:
        if not all(E.at_most(0, size) for y in node.outputs for size in y.shape):
            raise NotInLoopError
        if isinstance(node.op, P.Loop):
            _require_extents(node.op.body.nodes)
