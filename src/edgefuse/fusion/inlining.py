"""Walks the graph backwards, and stores a tensor only where that is cheaper than recomputing it."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from edgefuse import expr as E
from edgefuse.fusion.epilogues import MOST_BUFFERS, AnchorGroups
from edgefuse.fusion.expectation import expected
from edgefuse.fusion.group import Group, Path
from edgefuse.fusion.placement import Placement
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE
from edgefuse.target import Target

_DEEPEST = 32
_MOST_USES = 12
_MOST_ON_A_PROCESSOR = 48
"""Buffers. There they only cost registers."""
_CHEAP = 4
"""Operations that cost no more than loading their result would."""
_LAUNCH = 2048
"""Operations that cost no more than one more kernel would."""


@dataclass
class _Demand:
    """Who reads a tensor."""

    times: dict[tuple[Group, Path], float] = field(default_factory=dict)
    """How often each reader evaluates an average element."""
    depth: int = 0
    """The longest run of inlined nodes after it."""
    repeated: int = 0
    """The operations among those that are already evaluated more than once."""


def operations(node: Node) -> int:
    """Roughly what one element costs, in additions."""
    if isinstance(node.op, P.Map):
        heavy = E.TRANSCENDENTAL | {"rescale", "sqrt"}
        parts = [part.op for part in E.postorder([node.op.expr]) if part.args]
        return sum(12 if op in heavy else 3 if op == "div" else 1 for op in parts)
    return 0 if isinstance(node.op, P.View) else 2


def _ratio(a: Value, b: Value) -> float:
    return expected(a.size) / max(expected(b.size), 1)


def inline_producers(
    placement: Placement, anchored: AnchorGroups, target: Target
) -> tuple[list[Group], set[Value]]:
    """All groups, each after those that it reads, and the tensors that are in memory."""
    inliner = _Inliner(placement, anchored, target)
    for node in reversed(placement.graph.nodes):
        if not all(y.is_constant for y in node.outputs):
            inliner.visit(node)
    for value in placement.graph.inputs:
        inliner.keep(value)
    after: dict[int, list[Group]] = defaultdict(list)
    for rank, group in reversed(inliner.roots):
        after[rank].append(group)
    groups = list(after[-1])
    last_place = {group: rank for rank, group in enumerate(anchored.groups)}
    for rank, group in enumerate(anchored.groups):
        groups += [group, *after[rank]] if last_place[group] == rank else []
    for group in groups:
        group.nodes.reverse()
        group.stored.reverse()
    return groups, inliner.in_memory


class _Inliner:
    def __init__(self, placement: Placement, anchored: AnchorGroups, target: Target) -> None:
        self.placement, self.anchored, self.target = placement, anchored, target
        self.roots: list[tuple[int, Group]] = []
        self.in_memory: set[Value] = set()
        self._demands: dict[Value, _Demand] = defaultdict(_Demand)
        self._buffers: Counter[Group] = Counter()
        self._costs: dict[Value, tuple[int, int]] = {}
        self._narrowest: dict[Value, int] = {}
        """For a member that follows from one of fewer bytes alone, those bytes."""
        for node in placement.graph.nodes:
            if isinstance(node.op, INLINABLE) and not node.output.is_constant:
                self._costs[node.output] = self._cost(node)
                self._note_width(node)

    def _note_width(self, node: Node) -> None:
        y, owner = node.output, self.anchored.owner
        moving = [x for x in node.inputs if not x.is_constant]
        if len(moving) == 1 and y in owner and owner.get(moving[0]) is owner[y]:
            narrowest = self._narrowest.get(moving[0], E.hint(moving[0].nbytes))
            if narrowest < E.hint(y.nbytes):
                self._narrowest[y] = narrowest

    def _is_term(self, node: Node) -> bool:
        """Whether it is a member that only other groups' reductions read, and that follows from
        tensors which later groups read anyway, as a norm's squares do."""
        owner, readers, y = self.anchored.owner, self.placement.graph.readers, node.output
        if (group := owner.get(y)) is None or not isinstance(node.op, P.Map):
            return False

        def is_kept(x: Value) -> bool:
            if x.is_constant or E.exprs(x.shape) != E.exprs(y.shape):
                return False
            ranks = (self.anchored.rank.get(other.outputs[0], -1) for other in readers[x])
            return x in owner and max(ranks) > self.anchored.rank[y]

        return all(map(is_kept, node.inputs)) and all(
            isinstance(reader.op, P.Reduce) and owner.get(reader.output) is not group
            for reader in readers[y]
        )

    def _cost(self, node: Node) -> tuple[int, int]:
        """The operations for an element, and the bytes loaded in all, of a node and of the work
        that exists only for it. If that work needs a kernel, the node is the place to end it."""
        work, loads, placement = operations(node), 0, self.placement
        for x in dict.fromkeys(node.inputs):
            more = 0, E.hint(x.nbytes)
            if (
                x in self._costs
                and x not in self.anchored.owner
                and x not in placement.forced
                and not isinstance(x.op, P.View | P.Concat)
                and placement.graph.is_private(x)
                and _ratio(node.output, x) == 1
            ):
                more = self._costs[x]
            work, loads = work + more[0], loads + more[1]
        return work, loads

    def keep(self, value: Value, group: Group | None = None) -> None:
        """Puts `value` in memory, written by `group`."""
        self.in_memory.add(value)
        if group is not None:
            group.stored.append(value)
        for reader, path in self._demands[value].times:
            if reader is not group:
                reader.reads.setdefault(value, set()).add(path)

    def visit(self, node: Node) -> None:
        if node in self.placement.placed:
            self.keep(node.output)
            return
        y = node.output
        group = self.anchored.owner.get(y)
        demand = self._demands[y]
        if group is not None and isinstance(node.op, P.Broadcast):
            self._ask(node, demand)  # Other groups broadcast for themselves.
        elif (y in self._narrowest or self._is_term(node)) and self._inlines(node, demand):
            self._ask(node, demand)  # And they widen or square for themselves, to store less.
        elif group is not None and not isinstance(node.op, P.View):
            for value in node.outputs:
                readers = {reader for reader, _ in self._demands[value].times}
                if readers != {group} or value in self.placement.forced:
                    self.keep(value, group)
            self._ask(node, _Demand({(group, ()): 1}))
        elif group is not None or self._inlines(node, demand):
            self._ask(node, demand)
        else:
            group = Group([], y.shape, {y: P.axes_of(y.shape)})
            self.roots.append((self.anchored.rank[y], group))
            self.keep(y, group)
            self._ask(node, _Demand({(group, ()): 1}))

    def _inlines(self, node: Node, demand: _Demand) -> bool:
        y = node.output
        if (
            y in self.placement.forced
            or demand.depth >= _DEEPEST
            or len(demand.times) > _MOST_USES * (8 if isinstance(node.op, P.View) else 1)
        ):
            return False
        extra = Counter(group for group, _ in demand.times if len(node.inputs) > 1)
        most = MOST_BUFFERS if self.target.has_work_groups else _MOST_ON_A_PROCESSOR
        if any(self._buffers[group] + len(node.inputs) - 1 > most for group in extra):
            return False
        times, (cost, loads) = sum(demand.times.values()), self._costs[y]
        cost += demand.repeated
        if not (
            times <= 1.3
            or isinstance(node.op, P.View | P.Concat)
            or (cost <= _CHEAP and loads <= 1.5 * E.hint(y.nbytes))
            or cost * times * expected(y.size) <= _LAUNCH
            or (not node.inputs and operations(node) <= 6 * _CHEAP)
        ):
            return False
        self._buffers.update(dict.fromkeys(extra, len(node.inputs) - 1))
        return True

    def _ask(self, node: Node, demand: _Demand) -> None:
        """Passes the demand for a node's output on to its inputs."""
        for group in dict.fromkeys(group for group, _ in demand.times):
            group.nodes.append(node)
        repeated = sum(demand.times.values()) > 1.3
        for position, x in enumerate(node.inputs):
            if x.is_constant:
                continue
            step, factor = self._access(node, position)
            theirs = self._demands[x]
            for (group, path), times in demand.times.items():
                key = (group, path + step)
                theirs.times[key] = max(theirs.times.get(key, 0), times * factor)
            theirs.depth = max(theirs.depth, demand.depth + 1)
            if repeated:
                theirs.repeated = max(theirs.repeated, demand.repeated + operations(node))

    def _access(self, node: Node, position: int) -> tuple[Path, float]:
        """How a node reaches one of its inputs, and how often it reads an element."""
        op, x, y = node.op, node.inputs[position], node.output
        step: Path = ((node.serial, position),)
        if isinstance(op, P.Reduce):
            return (), 1
        if isinstance(op, P.Map) or (isinstance(op, P.Gather) and position):
            return (() if E.exprs(x.shape) == E.exprs(y.shape) else step), _ratio(y, x)
        if isinstance(op, P.Slice | P.Broadcast | P.Gather):
            return step, _ratio(y, x)
        if isinstance(op, P.BlockProduct):  # It prepares its input once, for all of its group.
            return ("prepared",), 1
        if isinstance(op, P.Contract | P.Pool):
            # CPU templates copy each operand to scratch once; a GPU loads it for every tile.
            return step, 4 if self.target.has_work_groups else 1
        if isinstance(op, P.Suppress):
            # A GPU reads the candidates in every round. A CPU reads the scores once, and few boxes.
            return step, 8 if self.target.has_work_groups else 1 if position else 0.1
        return step, 8 if isinstance(op, P.Sort) else 1
