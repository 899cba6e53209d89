"""A whole computation, and the one way to rewrite it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from edgefuse.graph.value import Node, Value, add_node


def ancestors(
    values: Iterable[Value], nodes: Iterable[Node] = (), stop: Container[Value] = ()
) -> list[Node]:
    """`nodes` and the nodes needed for them and for `values`, in the order of their creation."""
    found = set(nodes)
    pending = [*values, *(x for node in found for x in node.inputs)]
    while pending:
        value = pending.pop()
        if value.node is not None and value.node not in found and value not in stop:
            found.add(value.node)
            pending.extend(value.node.inputs)
    return sorted(found, key=lambda node: node.serial)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    handed_on: tuple[Value, ...] = ()
    """The outputs that the model goes on to compute with: in a later stage, step or run."""

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after those that it reads."""
        return ancestors(self.outputs, stop=set(self.inputs))

    @cached_property
    def readers(self) -> dict[Value, list[Node]]:
        result: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            result.update((value, []) for value in node.outputs)
            for value in dict.fromkeys(node.inputs):
                result[value].append(node)
        return result

    @cached_property
    def _returned(self) -> frozenset[Value]:
        return frozenset(self.outputs)

    def returns(self, value: Value) -> bool:
        return value in self._returned

    def is_private(self, value: Value) -> bool:
        """Whether one node reads `value`, and it is no output."""
        return len(self.readers[value]) == 1 and not self.returns(value)


def clone(node: Node, inputs: Sequence[Value]) -> Node:
    """The same operation on other inputs."""
    copy = add_node(node.op, inputs, [(y.shape, y.dtype) for y in node.outputs], node.origin)
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        new.name, new.folded, new.is_half = old.name, old.folded, old.is_half
    return copy


Rule = Callable[[Node, tuple[Value, ...]], "Sequence[Value] | None"]
"""Given a node of the old graph and its inputs in the new one: its new outputs, or None to keep."""


def rewrite(
    graph: Graph, rule: Rule | None = None, inputs: Mapping[Value, Value] | None = None
) -> Graph:
    """`graph` with `rule` applied to each node in order, and with other `inputs`."""
    new: dict[Value, Value] = dict(inputs or {})
    for node in graph.nodes:
        operands = tuple([new.get(x, x) for x in node.inputs])
        outputs = rule(node, operands) if rule else None
        if outputs is None:
            same = all(a is b for a, b in zip(operands, node.inputs, strict=True))
            outputs = (node if same else clone(node, operands)).outputs
        for old, value in zip(node.outputs, outputs, strict=True):
            new[old] = value
            value.is_half |= old.is_half
            if not value.name:
                value.name = old.name
    return Graph(
        tuple([new.get(x, x) for x in graph.inputs]),
        tuple([new.get(y, y) for y in graph.outputs]),
        tuple([new.get(y, y) for y in graph.handed_on]),
    )


def detach(graph: Graph) -> Graph:
    """`graph` cut loose from whatever computes its inputs."""
    fresh = {x: Value(x.shape, x.dtype, x.name) for x in graph.inputs if x.node is not None}
    return rewrite(graph, inputs=fresh)
