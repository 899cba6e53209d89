"""Joins groups that have no anchor, so that one kernel does the elementwise work of several."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.fusion.chains import Chaining
from edgefuse.fusion.epilogues import MOST_BUFFERS
from edgefuse.fusion.group import Fused, Group, Step
from edgefuse.graph import Value
from edgefuse.graph import primitives as P

_MOST_NODES = 64


def merge_elementwise(groups: Sequence[Group], fused: Fused, forced: set[Value]) -> list[Group]:
    """Joins anchorless groups of one shape that feed each other or read the same tensor."""
    kept: list[Group] = []
    position: dict[Value, int] = {}
    latest: dict[tuple[E.Expr, ...], int] = {}
    for group in groups:
        at = len(kept)
        if not group.anchors:
            needs = [position.get(p, -1) for x in group.reads for p in fused.pieces(x)]
            candidate = latest.get(E.exprs(group.domain), -1)
            in_time = candidate >= max([0, *needs])
            if in_time and _mergeable(kept[candidate], group, needs.count(candidate)):
                at = candidate
            latest[E.exprs(group.domain)] = at
        position.update(dict.fromkeys(group.stored, at))
        if at == len(kept):
            kept.append(group)
        else:
            kept[at].members.update(group.members)
            kept[at].stored += group.stored
            kept[at].nodes += group.nodes
            kept[at].add_reads(group)
    read = {value for group in kept for value in group.reads}
    for group in kept:
        if not group.anchors:
            fused.in_memory -= {y for y in group.stored if y not in read and y not in forced}
            group.stored = [y for y in group.stored if y in fused.in_memory]
    return kept


def _mergeable(first: Group, second: Group, parts_needed: int) -> bool:
    fed = [x for x in second.reads if x in first.members]
    return (
        len(fed) == parts_needed
        and all(second.reads[x] == {()} for x in fed)
        and bool(fed or first.reads.keys() & second.reads.keys())
        and _fit_one_kernel(first, second)
    )


def share_launches(steps: Sequence[Step], fused: Fused, chaining: Chaining) -> list[Step]:
    """Sets anchorless neighbours side by side, if neither touches memory that the other writes.
    On a GPU, small ones take no longer together than each does alone. A layer also takes in the
    reductions after it, where a template gathers those."""
    kept: list[Step] = []
    for step in steps:
        last = kept[-1] if kept else None
        if not (isinstance(last, Group) and isinstance(step, Group)):
            kept.append(step)
        elif _may_share(last, step, fused) or (
            chaining.gathers(last, step) and _fit_one_kernel(last, step)
        ):
            both = Group([], (), parts=[*(last.parts or [last]), step])
            for group in (last, step):
                both.stored += group.stored
                both.nodes += group.nodes
                both.add_reads(group)
            both.reads = {x: paths for x, paths in both.reads.items() if x not in last.stored}
            kept[-1] = both
        else:
            kept.append(step)
    return kept


def _may_share(first: Group, second: Group, fused: Fused) -> bool:
    groups = (*first.parts, first, second)
    if any(g.anchors or E.as_expr(E.volume(g.domain)) is E.ZERO for g in groups):
        return False
    reads, writes = (
        [set(map(fused.root, tensors)) for tensors in pair]
        for pair in ((first.reads, second.reads), (first.stored, second.stored))
    )
    return (
        writes[0].isdisjoint(reads[1])
        and writes[1].isdisjoint(reads[0])
        and all(isinstance(root.op, P.Concat) for root in writes[0] & writes[1])
        and _fit_one_kernel(first, second)
        and fused.room(root for roots in (*reads, *writes) for root in roots) >= 0
    )


def _fit_one_kernel(first: Group, second: Group) -> bool:
    return (
        len(first.nodes) + len(second.nodes) <= _MOST_NODES
        and sum(len(g.reads) + len(g.stored) for g in (first, second)) <= MOST_BUFFERS
    )
