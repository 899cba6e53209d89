"""Lets a kernel write its result over a tensor that nothing needs any more."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from edgefuse.fusion.group import Fused, Group, Step, SubTensor
from edgefuse.graph import Value, ancestors
from edgefuse.graph import primitives as P
from edgefuse.program import leaves


def overwrite_dead_inputs(groups: Sequence[Group], fused: Fused, forced: set[Value]) -> None:
    """An elementwise kernel takes the memory of a tensor that it is the last to read."""
    written = {y for group in groups if not isinstance(group.op, P.Loop) for y in group.stored}
    unread = Counter(x for group in groups for x in group.reads)
    for group in groups:
        unread.subtract(group.reads.keys())
        if group.anchors or len(group.stored) != 1 or group.stored[0] in forced:
            continue
        (y,) = group.stored
        for x, paths in group.reads.items():
            spare = x in written and x not in forced and not unread[x]
            if spare and paths == {()} and x.dtype is y.dtype:
                fused.sub_tensors[y] = SubTensor(fused.root(x))
                break


def overwrite_carried(body: list[Step], fused: Fused, pairs: Iterable[tuple[Value, Value]]) -> None:
    """The next value of a loop's carried tensor takes the memory of the present one, if the rest
    of the body does not read that."""
    position = {group: n for n, group in enumerate(leaves(body))}
    writer = {y: step for step in body if isinstance(step, Group) for y in step.stored}
    last_read = {fused.root(x): n for group, n in position.items() for x in group.reads}
    updating: set[Group] = set()
    for present, following in pairs:
        group = writer.get(following)
        if group is None or last_read.get(fused.root(present), -1) > position[group]:
            continue
        if present in group.reads:
            if group in updating or not _updates(group, present, following):
                continue
            # The group's other results may need the present value, so this one is stored last.
            updating.add(group)
            group.stored.remove(following)
            group.stored.append(following)
        fused.sub_tensors[following] = SubTensor(present)


def _updates(group: Group, present: Value, following: Value) -> bool:
    """Whether the group reads an element of `present` only to compute that same element anew."""
    sources = {x for node in ancestors([following], stop=group.reads) for x in node.inputs}
    return not group.anchors and group.reads[present] == {()} and present in sources
