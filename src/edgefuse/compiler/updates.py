"""Lets a variable change in place, where a run only appends to it or writes a few of its elements.

Before, a key-value cache is copied in every run:

    present[B, H, P + S, D] = concat(past[B, H, P, D], new[B, H, S, D])

After, the stage is given memory that has the past in it and room for more. The axis that grows is
the outermost there, so no address depends on how much room there is:

    cache[P + S, B, H, D] = update(cache, new)    # at P + s
    present = transpose(cache)

A failed run must change nothing. Appended elements do not count until the run has succeeded. Other
writes wait for the run's status, and put the old elements back if a check has failed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from edgefuse import expr as E
from edgefuse.compiler.schedule import Compute, Read, Schedule, Variable
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Graph, Node, Value, add_node, ancestors, rewrite
from edgefuse.graph import primitives as P
from edgefuse.target import REFERENCE, Target

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class _Write:
    """The node that gives a variable its next value."""

    node: Node
    before: Value
    axis: int | None
    """The one that grows."""

    @property
    def appends(self) -> bool:
        return isinstance(self.node.op, P.Concat)

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(sorted(range(self.before.ndim), key=lambda n: n != self.axis))


def update_in_place(schedule: Schedule, targets: Sequence[Target]) -> Schedule:
    stages, variables = list(schedule.stages), list(schedule.variables)
    copied: dict[str, list[str]] = {}
    for position, stage in enumerate(schedule.stages):
        if not isinstance(stage, Compute) or targets[stage.device] == REFERENCE:
            continue
        judge, writes = _Judge(schedule, position), dict[Variable, _Write]()
        for n, variable in enumerate(schedule.variables):
            verdict = judge.verdict(variable) if variable.after in stage.outputs else None
            if isinstance(verdict, _Write):
                writes[variable] = verdict
                variables[n] = replace(variable, order=verdict.order)
            elif verdict:
                copied.setdefault(verdict, []).append(schedule.slots[variable.before].name)
        if writes:
            stages[position] = _rewritten(stage, writes, judge.values.get(schedule.status))
    notes = [f"Each run copies {_listed(names)}, because {why}." for why, names in copied.items()]
    return replace(
        schedule, stages=tuple(stages), variables=tuple(variables), notes=(*schedule.notes, *notes)
    )


def _listed(names: Sequence[str]) -> str:
    shown, rest = ", ".join(f'"{name}"' for name in names[:_NAMES_SHOWN]), len(names) - _NAMES_SHOWN
    return f"the state {shown}" + f" and {rest} more" * (rest > 0)


def _write_of(before: Value, after: Value) -> _Write | None:
    node = after.node
    assert node is not None
    if isinstance(node.op, P.Concat) and node.inputs[0] is before:
        return _Write(node, before, node.op.axis)
    if not (isinstance(node.op, P.Scatter) and node.op.kind == "set" and before.ndim):
        return None
    base = node.inputs[0]
    if base is before:
        return _Write(node, before, None)
    grown = _changed_axes(before, after)
    zeros_follow = P.Pad((0,) * before.ndim, E.const(0, before.dtype))
    if base.inputs == (before,) and base.op == zeros_follow and len(grown) == 1:
        return _Write(node, before, grown[0])
    return None


def _changed_axes(before: Value, after: Value) -> list[int]:
    pairs = zip(E.exprs(before.shape), E.exprs(after.shape), strict=True)
    return [n for n, (old, new) in enumerate(pairs) if old is not new]


class _Judge:
    """Decides which of the variables that one stage assigns can change in place."""

    def __init__(self, schedule: Schedule, position: int) -> None:
        stage = schedule.stages[position]
        assert isinstance(stage, Compute) and isinstance(stage.work, Graph)
        self._graph = graph = stage.work
        ends = (*stage.inputs, *stage.outputs), (*graph.inputs, *graph.outputs)
        self.values: dict[int | None, Value] = dict(zip(*ends, strict=True))
        """By slot."""
        others = [other for other in schedule.stages if other is not stage]
        self._shared = {n for x in others for n in ([x.slot] if isinstance(x, Read) else x.inputs)}
        self._shared.update(schedule.outputs)
        self._assigned = [variable.after for variable in schedule.variables]
        self._is_last = position == len(schedule.stages) - 1 and (
            schedule.status is None or self._comes_first(schedule)
        )

    def _comes_first(self, schedule: Schedule) -> bool:
        """Whether the status can be known before any variable is touched."""
        if (status := self.values.get(schedule.status)) is None:
            return False
        kept = {self.values.get(variable.before) for variable in schedule.variables}
        return kept.isdisjoint(x for node in ancestors([status]) for x in node.inputs)

    def verdict(self, variable: Variable) -> _Write | str | None:
        """The write, or why it must be a copy. None for a variable that is computed anew."""
        before, after = self.values.get(variable.before), self.values[variable.after]
        if before is None:
            return None
        write = _write_of(before, after)
        if write is None:
            grows = any(after.shape[n] != before.shape[n] for n in _changed_axes(before, after))
            return "the model does more than append to it" if grows else None
        ends = {variable.before, variable.after}
        is_paired_twice = self._assigned.count(variable.after) > 1
        if ends & self._shared or variable.before in self._assigned or is_paired_twice:
            return "an output or another stage needs it too"
        if write.appends:
            return write
        base = write.node.inputs[0]
        is_dead = self._graph.is_private(before) and self._graph.is_private(base)
        if not is_dead or base in write.node.inputs[1:]:
            return "the model still reads its old elements"
        return write if self._is_last else "a run could still fail after it had changed"


def _rewritten(stage: Compute, writes: Mapping[Variable, _Write], status: Value | None) -> Compute:
    graph = stage.work
    assert isinstance(graph, Graph)
    by_node = {write.node: write for write in writes.values()}
    memory = {write: _memory_for(write) for write in writes.values()}
    updated: dict[_Write, Value] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if (write := by_node.get(node)) is None:
            return None
        build = _appended(write, inputs) if write.appends else _scattered(write, inputs)
        updated[write] = build.update(memory[write], None if write.appends else status)
        return [_in_file_order(updated[write], write)]

    pasts = {write.before: _past(memory[write], write) for write in writes.values()}
    new = rewrite(graph, rule, pasts)
    inputs = dict(zip(stage.inputs, new.inputs, strict=True))
    outputs = dict(zip(stage.outputs, new.outputs, strict=True))
    for variable, write in writes.items():
        del inputs[variable.before], outputs[variable.after]
        inputs[variable.before] = memory[write]
    work = Graph(tuple(inputs.values()), (*outputs.values(), *updated.values()), new.handed_on)
    return replace(stage, work=work, inputs=tuple(inputs), outputs=tuple(outputs))


def _add(write: _Write, op: P.Primitive, inputs: Sequence[Value], shape: Sequence[Dim]) -> Value:
    return add_node(op, inputs, [(shape, write.before.dtype)], write.node.origin).output


def _memory_for(write: _Write) -> Value:
    shape = [write.node.output.shape[n] for n in write.order]
    return Value(shape, write.before.dtype, write.before.name)


def _in_file_order(memory: Value, write: _Write) -> Value:
    perm = tuple(map(write.order.index, range(memory.ndim)))
    return _add(write, P.Transpose(perm), [memory], write.node.output.shape)


def _past(memory: Value, write: _Write) -> Value:
    start = P.Slice((0,) * memory.ndim, (1,) * memory.ndim)
    return _add(write, start, [_in_file_order(memory, write)], write.before.shape)


@dataclass(frozen=True)
class _Elements:
    """New elements, and as in a `Scatter` their places in the file's order of axes."""

    write: _Write
    values: Value
    index: P.Index
    positions: Sequence[Value] = ()

    def update(self, memory: Value, status: Value | None) -> Value:
        write, values, positions = self.write, self.values, self.positions
        index = tuple(self.index[n] for n in write.order)
        if status is not None:
            moved = {
                P.operand(n + 1, x.dtype): P.operand(n, x.dtype) for n, x in enumerate(positions, 1)
            }
            same_places = P.Gather(tuple(E.transform(x, moved) for x in index))
            old = _add(write, same_places, [memory, *positions], values.shape)
            choices = (P.operand(n, values.dtype) for n in (1, 2))
            choice = P.Map(E.select(P.operand(0, status.dtype).eq(0), *choices))
            values = _add(write, choice, [status, values, old], values.shape)
        return _add(write, P.Update(index), [memory, values, *positions], memory.shape)


def _appended(write: _Write, inputs: Sequence[Value]) -> _Elements:
    (_, new, *more), axis = inputs, write.axis
    assert axis is not None
    if more:
        length = sum(x.shape[axis] for x in inputs[1:])
        shape = (*new.shape[:axis], length, *new.shape[axis + 1 :])
        new = _add(write, write.node.op, inputs[1:], shape)
    index: list[Expr] = list(P.axes_of(new.shape))
    index[axis] += write.before.shape[axis]
    return _Elements(write, new, tuple(index))


def _scattered(write: _Write, inputs: Sequence[Value]) -> _Elements:
    assert isinstance(write.node.op, P.Scatter)
    return _Elements(write, inputs[1], write.node.op.index, inputs[2:])
