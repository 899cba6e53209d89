"""Orders the groups for a low peak of memory."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.fusion.group import Fused, Group


def _dependencies(groups: Sequence[Group], fused: Fused) -> dict[Group, list[Group]]:
    writer = {value: group for group in groups for value in group.stored}
    return {
        group: list(
            dict.fromkeys(writer[p] for x in group.reads for p in fused.pieces(x) if p in writer)
        )
        for group in groups
    }


def order_for_memory(groups: Sequence[Group], fused: Fused) -> list[Group]:
    """The better of the file's order and one that always frees the most that it can."""
    needs = _dependencies(groups, fused)
    touched = {g: {fused.root(x) for x in (*g.reads, *g.stored)} for g in groups}
    outside = {*fused.inputs, *fused.outputs}
    size = {x: 0 if x in outside else E.hint(x.nbytes) for roots in touched.values() for x in roots}
    uses = Counter(x for roots in touched.values() for x in roots)

    def peak(order: Sequence[Group]) -> int:
        left, live, highest = uses.copy(), 0, 0
        for group in order:
            live += sum(size[x] for x in touched[group] if left[x] == uses[x])
            highest = max(highest, live)
            left.subtract(touched[group])
            live -= sum(size[x] for x in touched[group] if not left[x])
        return highest

    position = {group: n for n, group in enumerate(groups)}
    waiting = {group: len(needs[group]) for group in groups}
    enables: dict[Group, list[Group]] = {group: [] for group in groups}
    for group in groups:
        for earlier in needs[group]:
            enables[earlier].append(group)
    left, greedy = uses.copy(), []

    def entry(group: Group) -> tuple[int, int]:
        born = sum(size[x] for x in touched[group] if left[x] == uses[x])
        return born - sum(size[x] for x in touched[group] if left[x] == 1), position[group]

    ready = sorted(entry(group) for group in groups if not waiting[group])
    while ready:
        if len(ready) <= 16:  # Beyond that, scores stay as they were, to keep this linear.
            ready = sorted(entry(groups[n]) for _, n in ready)
        group = groups[heapq.heappop(ready)[1]]
        greedy.append(group)
        left.subtract(touched[group])
        for later in enables[group]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, entry(later))
    return min(list(groups), _sink_leaves(groups, needs), greedy, key=peak)


def _sink_leaves(groups: Sequence[Group], needs: dict[Group, list[Group]]) -> list[Group]:
    """The file's order, with each anchorless group put off until it is needed."""
    done: dict[Group, None] = {}
    for group in sorted(groups, key=lambda group: not group.anchors):
        pending = [group]
        while pending:
            missing = [earlier for earlier in needs[pending[-1]] if earlier not in done]
            if missing:
                pending.extend(missing)
            else:
                done[pending.pop()] = None
    return list(done)
