"""Decides which concatenations are sub-tensors, and gives memory to each tensor that needs its own.

Where a tensor cannot simply be put in place (a view, an input, a part of two concatenations) an
identity `Map` stands in for it. That mostly joins the producer's kernel as one more store.
"""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from edgefuse import expr as E
from edgefuse.dtypes import BOOL
from edgefuse.fusion.layout import natural_orders
from edgefuse.graph import Graph, Node, Value, add_node, clone, rewrite
from edgefuse.graph import primitives as P
from edgefuse.target import Target

_MOST_PIECES = 8
"""A concatenation with more is never read piecewise."""
_MANY_CHANNELS = 48
_WORTH_TURNING = 1 << 15
_NARROWEST_TRANSPOSED = 8


@dataclass
class Placement:
    graph: Graph
    forced: set[Value] = field(default_factory=set)
    """Tensors that must be in memory."""
    placed: set[Node] = field(default_factory=set)
    """Concatenations and updates, whose pieces are written straight into them."""
    companions: dict[Node, Value] = field(default_factory=dict)
    """For a copy, a tensor of the same shape whose kernel may carry it out."""
    apart: set[Node] = field(default_factory=set)
    """Copies that join no anchor's kernel."""


def copy_of(value: Value, origin: tuple[str, ...] | None = None) -> Value:
    if origin is None:
        origin = value.node.origin if value.node else ()
    identity = P.Map(P.operand(0, value.dtype))
    copy = add_node(identity, [value], [(value.shape, value.dtype)], origin).output
    copy.is_constant = False
    return copy


