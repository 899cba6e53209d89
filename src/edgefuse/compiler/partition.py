"""Shares a model's nodes among devices: each goes to the first device that can run it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.compiler.schedule import Compute, Schedule, Slot, Stage
from edgefuse.dtypes import F64
from edgefuse.errors import DeviceError
from edgefuse.expr.scalar import TRANSCENDENTAL
from edgefuse.graph import Graph, Node, Value, detach
from edgefuse.graph import primitives as P
from edgefuse.target import Target

_NAMES_SHOWN = 5


def partition(schedule: Schedule, targets: Sequence[Target]) -> Schedule:
    """Cuts each stage where it must change device."""
    if targets[0].runs_everything:
        return schedule
    slots, names = list(schedule.slots), [target.label for target in targets]
    stages: list[Stage] = []
    moved: defaultdict[tuple[int, str], list[Node]] = defaultdict(list)
    for stage in schedule.stages:
        if not isinstance(stage, Compute):
            stages.append(stage)
            continue
        assert isinstance(stage.work, Graph)
        devices = {
            node: _first_able(node, targets)
            for node in stage.work.nodes
            if not all(y.is_constant for y in node.outputs)
        }
        if not any(devices.values()):
            stages.append(stage)
            continue
        for node, device in devices.items():
            moved[device, _lacked(node, targets[0])].append(node)
        stages += _cut(stage, stage.work, devices, len(targets), slots)
    notes = [
        f"{names[device]} runs {_listed(nodes)}, because {names[0]} has no {lacked}."
        for (device, lacked), nodes in moved.items()
        if device
    ]
    return replace(
        schedule, stages=tuple(stages), slots=tuple(slots), notes=(*schedule.notes, *notes)
    )


def _first_able(node: Node, targets: Sequence[Target]) -> int:
    for n, target in enumerate(targets):
        if not _lacked(node, target):
            return n
    raise DeviceError(
        f"{targets[0].label} has no {_lacked(node, targets[0])}, which is needed for "
        f"{_listed([node])}. Let the processor take such nodes with "
        f'backend=["{targets[0].backend}", "cpu"].'
    )


def _lacked(node: Node, target: Target) -> str:
    """What the node needs and the target lacks, if anything."""
    if target.runs_everything or all(y.is_constant for y in node.outputs):
        return ""
    op = node.op
    parts = [x for x in E.postorder([op.expr]) if x.dtype is F64] if isinstance(op, P.Map) else []
    if not target.has_float64:
        if parts or any(x.dtype is F64 for x in (*node.inputs, *node.outputs)):
            return "float64"
    elif missing := [x.op for x in parts if x.op in TRANSCENDENTAL or x.op == "rem"]:
        return f"float64 {missing[0]}"
    inner = (_lacked(x, target) for x in op.body.nodes) if isinstance(op, P.Loop) else ()
    return next(filter(None, inner), "")


def _cut(
    stage: Compute, graph: Graph, devices: dict[Node, int], count: int, slots: list[Slot]
) -> Iterator[Compute]:
    """The devices take turns, and each runs all that it can by then."""
    turns: dict[Node, int] = {}
    parts: defaultdict[int, list[Node]] = defaultdict(list)
    for node, device in devices.items():
        earliest = max((turns[x.node] for x in node.inputs if x.node in turns), default=0)
        turns[node] = earliest + (device - earliest) % count
        parts[turns[node]].append(node)
    numbers = dict(
        zip((*graph.inputs, *graph.outputs), (*stage.inputs, *stage.outputs), strict=True)
    )

    def slot(x: Value) -> int:
        if x not in numbers:
            numbers[x] = len(slots)
            slots.append(Slot(x.name, x.dtype, E.exprs(x.shape)))
        return numbers[x]

    for turn, nodes in sorted(parts.items()):
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.inputs)
        inputs = tuple(x for x in read if not x.is_constant and x.node not in inside)
        made = [y for node in nodes for y in node.outputs]
        needed = {y for y in made if not inside.issuperset(graph.readers[y])}
        outputs = tuple(y for y in made if y in needed or y in numbers)
        handed_on = tuple(y for y in outputs if y in needed or y in graph.handed_on)
        work = detach(Graph(inputs, outputs, handed_on))
        yield Compute(work, tuple(map(slot, inputs)), tuple(map(slot, outputs)), turn % count)


def _listed(nodes: Sequence[Node]) -> str:
    names = list(dict.fromkeys(name for node in nodes for name in node.origin))
    shown = ", ".join(f'"{name}"' for name in names[:_NAMES_SHOWN]) or f"{len(nodes)} operations"
    rest = len(names) - _NAMES_SHOWN
    return f"{shown} and {rest} more nodes" if rest > 0 else shown
