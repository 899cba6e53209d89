"""Runs a group inside its only reader where a template can, so that its output is virtual."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgefuse.fusion.epilogues import MOST_BUFFERS
from edgefuse.fusion.group import Fused, Group, Path
from edgefuse.graph import Value


@dataclass(frozen=True)
class Chaining:
    """What fusion asks of the templates."""

    accepts: Callable[[Group, Group, Value], bool]
    """Whether the first group can run inside the second, passing it this tensor."""
    scratch: Callable[[Group], int]
    """The least bytes that the chain which ends in this group needs, beside its tensors."""


def link_chains(
    groups: Sequence[Group], fused: Fused, forced: set[Value], chaining: Chaining
) -> list[Group]:
    readers = Counter(value for group in groups for value in group.reads)
    writer = {group.stored[0]: group for group in groups if len(group.stored) == 1}
    own_reads: dict[Group, dict[Value, set[Path]]] = {}
    for group in groups:
        for value in group.reads:
            first = writer.get(value)
            if (
                first is not None
                and readers[value] == len(group.reads[value]) == 1
                and value not in forced
                and len(first.reads) + len(group.reads) <= MOST_BUFFERS
                and chaining.accepts(first, group, value)
            ):
                own_reads[group] = group.reads
                group.upstream, first.result, first.stored = first, value, []
                group.reads = {x: paths for x, paths in group.reads.items() if x is not value}
                group.add_reads(first)
                break

    # Only a whole chain shows what it needs: a last layer that shrinks its input may save it.
    for group, reads in reversed(own_reads.items()):
        first = group.upstream
        assert first is not None and first.result is not None
        apart = fused.room((*first.reads, first.result)), fused.room((*reads, *group.stored))
        if group.result is None and (
            fused.room((*group.reads, *group.stored)) - chaining.scratch(group) < min(0, *apart)
        ):
            group.upstream, group.reads = None, reads
            first.stored, first.result = [first.result], None
        else:
            fused.in_memory.remove(first.result)
    return [group for group in groups if group.result is None]
