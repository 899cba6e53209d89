"""The result of fusion: which nodes run together, and which tensors reach memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from edgefuse import expr as E
from edgefuse.expr import Dim, Shape
from edgefuse.fusion.ranges import beyond_half
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import Load
from edgefuse.program import Loop, leaves

Path: TypeAlias = tuple[object, ...]
"""How a group gets from its own coordinates to a tensor's. The empty path is the identity."""
Reads: TypeAlias = dict[Value, set[Path]]
LEAST_SLACK = 256 << 10
"""Bytes of scratch that even the smallest model may have, so that it keeps its fastest kernels."""


def _bytes(tensors: Iterable[Value]) -> int:
    return sum(E.hint(x.nbytes) for x in tensors if not x.is_constant)


@dataclass(eq=False)
class Group:
    """Anchors, and the elementwise work around them, that run as one kernel.

    `members` are computed at each point of `domain`: the anchor's output or, for reductions,
    their input. All else that the group uses is in memory, or is computed where it is read.
    """

    anchors: list[Node]
    """None, one, several reductions over the same rows, or two block products of one input."""
    domain: Shape
    members: dict[Value, P.Index] = field(default_factory=dict)
    """Each member's index, in terms of `axes_of(domain)`."""
    stored: list[Value] = field(default_factory=list)
    reads: Reads = field(default_factory=dict)
    """The tensors that it loads from memory, constants apart."""
    nodes: list[Node] = field(default_factory=list)
    upstream: Group | None = None
    """A group that runs inside this one's kernel, tile by tile, to supply its anchor."""
    result: Value | None = None
    """For a group that is another's `upstream`: the virtual tensor that it supplies."""
    parts: list[Group] = field(default_factory=list)
    """Groups that only share this one's launch, each with its own domain and members: anchorless
    ones, or a layer and the reductions of its output."""

    @property
    def op(self) -> P.Primitive | None:
        return self.anchors[0].op if self.anchors else None

    @property
    def layer_bytes(self) -> int:
        """The input and output of this group's own layer, as if it ran alone."""
        operands = self.anchors[0].inputs if self.anchors else self.reads
        return min(_bytes(operands), _bytes(self.reads)) + _bytes(self.stored)

    def add_reads(self, other: Group) -> None:
        for value, paths in other.reads.items():
            if value not in self.members:
                self.reads[value] = self.reads.get(value, set()) | paths

    def chain(self) -> list[Group]:
        """The groups of this kernel, from first to last."""
        return [*(self.upstream.chain() if self.upstream else ()), self]


Step: TypeAlias = Group | Loop[Group, Dim, Value]
"""A loop's tensors are sub-tensors of those outside it."""


@dataclass(frozen=True)
class SubTensor:
    """Says that a tensor is part of `parent`'s memory, and maps its indices to the parent's."""

    parent: Value
    place: Callable[[P.Index, Load], P.Index] = lambda index, _: index


@dataclass(eq=False)
class Fused:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    """Like the inputs, they are the caller's memory and take none of the arena."""
    steps: list[Step] = field(default_factory=list)
    in_memory: set[Value] = field(default_factory=set)
    sub_tensors: dict[Value, SubTensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    """Every node, those of loop bodies included, each after its inputs."""
    largest_layer_bytes: int = 0
    """The bytes that the model would need at least, if it ran a layer at a time."""

    @cached_property
    def beyond_half(self) -> set[Value]:
        """The tensors, virtual ones too, that float16 may not hold. Ask once fusion is done."""
        return beyond_half(self.nodes)

    @cached_property
    def reductions(self) -> dict[Value, list[Group]]:
        """The groups of reductions that read each tensor. Ask once fusion is done."""
        found: dict[Value, list[Group]] = {}
        for group in leaves(self.steps):
            for x in group.reads if isinstance(group.op, P.Reduce) else ():
                found.setdefault(x, []).append(group)
        return found

    def root(self, value: Value) -> Value:
        """The tensor that owns the memory of `value`."""
        while value in self.sub_tensors:
            value = self.sub_tensors[value].parent
        return value

    def pieces(self, value: Value) -> Iterator[Value]:
        """The tensors whose stores make up `value`: itself, unless it is joined in place."""
        pending = [value]
        while pending:
            part = pending.pop()
            first = self.sub_tensors.get(part.inputs[0]) if isinstance(part.op, P.Concat) else None
            if first is not None and first.parent is part:
                pending.extend(part.inputs)
            elif isinstance(part.op, P.Update):
                yield part.inputs[1]
            else:
                yield part

    def room(self, tensors: Iterable[Value]) -> int:
        """The scratch that a kernel over `tensors` can have. The arena may exceed the largest layer
        by a tenth, or by `LEAST_SLACK` if that is more."""
        held = set(map(self.root, tensors)) - {*self.inputs, *self.outputs}
        return (
            self.largest_layer_bytes
            + max(self.largest_layer_bytes // 10, LEAST_SLACK)
            - _bytes(held)
        )
