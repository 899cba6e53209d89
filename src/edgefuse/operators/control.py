"""Loops, branches, variables and run-time checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from edgefuse import limits
from edgefuse.dtypes import BOOL, I32, Array, dtype_of
from edgefuse.errors import InputError, ModelError
from edgefuse.expr import Dim, is_empty, larger
from edgefuse.graph import (
    Graph,
    NotInLoopError,
    Value,
    Variable,
    add_node,
    ancestors,
    constant,
    current_trace,
    detach,
)
from edgefuse.graph import primitives as P
from edgefuse.operators.elementwise import cast, full, maximum
from edgefuse.operators.movement import reshape, stack
from edgefuse.operators.reduction import reduce
from edgefuse.operators.sizes import is_known, sizes_of
from edgefuse.reference import fold

Results = tuple[Sequence[Value], Sequence[Value]]
Body = Callable[[Value, Sequence[Value]], Results]
"""From the int32 step number and the carried values: the next ones, and values to stack."""


def variable(name: str, initial: Array) -> Variable:
    """The tensor called `name` that is kept between runs. The first call makes it."""
    trace = current_trace()
    if name not in trace.variables:
        if trace.loop_depth:
            raise NotInLoopError
        entry = Value(initial.shape, dtype_of(initial.dtype), name)
        trace.variables[name] = Variable(name, initial, entry, entry)
        if trace.examples is not None:
            trace.examples[entry] = trace.state.get(name, initial)
    return trace.variables[name]


def check(failed: Value, message: str) -> None:
    """Makes the run raise InputError if any element of `failed` is true."""
    trace = current_trace()
    if is_empty(failed.shape) or (failed.is_constant and not fold(failed).any()):
        return
    if failed.is_constant and not trace.loop_depth:
        raise InputError(message)
    trace.messages.append(f'node "{trace.origin[0]}": {message}' if trace.origin else message)
    worst = reduce("max", cast(failed, I32), keepdims=False)
    code = (worst if isinstance(failed.size, int) else maximum(worst, 0)) * len(trace.messages)
    trace.status = code if trace.status is None else maximum(trace.status, code)


def _hidden_state() -> list[Value]:
    """What a body can change without returning it: the status, then each variable."""
    trace = current_trace()
    status = constant(0, I32) if trace.status is None else trace.status
    return [status, *(kept.value for kept in trace.variables.values())]


def _set_hidden_state(values: Sequence[Value]) -> None:
    trace = current_trace()
    trace.status = None if values[0].is_constant and not fold(values[0]) else values[0]
    for kept, value in zip(trace.variables.values(), values[1:], strict=True):
        kept.value = value


def _trace_apart(body: Callable[[], Results], hidden: Sequence[Value]) -> Results:
    """Traces code that may not run. The hidden state that it leaves follows its first results."""
    trace, outside = current_trace(), _hidden_state()
    _set_hidden_state(hidden)
    trace.loop_depth += 1
    try:
        carried, rows = body()
        return [*carried, *_hidden_state()], rows
    finally:
        trace.loop_depth -= 1
        _set_hidden_state(outside)


def _same(a: Value, b: Value) -> bool:
    scalars = a.is_constant and b.is_constant and a.size == 1
    return a is b or (scalars and fold(a).tobytes() == fold(b).tobytes())


def _alike(a: Sequence[Value], b: Sequence[Value]) -> bool:
    return [(x.dtype, x.shape) for x in a] == [(x.dtype, x.shape) for x in b]


def loop(
    body: Body, carried: Sequence[Value], *, count: Dim | None = None, conditional: bool = False
) -> Results:
    """Repeats `body` `count` times or, if `conditional`, while `carried[0]` is true, or both.

    Returns the last carried values, and the stacked ones. A loop whose shapes change from step to
    step, or that needs the host, is unrolled.
    """
    if conditional and (carried[0].dtype is not BOOL or carried[0].size != 1):
        raise ModelError(f"a loop's condition must be one bool, not {carried[0]}")
    count = None if count is None else larger(count, 0)
    try:
        return _device_loop(body, carried, count, conditional)
    except NotInLoopError:
        if current_trace().loop_depth:
            raise
    return unrolled_loop(body, carried, count=count, conditional=conditional)


def _device_loop(
    body: Body, first: Sequence[Value], count: Dim | None, conditional: bool
) -> Results:
    initial, shown = [*first, *_hidden_state()], len(first)
    moving = list(range(len(initial)))
    # Values that the body hands back unchanged are traced again as themselves, so that they fold.
    # Deeply nested loops go without: each level would double the time.
    while True:
        start, step = _now(), Value((), I32)
        current = [
            Value(x.shape, x.dtype, x.name) if n in moving else x for n, x in enumerate(initial)
        ]
        following, rows = _trace_apart(
            lambda step=step, current=current: body(step, current[:shown]),  # type: ignore[misc]
            current[shown:],
        )
        if not _alike(following, initial) or (rows and (conditional or count is None)):
            raise NotInLoopError
        changed = [n for n in moving if following[n] is not current[n] or (conditional and n == 0)]
        idle = set(moving) - set(changed)
        if all(n >= shown for n in idle) or current_trace().loop_depth > 1:
            break
        moving = changed
    passed = changed + [n for n in moving if n not in changed]
    own, given = [step, *(current[n] for n in passed)], [initial[n] for n in passed]
    outputs = _add_loop(
        own, [following[n] for n in changed], rows, given, start, count, conditional
    )
    for n, value in zip(changed, outputs, strict=False):
        initial[n] = value
    _set_hidden_state(initial[shown:])
    return initial[:shown], outputs[len(changed) :]


def _now() -> int:
    """A serial above that of every node so far."""
    return add_node(P.Primitive(), [], []).serial


def _add_loop(
    own: Sequence[Value],
    following: Sequence[Value],
    rows: Sequence[Value],
    given: Sequence[Value],
    start: int,
    count: Dim | None,
    conditional: bool,
) -> Sequence[Value]:
    """The outputs of a `Loop` whose body was traced since `start`, on the inputs `own`."""
    results = (*following, *rows)
    captured = _captured(results, own, start)
    op = P.Loop(detach(Graph((*own, *captured), results)), len(following), count, conditional)
    specs = [(x.shape, x.dtype) for x in given[: len(following)]]
    specs += [((0 if count is None else count, *row.shape), row.dtype) for row in rows]
    return add_node(op, [*given, *captured], specs).outputs


def _captured(results: Sequence[Value], own: Sequence[Value], start: int) -> list[Value]:
    """The tensors from outside that a body reads, constants apart."""

    class Outside:
        def __contains__(self, x: object) -> bool:
            assert isinstance(x, Value)
            return not x.is_constant and (x.node is None or x.node.serial < start)

    read = [*results, *(x for node in ancestors(results, stop=Outside()) for x in node.inputs)]
    inside = set(own)
    return [x for x in dict.fromkeys(read) if x in Outside() and x not in inside]


def unrolled_loop(
    body: Body, carried: Sequence[Any], *, count: Dim | None, conditional: bool
) -> Results:
    """`loop`, traced step by step. Only the body looks at what is carried beside the condition."""
    steps: list[Sequence[Value]] = []
    while (count is None or len(steps) < count) and (not conditional or sizes_of(carried[0])[0]):
        if len(steps) == limits.MAX_UNROLLED_STEPS:
            raise ModelError(
                "a loop whose shapes change or depend on data runs for over "
                f"{limits.MAX_UNROLLED_STEPS} steps, which is the limit"
            )
        carried, rows = body(constant(len(steps), I32), carried)
        steps.append(rows)
    if steps:
        return carried, [stack(column, 0) for column in zip(*steps, strict=True)]
    outside = _hidden_state()
    try:
        _, rows = body(constant(0, I32), carried)  # Only for the shapes of the empty stacks.
    finally:
        _set_hidden_state([*outside, *_hidden_state()[len(outside) :]])
    return carried, [full((0, *row.shape), 0, row.dtype) for row in rows]


def cond(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> Sequence[Value]:
    """The results of the branch that `condition` picks. The other branch does not run.

    Branches that agree in shape stay on the device, each as a loop of at most one step. For all
    others the condition is read between two stages.
    """
    if condition.size != 1:
        raise ModelError(f"a branch needs one condition, not shape {condition.shape}")
    taken = reshape(cast(condition, BOOL), ())
    if not is_known(taken):
        outside = _hidden_state()
        try:
            return _device_cond(taken, then, otherwise)
        except (NotInLoopError, ModelError):  # The branch not taken may not even fit these shapes.
            _set_hidden_state(outside)
    return then() if sizes_of(taken)[0] else otherwise()


def _device_cond(
    taken: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> Sequence[Value]:
    """Each branch is traced once, so that nested ones take no more than linear time."""
    start, hidden = _now(), _hidden_state()
    first, second = (
        _trace_apart(lambda branch=branch: (branch(), []), hidden)[0]  # type: ignore[misc]
        for branch in (then, otherwise)
    )
    if not _alike(first, second):
        raise NotInLoopError
    shown = len(first) - len(hidden)
    before = [*(full(y.shape, 0, y.dtype) for y in first[:shown]), *hidden]
    if not _alike(first, before):
        raise NotInLoopError
    values = list(before)
    for runs, results in ((taken, first), (~taken, second)):
        changed = [n for n, y in enumerate(results) if not _same(y, before[n])]
        carried = [runs, *(values[n] for n in changed)]
        own = [Value((), I32), *(Value(x.shape, x.dtype) for x in carried)]
        following = [own[1], *(results[n] for n in changed)]
        outputs = _add_loop(own, following, [], carried, start, 1, True)
        for n, value in zip(changed, outputs[1:], strict=True):
            values[n] = value
    _set_hidden_state(values[shown:])
    return values[:shown]
