"""A graph, a node to a line; and the same nodes as fusion has grouped them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass

from edgefuse import expr as E
from edgefuse.compiler.dumps.expressions import text, type_text
from edgefuse.fusion import Group, Step, Storage
from edgefuse.graph import Graph, Node, Value
from edgefuse.graph import primitives as P
from edgefuse.program import Loop


class Names:
    """A tensor has its name in the model, or a number: `t1` if it is computed, `c1` if constant."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._counts: dict[str, int] = {}

    def __contains__(self, x: Value) -> bool:
        return x in self._names

    def __getitem__(self, x: Value) -> str:
        if x not in self._names:
            # TFLite's converter joins the names of all that it has folded with semicolons.
            own = x.name.partition(";")[0]
            stem = own or ("c" if x.is_constant else "t")
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            self._names[x] = (
                f"{stem}{count}" if not own else own if count == 1 else f"{own}.{count}"
            )
        return self._names[x]

    def typed(self, x: Value) -> str:
        return f"{self[x]}: {type_text(x.dtype, x.shape)}"


def _attribute(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_attribute, value))}]"
    if isinstance(value, E.Size):
        return text(value.expr)
    return text(value) if isinstance(value, E.Expr) else str(value)


def _attributes(record: object) -> Iterator[str]:
    """Those that differ from their defaults. A window's stand beside its primitive's."""
    for field in fields(record) if is_dataclass(record) else ():
        value = getattr(record, field.name)
        if isinstance(value, P.Window):
            yield from _attributes(value)
        elif not isinstance(value, Graph) and _attribute(value) != _attribute(field.default):
            yield f"{field.name}={_attribute(value)}"


def _operation(node: Node, names: Names) -> str:
    op, inputs = node.op, [names[x] for x in node.inputs]
    operands = {P.operand(n, x.dtype): names[x] for n, x in enumerate(node.inputs)}
    if isinstance(op, P.Map):
        return text(op.expr, operands)
    if isinstance(op, P.Gather):
        return f"{inputs[0]}[{', '.join(text(position, operands) for position in op.index)}]"
    return f"{type(op).__name__.lower()}({', '.join([*inputs, *_attributes(op)])})"


def _node_lines(node: Node, names: Names) -> Iterator[str]:
    for x in node.inputs:
        if x.is_constant and x not in names:
            yield f"{names.typed(x)} = constant"
    operation = _operation(node, names)
    origin = f"  # {', '.join(name.partition(';')[0] for name in node.origin)}" * bool(node.origin)
    yield f"{', '.join(map(names.typed, node.outputs))} = {operation}{origin}"


def graph_lines(graph: Graph, names: Names) -> Iterator[str]:
    yield from (f"input {names.typed(x)}" for x in graph.inputs)
    for node in graph.nodes:
        if not all(y.is_constant for y in node.outputs):
            yield from _node_lines(node, names)
            if isinstance(node.op, P.Loop):
                yield from (f"    {line}" for line in graph_lines(node.op.body, names))
    yield from (f"output {names[y]}" for y in graph.outputs)


def group_lines(storage: Storage) -> list[str]:
    names, numbers = Names(), itertools.count()

    def stored(y: Value) -> str:
        order, root = storage.order(y), storage.fused.root(y)
        notes = [f"axes in the order {list(order)}"] * (list(order) != sorted(order))
        notes += [f"as {storage.dtype(y)}"] * (storage.dtype(y) is not y.dtype)
        notes += [f"inside {names[root]}"] * (root is not y)
        return names[y] + (f" ({', '.join(notes)})" if notes else "")

    def group(last: Group) -> Iterator[str]:
        parts = last.parts if any(part.anchors for part in last.parts) else last.chain()
        anchors = [type(part.op).__name__.lower() for part in parts if part.op] or ["elementwise"]
        yield f"group {next(numbers)}: {', then '.join(anchors)}"
        nodes = dict.fromkeys(node for part in parts for node in part.nodes)
        body = [line for node in nodes for line in _node_lines(node, names)]
        yield f"    reads {', '.join(names[x] for x in last.reads) or 'only constants'}"
        yield from (f"    {line}" for line in body)
        yield f"    stores {', '.join(map(stored, last.stored))}"

    def walk(steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Loop):
                count = "" if step.count is None else f" {_attribute(step.count)} times"
                condition = "" if step.condition is None else f" while {names[step.condition]}"
                yield f"loop{count}{condition}:"
                yield from (f"    {line}" for line in walk(step.steps))
            else:
                yield from group(step)

    return list(walk(storage.fused.steps))