class _Placer:
    def __init__(self, graph: Graph, fuse: bool, transposed: Set[Value]) -> None:
        self.graph, self.fuse = graph, fuse
        self.result = Placement(graph)
        self._returned = set(graph.outputs) - transposed
        self._sampled = transposed - set(graph.outputs)
        self._claimed: set[Value] = set()
        self._anchored: set[Value] = set()
        """Values that some anchor's kernel is likely to store."""
        self._pieces: dict[Value, int] = {}

    def claim(self, value: Value, origin: tuple[str, ...] | None = None) -> Value:
        """`value`, or a copy, with memory that nothing else has a say in."""
        if not self._is_free(value):
            value = copy_of(value, origin)
        self._claimed.add(value)
        self.result.forced.add(value)
        return value

    def _is_free(self, value: Value) -> bool:
        return not (
            value.node is None
            or value.is_constant
            or value in self._claimed
            or isinstance(value.op, P.View)
            # The runtime reads a loop's condition from the start of a tensor in the arena.
            or (
                isinstance(value.op, P.Loop) and value.op.conditional and value is value.node.output
            )
        )

    def _carry(self, node: Node, position: int, x: Value) -> Value:
        """The first value of a carried tensor, in memory that the loop may overwrite."""
        old = node.inputs[position]
        spare = self.graph.is_private(old) and node.inputs.count(old) == 1
        handed_on = spare and isinstance(x.op, P.Loop)
        return self.claim(x if handed_on else copy_of(x, node.origin), node.origin)

    def rule(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if isinstance(node.op, P.Transpose) and node.output in self._sampled:
            return [self.claim(copy_of(clone(node, inputs).output))]
        if all(y.is_constant for y in node.outputs):
            return None
        op = node.op
        if isinstance(op, P.Concat) and self._should_place(node, inputs):
            return self._place(node, inputs)
        if isinstance(op, P.Update):
            return self._update(node, inputs)
        if isinstance(op, P.Loop):  # It overwrites its carried tensors, and only reads the rest.
            carried = [self._carry(node, n, x) for n, x in enumerate(inputs[: op.carried])]
            rest = [copy_of(x) if isinstance(x.op, P.View) else x for x in inputs[op.carried :]]
            inputs = (*carried, *rest)
            self.result.forced.update(inputs)
        new = clone(node, inputs)
        y = new.output if new.outputs else None
        if y is None or isinstance(op, P.Loop):
            return new.outputs
        if isinstance(op, P.Map | P.Rearrangement | P.Gather):
            sources = inputs[isinstance(op, P.Gather) :]
            if any(x in self._anchored and E.hint(x.size) == E.hint(y.size) for x in sources):
                self._anchored.add(y)
        elif not isinstance(op, P.View | P.Concat):
            self._anchored.add(y)
        if isinstance(op, P.View | P.Concat):
            self._pieces[y] = sum(self._pieces.get(x, 1) for x in inputs)
        if not self.fuse and self._leaves_its_node(node):
            y = copy_of(y) if isinstance(op, P.View) else y
            self.result.forced.add(y)
        return [y]

    def _update(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        """A copy of the new elements is stored in their places, so its kernel reads those too."""
        base, values, *positions = inputs
        identity, kind = P.Map(P.operand(0, values.dtype)), (values.shape, values.dtype)
        piece = add_node(identity, [values, *positions], [kind], node.origin).output
        piece.is_constant = False
        new = clone(node, [base, self.claim(piece), *positions])
        self.result.placed.add(new)
        return new.outputs

    def _leaves_its_node(self, node: Node) -> bool:
        if not node.origin:
            return not isinstance(node.op, P.View)
        return any(reader.origin != node.origin for reader in self.graph.readers[node.output])

    def _companions(self, pieces: Sequence[Value]) -> dict[Value, Value]:
        last = {E.exprs(x.shape): x for x in pieces if x in self._anchored}
        others = [(x, E.exprs(x.shape)) for x in pieces if x not in self._anchored]
        return {x: last[shape] for x, shape in others if shape in last}

    def _should_place(self, node: Node, inputs: Sequence[Value]) -> bool:
        if sum(self._pieces.get(x, 1) for x in inputs) > _MOST_PIECES:
            return True
        if not self.fuse or not any(x in self._anchored for x in inputs):
            return False
        companions = self._companions(inputs)
        return node.output in self._returned or all(
            x in self._anchored or self._is_free(x) or x in companions for x in inputs
        )

    def _place(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        pieces, companions = [], self._companions(inputs)
        for old, x in zip(node.inputs, inputs, strict=True):
            # A copy comes after its companion, which can then compute a private piece as well.
            copied = old in self._returned or (x in companions and self.graph.is_private(old))
            piece = self.claim(copy_of(x, node.origin) if copied else x, node.origin)
            if piece is not x and piece.node is not None and x in companions:
                self.result.companions[piece.node] = companions[x]
            pieces.append(piece)
        new = clone(node, pieces)
        self.result.placed.add(new)
        self._anchored.add(new.output)
        return new.outputs


def worth_turning(graph: Graph, target: Target) -> set[Value]:
    """The tensors that a processor is several times faster to transpose in tiles, by a copy.

    They are large outputs, such as channels-first images, that an anchor would store lane by lane,
    and channels-first images whose pixels would be loaded so again and again.
    """
    orders = natural_orders(graph.nodes, target)
    views = [node.output for node in graph.nodes if isinstance(node.op, P.Transpose)]
    transposed = {x for x in views if x not in orders and _is_read_often(x, graph, target)}
    for y in graph.outputs:
        extents = E.hints(y.shape)
        axes = [n for n in orders.get(y, ()) if extents[n] > 1]
        if E.hint(y.size) >= _WORTH_TURNING and axes and axes[-1] != max(axes):
            narrowest = min(extents[axes[-1]], extents[max(axes)])
            if narrowest >= _NARROWEST_TRANSPOSED and y.dtype is not BOOL and not y.dtype.is_narrow:
                transposed.add(y)
    return transposed


def _is_read_often(x: Value, graph: Graph, target: Target) -> bool:
    """Whether gathers or windows take lines along a transposed last axis, each twice or more."""
    assert isinstance(x.op, P.Transpose)
    if x.is_constant or x.op.perm[-1] == x.ndim - 1 or E.hint(x.shape[-1]) < _NARROWEST_TRANSPOSED:
        return False
    for view in (node.output for node in graph.readers[x] if isinstance(node.op, P.Reshape)):
        if any(_suffers_from_planes(node, view, target) for node in graph.readers[view]):
            return True
    lines = [
        reader.output
        for reader in graph.readers[x]
        if isinstance(reader.op, P.Gather)
        and reader.inputs[0] is x
        and reader.op.index[-1] is P.axes_of(reader.output.shape)[-1]
    ]
    return sum(E.hint(y.size) for y in lines) >= 2 * E.hint(x.size)


def _suffers_from_planes(layer: Node, x: Value, target: Target) -> bool:
    """Windows in groups load each pixel several times. A 1x1 layer reads its input where it is,
    with a line of the cache for each channel, which only AVX-512's high tiles use up."""
    if not isinstance(layer.op, P.Contract) or layer.inputs[0] is not x or not layer.op.window.size:
        return False
    window, (*_, groups, channels) = layer.op.window, E.hints(x.shape)
    if window.is_identity:
        return min(channels, E.hint(layer.output.shape[-1])) >= _MANY_CHANNELS and target.lanes < 16
    return min(groups, channels) > 1 and math.prod(window.size) >= 2 * math.prod(window.stride)


def place(graph: Graph, transposed: Set[Value], *, fuse: bool) -> Placement:
    """Afterwards each output is a different tensor, computed by the graph, and in no other."""
    placer = _Placer(graph, fuse, transposed)
    new = rewrite(graph, placer.rule)
    outputs = []
    for old, y in zip(graph.outputs, new.outputs, strict=True):
        outputs.append(placer.claim(copy_of(y) if old in transposed else y))
        outputs[-1].name = outputs[-1].name or old.name
        if old in transposed and (copy := outputs[-1].node):
            placer.result.apart.add(copy)
    placer.result.graph = Graph(new.inputs, tuple(outputs))
    return placer.result
