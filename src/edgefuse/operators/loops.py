"""Loops. One runs on the device if its tensors keep their shapes, and is otherwise unrolled.

Two common loops change shapes only on the face of it, and stay on the device too:

    for i in range(n):
        row = x[i : i + 1]              # `sliding_slice`: a gather whose extent is always 1
        rows = concat([rows, f(row)])   # `Growth`: the pieces are stacked, and joined at the end
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from edgefuse import expr as E
from edgefuse import limits
from edgefuse.dtypes import BOOL, I32, I64, INDEX
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import NotInLoopError, Value, ancestors, constant, current_trace
from edgefuse.operators.control import (
    Outside,
    Results,
    add_loop,
    are_alike,
    hidden_state,
    raise_status,
    set_hidden_state,
    trace_apart,
)
from edgefuse.operators.elementwise import cast, equal, full, iota
from edgefuse.operators.indexing import take
from edgefuse.operators.movement import (
    axis_of,
    concat,
    flip,
    move_axis,
    narrow,
    reshape,
    stack,
    with_axis,
)
from edgefuse.operators.shape_arithmetic import as_size, elements_of
from edgefuse.operators.sizes import read_extent, sizes_of

Body = Callable[[Value, Sequence[Value]], Results]
"""From the int32 step number and the carried values: the next ones, and values to stack."""

_CLIPPED = int(I32.highest)
"""The status after a `sliding_slice` has left its axis. It is above that of every check."""
_SPARE_BYTES = 16 << 20
"""A loop that may stop early gets room for the rows of all its steps, if that takes no more."""


@dataclass(frozen=True)
class Growth:
    """Says that a body does nothing with a carried tensor but concatenate a piece to it."""

    axis: int
    at_front: bool = False

    def join(self, first: Sequence[Value], pieces: Value) -> Value:
        """`first`, joined with the stacked `pieces` of all steps."""
        axis = axis_of(self.axis, pieces.ndim - 1)
        rows = move_axis(flip(pieces, [0]) if self.at_front else pieces, 0, axis)
        shape = with_axis(pieces.shape[1:], axis, pieces.shape[0] * pieces.shape[1 + axis])
        # Exporters start a growing tensor as an empty one, whose other extents mean nothing.
        parts = [x for x in (*first, reshape(rows, shape)) if not E.is_empty(x.shape)]
        parts = parts or [*first[:1]] or [reshape(rows, shape)]
        return concat(parts[::-1] if self.at_front else parts, axis)


def loop(
    body: Body,
    carried: Sequence[Value],
    *,
    count: Dim | None = None,
    conditional: bool = False,
    growing: Mapping[int, Growth] | None = None,
) -> Results:
    """Repeats `body` `count` times or, if `conditional`, while `carried[0]` is true, or both.

    Returns the last carried values, and the stacked ones. `growing` is by position in `carried`.
    """
    try:
        return device_loop(body, carried, count=count, conditional=conditional, growing=growing)
    except NotInLoopError:
        if not current_trace().can_read_sizes:
            raise
    return unrolled_loop(body, carried, count=count, conditional=conditional)


def device_loop(
    body: Body,
    carried: Sequence[Value],
    *,
    count: Dim | None = None,
    conditional: bool = False,
    growing: Mapping[int, Growth] | None = None,
) -> Results:
    """`loop`, which raises NotInLoopError where that would unroll."""
    if conditional and (carried[0].dtype is not BOOL or not E.agree(carried[0].size, 1)):
        raise ModelError(f"a loop's condition must be one bool, not {carried[0]}")
    trace, before = current_trace(), hidden_state()
    run = partial(_stacking, count=None if count is None else E.larger(count, 0))
    unproven = trace.unproven_slices
    try:
        results = _growing(partial(run, conditional=conditional), body, carried, growing or {})
        if trace.unproven_slices > unproven and not trace.steps:
            _require_whole_slices()
    except NotInLoopError:
        set_hidden_state(before)
        raise
    return results


def _require_whole_slices() -> None:
    """A guard. A run that fails it gets another program, in which the loop is unrolled."""
    if not E.agree(read_extent(cast(hidden_state()[0] >= _CLIPPED, I32), 1), 0):
        raise NotInLoopError


def _growing(
    run: Callable[[Body, Sequence[Value]], Results],
    body: Body,
    first: Sequence[Value],
    growing: Mapping[int, Growth],
) -> Results:
    """The body gets each growing tensor empty, so that it gives back just the step's piece."""
    steady = [n for n in range(len(first)) if n not in growing]

    def step(number: Value, carried: Sequence[Value]) -> Results:
        values = dict(zip(steady, carried, strict=True))
        for n, growth in growing.items():
            x = first[n]
            values[n] = full(with_axis(x.shape, axis_of(growth.axis, x.ndim), 0), 0, x.dtype)
        following, rows = body(number, [values[n] for n in range(len(first))])
        if len(following) != len(first):
            raise NotInLoopError
        return [following[n] for n in steady], [*(following[n] for n in growing), *rows]

    last, stacks = run(step, [first[n] for n in steady])
    values = dict(zip(steady, last, strict=True))
    for (n, growth), pieces in zip(growing.items(), stacks, strict=False):
        values[n] = growth.join([first[n]], pieces)
    return [values[n] for n in range(len(first))], stacks[len(growing) :]


