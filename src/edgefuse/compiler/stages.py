"""Cuts a traced model's graph wherever the host must step in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.compiler.rounds import rounds
from edgefuse.compiler.schedule import (
    Checkpoint,
    Compute,
    HostCall,
    Read,
    Schedule,
    Slot,
    Stage,
    Variable,
)
from edgefuse.errors import ModelError
from edgefuse.expr import Expr, Symbols
from edgefuse.graph import Graph, Node, Trace, Value, ancestors, detach, tracing
from edgefuse.graph import primitives as P
from edgefuse.reference import fold


def schedule_of(trace: Trace, feeds: Mapping[str, Value], outputs: Sequence[Value]) -> Schedule:
    """The uncompiled schedule, with its guards. The trace's symbols are sealed afterwards."""
    with tracing(trace):
        schedule = _cut(trace, feeds, outputs)
    trace.symbols.is_sealed = True
    return replace(_with_guards(schedule, trace.symbols), typical=trace.symbols.observed)


def _cut(trace: Trace, feeds: Mapping[str, Value], outputs: Sequence[Value]) -> Schedule:
    variables = list(trace.variables.values())
    for kept in variables:
        fits = kept.initial is None or E.shapes_agree(kept.value.shape, kept.entry.shape)
        if not fits or kept.value.dtype is not kept.entry.dtype:
            raise ModelError(f'variable "{kept.name}" changes from {kept.entry} to {kept.value}')
    given = [*feeds.values(), *(kept.entry for kept in variables if kept.initial is not None)]
    state = [kept.value for kept in variables]
    results = [*outputs, *state, *(() if trace.status is None else (trace.status,))]
    nodes = ancestors(results, trace.effects)
    cutter = _Cutter(given, results, state, nodes)
    for group in rounds(nodes, trace.symbols):
        cutter.compute([x for node in group for x in node.inputs])
        for node in group:
            cutter.host(node)
    cutter.compute(results)
    slot, first = cutter.slot, {kept.entry: kept.initial for kept in variables}
    ends = tuple(map(slot, outputs))
    pairs = tuple(Variable(slot(kept.entry), slot(kept.value)) for kept in variables)
    status = None if trace.status is None else slot(trace.status)
    slots = tuple(
        Slot(x.name, x.dtype, E.exprs(x.shape), fold(x) if x.is_constant else first.get(x))
        for x in cutter.slots
    )
    ranks = tuple(x.ndim for x in feeds.values())
    stages = tuple(cutter.stages)
    return Schedule(
        tuple(feeds), ranks, Checkpoint(), stages, slots, ends, pairs, status, tuple(trace.messages)
    )


class _Cutter:
    def __init__(
        self,
        given: Sequence[Value],
        results: Sequence[Value],
        state: Sequence[Value],
        nodes: Sequence[Node],
    ) -> None:
        self.slots = {value: n for n, value in enumerate(given)}
        self.stages: list[Stage] = []
        self._results, self._state = set(results), set(state)
        self._readers: dict[Value, list[Node]] = {}
        for node in nodes:
            for value in node.inputs:
                self._readers.setdefault(value, []).append(node)

    def slot(self, value: Value) -> int:
        return self.slots.setdefault(value, len(self.slots))

    def compute(self, wanted: Sequence[Value]) -> None:
        """Adds a stage for whatever `wanted` still needs. Each stage folds its own constants."""
        ready = {value for value in self.slots if not value.is_constant}
        nodes = ancestors([x for x in wanted if not x.is_constant], stop=ready)
        inside = set(nodes)
        inputs = [x for x in dict.fromkeys(x for n in nodes for x in n.inputs) if x in ready]
        made = [y for node in nodes for y in node.outputs if not y.is_constant]
        needed = {y for y in made if not inside.issuperset(self._readers.get(y, ()))}
        outputs = [y for y in made if y in needed or y in self._results]
        if outputs:
            handed_on = tuple(y for y in outputs if y in needed or y in self._state)
            graph = detach(Graph(tuple(inputs), tuple(outputs), handed_on))
            self.stages.append(
                Compute(graph, tuple(map(self.slot, inputs)), tuple(map(self.slot, outputs)))
            )

    def host(self, node: Node) -> None:
        op, inputs = node.op, tuple(map(self.slot, node.inputs))
        if isinstance(op, P.Bind):
            self.stages.append(Read(inputs[0], op.keys, Checkpoint()))
        else:
            assert isinstance(op, P.Host)
            outputs = tuple(map(self.slot, node.outputs))
            call = HostCall(
                op.name, op.function, node.origin, inputs, outputs, op.keys, Checkpoint()
            )
            self.stages.append(call)


def _with_guards(schedule: Schedule, symbols: Symbols) -> Schedule:
    """Puts each guard at the first checkpoint that can test it."""
    position: dict[str, int] = {}
    for n, stage in enumerate(schedule.stages):
        if isinstance(stage, Read):
            position.update(dict.fromkeys(stage.keys, n))
        elif isinstance(stage, HostCall):
            position.update((key, n) for keys in stage.keys for key in keys if key)

    def stage_of(variable: Expr) -> int:
        return position.get(symbols.sources.get(variable, variable.attr[0]), -1)

    bound: dict[int, list[tuple[Expr, str]]] = {}
    tested: dict[int, list[Expr]] = {}
    for variable, key in symbols.sources.items():
        bound.setdefault(stage_of(variable), []).append((variable, key))
    for guard in symbols.guards:
        tested.setdefault(max(map(stage_of, E.variables(guard))), []).append(guard)

    def checkpoint(n: int) -> Checkpoint:
        return Checkpoint(tuple(bound.get(n, ())), tuple(tested.get(n, ())))

    stages = tuple(
        stage if isinstance(stage, Compute) else replace(stage, then=checkpoint(n))
        for n, stage in enumerate(schedule.stages)
    )
    return replace(schedule, entry=checkpoint(-1), stages=stages)
