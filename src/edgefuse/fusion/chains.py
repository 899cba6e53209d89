"""Runs a group inside its only reader where a template can, so that its output is virtual."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgefuse.fusion.epilogues import MOST_BUFFERS
from edgefuse.fusion.group import Fused, Group, Reads
from edgefuse.graph import Value
from edgefuse.graph import primitives as P


@dataclass(frozen=True)
class Chaining:
    """What fusion asks of the templates."""

    accepts: Callable[[Group, Group, Value], bool]
    """Whether the first group can run inside the second, passing it this tensor."""
    scratch: Callable[[Group], int]
    """About how many bytes the chain that ends in this group needs, beside its tensors."""
    completes: Callable[[Group], bool] = lambda _: True
    """Whether a chain may end in this group."""
    gathers: Callable[[Group, Group], bool] = lambda *_: False
    """Whether the first group's kernel can run the second, which reduces what the first stores."""


def link_chains(
    groups: Sequence[Group], fused: Fused, forced: set[Value], chaining: Chaining
) -> list[Group]:
    """The groups that still have a kernel of their own."""
    for group, reads in reversed(_link(groups, forced, chaining).items()):
        first = group.upstream
        assert first is not None and first.result is not None
        # Only a whole chain shows what it needs: a last layer that shrinks its input may save it.
        if group.result is None and (
            not chaining.completes(group) or _outgrows_arena(group, first, reads, fused, chaining)
        ):
            group.upstream, group.reads = None, reads
            first.stored, first.result = [first.result], None
        else:
            fused.in_memory.remove(first.result)
    return [group for group in groups if group.result is None]


def _link(groups: Sequence[Group], forced: set[Value], chaining: Chaining) -> dict[Group, Reads]:
    """Makes every link that a template accepts. Gives what each linked reader read before."""
    readers = Counter(value for group in groups for value in group.reads)
    writer = {group.stored[0]: group for group in groups if len(group.stored) == 1}
    own_reads: dict[Group, Reads] = {}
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
    return own_reads


def _outgrows_arena(
    last: Group, before: Group, own_reads: Reads, fused: Fused, chaining: Chaining
) -> bool:
    """Whether the chain is short of room, and shorter than either part is without its last link."""
    assert before.result is not None
    if isinstance(before.op, P.Reduce) and not isinstance(before.domain[-1], int):
        return False  # Attention's scores are small at the typical length, and grow as its square.
    together = fused.room((*last.reads, *last.stored)) - chaining.scratch(last)
    apart = fused.room((*before.reads, before.result)), fused.room((*own_reads, *last.stored))
    return together < min(0, *apart)