def _stacking(body: Body, first: Sequence[Value], count: Dim | None, conditional: bool) -> Results:
    """A loop that stops on its data counts its steps, because they are the length of its stacks."""
    if not conditional:
        return _repeat(body, first, count, False)
    has_rows = has_room = False

    def counting(number: Value, carried: Sequence[Value]) -> Results:
        nonlocal has_rows, has_room
        following, rows = body(number, carried[:-1])
        most = None if count is None else count * sum(row.nbytes for row in rows)
        has_rows, has_room = bool(rows), most is not None and E.as_expr(most).hi <= _SPARE_BYTES
        return [*following, number + 1 if rows else carried[-1]], rows if has_room else []

    before = hidden_state()
    (*last, done), stacks = _repeat(counting, [*first, constant(0, I32)], count, True)
    if not has_rows:
        return last, []
    length = read_extent(done, E.LARGEST_SYMBOL if count is None else count)
    if has_room:
        return last, [narrow(rows, 0, 0, length) for rows in stacks]
    set_hidden_state([hidden_state()[0], *before[1:]])
    return _repeat(body, first, length, False)


def _repeat(body: Body, first: Sequence[Value], count: Dim | None, conditional: bool) -> Results:
    trace, initial, shown = current_trace(), [*first, *hidden_state()], len(first)
    moving = list(range(len(initial)))
    # Values that the body hands back unchanged are traced again as themselves, so that they fold.
    # Deeply nested loops go without: each level would double the time.
    while True:
        outside, step, unproven = Outside(), Value((), I32), trace.unproven_slices
        current = [
            Value(x.shape, x.dtype, x.name) if n in moving else x for n, x in enumerate(initial)
        ]
        trace.steps[step] = count
        try:
            carried, rows = trace_apart(partial(body, step, current[:shown]), current[shown:])
        finally:
            del trace.steps[step]
        following = list(carried)
        if not are_alike(following, initial):
            raise NotInLoopError
        if conditional and trace.unproven_slices > unproven:
            following[0] &= following[shown] < _CLIPPED  # On wrong data it might never end.
        changed = [n for n in moving if following[n] is not current[n] or (conditional and n == 0)]
        idle = [n for n in moving if n not in changed]
        read = {x for node in ancestors([*carried, *rows], stop=outside) for x in node.inputs}
        if read.isdisjoint(current[n] for n in idle if n < shown) or trace.loop_depth > 1:
            break
        moving = changed
    passed = changed + idle
    own, given = [step, *(current[n] for n in passed)], [initial[n] for n in passed]
    results = [following[n] for n in changed], rows
    outputs = add_loop(own, results, given, outside, count, conditional)
    for n, value in zip(changed, outputs, strict=False):
        initial[n] = value
    set_hidden_state(initial[shown:])
    return initial[:shown], outputs[len(changed) :]


def unrolled_loop(
    body: Body, carried: Sequence[Any], *, count: Dim | None, conditional: bool
) -> Results:
    """`loop`, traced step by step. Only the body looks at what is carried beside the condition."""
    steps: list[Sequence[Value]] = []
    most = None if count is None else int(count)
    while (most is None or len(steps) < most) and (not conditional or sizes_of(carried[0])[0]):
        if len(steps) == limits.MAX_UNROLLED_STEPS:
            raise ModelError(
                "a loop whose shapes change or depend on data runs for over "
                f"{limits.MAX_UNROLLED_STEPS} steps, which is the limit"
            )
        carried, rows = body(constant(len(steps), I32), carried)
        steps.append(rows)
    if steps:
        return carried, [stack(column, 0) for column in zip(*steps, strict=True)]
    before = hidden_state()
    try:
        _, rows = body(constant(0, I32), carried)  # Only for the shapes of the empty stacks.
    finally:
        set_hidden_state(before)
    return carried, [full((0, *row.shape), 0, row.dtype) for row in rows]


def sliding_slice(x: Value, axis: int, start: Value, stop: Value) -> Value:
    """`x[start:stop]` along `axis` in a device loop, for scalars that keep their distance.

    A slice that passes either end of the axis would be shorter. Unless the step numbers show that
    it never does, the loop reports it.
    """
    trace, extent = current_trace(), x.shape[axis]
    first, last = (_polynomial(elements_of(bound)[0]) for bound in (start, stop))
    if not trace.steps or not all(map(E.is_symbol, E.variables(last - first))):
        raise NotInLoopError
    length = trace.symbols.size(last - first)
    if trace.symbols.settle(E.as_expr(length) >= 0) is not E.TRUE:
        raise NotInLoopError
    start, stop = cast(start, I64), cast(stop, I64)
    fits = (first >= 0) & (last <= extent)
    if fits is not E.TRUE:
        trace.unproven_slices += 1
        raise_status((start < 0) | (stop > extent) | ~equal(stop - start, length), _CLIPPED)
    return take(x, iota([length], 0, I64) + start, axis, negative="clamp")


def _polynomial(element: Expr) -> Expr:
    """An integer element as index arithmetic, in which equal terms cancel and ranges are known."""
    known: dict[Expr, Expr] = {}
    for n, (step, count) in enumerate(current_trace().steps.items()):
        extent = E.as_expr(E.LARGEST_SYMBOL if count is None else count)
        known[elements_of(step)[0]] = E.coordinate(f"step{n}", extent)
    for part in E.postorder([element], known):
        if not part.dtype.is_integer:
            continue
        size, is_wide = as_size(part), part.dtype.bits >= 32 and part.dtype.lowest < 0
        if size is not None:
            known[part] = E.as_expr(size)
        elif is_wide and part.op == "cast" and part.args[0] in known:
            known[part] = known[part.args[0]]
        elif is_wide and part.op in ("add", "sub", "mul"):
            known[part] = E.binary(part.op, *(known[arg] for arg in part.args))
        else:
            known[part] = part.cast(INDEX)
    return known[element]
