"""Walks the graph forwards, starting a group at each anchor and adding what follows from it.

A value's rank is the latest group that it depends on. A node joins that group only if its other
inputs have lower ranks, so groups can never depend on one another in a circle.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from edgefuse import expr as E
from edgefuse.fusion.group import Group
from edgefuse.fusion.placement import Placement
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE

_MOST_MEMBERS = 72
_MOST_REDUCTIONS = 4
MOST_BUFFERS = 20
"""For the epilogue, and again for inlined producers: a kernel's arguments may total 1,024 bytes."""


@dataclass
class AnchorGroups:
    groups: list[Group] = field(default_factory=list)
    """By rank. One that was postponed stands here again, and its last place counts."""
    owner: dict[Value, Group] = field(default_factory=dict)
    rank: dict[Value, int] = field(default_factory=dict)


def fuse_epilogues(placement: Placement, *, fuse: bool) -> AnchorGroups:
    fuser = _EpilogueFuser(placement, fuse)
    for node in placement.graph.nodes:
        if not all(y.is_constant for y in node.outputs):
            fuser.visit(node)
    return fuser.result


class _EpilogueFuser:
    def __init__(self, placement: Placement, fuse: bool) -> None:
        self.placement, self.fuse = placement, fuse
        self.result = AnchorGroups()
        self._buffers: dict[Group, int] = {}
        self._lone: dict[Hashable, Value] = {}

    def _rank(self, value: Value) -> int:
        return self.result.rank.get(value, -1)

    def visit(self, node: Node) -> None:
        rank = max(map(self._rank, node.inputs), default=-1)
        companion = self.placement.companions.get(node)
        if companion is not None and self._rank(companion) > rank:
            group = self.result.groups[self._rank(companion)]
            if companion in group.members and self._has_room(group, node):
                self._join(node, self._rank(companion), group.members[companion])
                return
        if isinstance(node.op, P.Update):
            self.result.rank[node.output] = rank
        elif isinstance(node.op, INLINABLE):
            may_join = rank >= 0 and node not in self.placement.apart
            index = self._member_index(node, rank) if may_join else None
            if index is None and may_join and self._postpone_an_input(node, rank):
                self.visit(node)
            elif index is None:
                self.result.rank[node.output] = rank
            else:
                self._join(node, rank, index)
        else:
            self._anchor(node, rank)

    def _postpone_an_input(self, node: Node, rank: int) -> bool:
        """Gives the highest rank to an earlier group that the node can then join, provided that
        nothing has used that group yet. A shortcut that pools and pads comes too late otherwise."""
        result, readers = self.result, self.placement.graph.readers
        for x in node.inputs:
            group, earlier = result.owner.get(x), self._rank(x)
            if group is None or earlier == rank or self._member_index(node, earlier) is None:
                continue
            if all(
                reader.serial >= node.serial or reader.output in group.members
                for y in group.members
                for reader in readers[y]
            ):
                result.rank.update(dict.fromkeys(group.members, len(result.groups)))
                result.groups.append(group)
                return True
        return False

    def _anchor(self, node: Node, rank: int) -> None:
        groups = self.result.groups
        if isinstance(node.op, P.BlockProduct) and self._joins_twin(node):
            return
        if isinstance(node.op, P.Reduce):
            domain = node.inputs[0].shape
            index = P.broadcast_index(P.axes_of(domain), node.output.shape)
            for candidate in dict.fromkeys((rank, len(groups) - 1)):
                if candidate >= 0 and self._shares_rows(groups[candidate], node, candidate > rank):
                    groups[candidate].anchors.append(node)
                    self._join(node, candidate, index)
                    return
        else:
            domain = () if isinstance(node.op, P.Loop) else node.output.shape
            index = P.axes_of(domain)
        groups.append(Group([node], domain))
        self._join(node, len(groups) - 1, index)

    def _joins_twin(self, node: Node) -> bool:
        """Puts a block product in the group of a lone one like it, of the same input.
        The two halves of a gated layer then share a kernel, and only their product is stored."""
        key = node.op, node.inputs[0], node.inputs[1].shape
        twin = self._lone.pop(key, None)
        if twin is None or not self._has_room(self.result.owner[twin], node):
            self._lone[key] = node.output
            return False
        group = self.result.owner[twin]
        group.anchors.append(node)
        self._join(node, self._rank(twin), group.members[twin])
        return True

    def _shares_rows(self, group: Group, node: Node, independent: bool) -> bool:
        assert isinstance(node.op, P.Reduce)
        (x,) = node.inputs
        return (
            isinstance(group.op, P.Reduce)
            and group.op.axes == node.op.axes
            and E.exprs(group.domain) == E.exprs(x.shape)
            and len(group.anchors) < _MOST_REDUCTIONS
            and self._has_room(group, node)
            and (independent or group.members.get(x) == P.axes_of(group.domain))
        )

    def _has_room(self, group: Group, node: Node) -> bool:
        origin = group.anchors[0].origin
        return (
            isinstance(group.op, P.Contract | P.BlockProduct | P.Pool | P.Reduce)
            and (self.fuse or (bool(origin) and origin == node.origin))
            and len(group.members) < _MOST_MEMBERS
            and self._buffers[group] < MOST_BUFFERS
        )

    def _member_index(self, node: Node, rank: int) -> P.Index | None:
        """The node's index at each point of the group's domain, if it can be a member."""
        group, op, shape = self.result.groups[rank], node.op, node.output.shape
        inside = [x for x in node.inputs if self._rank(x) == rank]
        if not self._has_room(group, node) or any(x not in group.members for x in inside):
            return None
        if isinstance(op, P.Rearrangement):
            return op.destination(group.members[inside[0]], inside[0].shape, shape)
        if not isinstance(op, P.Map | P.Gather | P.Broadcast):
            return None
        if isinstance(op, P.Gather) and inside[0] is node.inputs[0]:
            return None
        choices = [group.members[x] for x in inside if x.shape == shape]
        if isinstance(group.op, P.Reduce) and shape == group.domain:
            choices.append(P.axes_of(group.domain))
        if choices and all(
            P.broadcast_index(choices[0], x.shape) == group.members[x] for x in inside
        ):
            return choices[0]
        return None

    def _join(self, node: Node, rank: int, index: P.Index) -> None:
        group = self.result.groups[rank]
        extra = sum(x not in group.members for x in node.inputs)
        for y in node.outputs:
            group.members[y], self.result.owner[y], self.result.rank[y] = index, group, rank
            extra += len(self.placement.graph.readers[y]) > 1 or y in self.placement.forced
        self._buffers[group] = self._buffers.get(group, 0) + extra
