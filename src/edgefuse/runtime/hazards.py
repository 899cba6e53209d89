"""Which launches must wait for earlier ones, for a GPU that would otherwise run them together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from edgefuse.runtime.driver import Use


class Touch(NamedTuple):
    """The bytes from `start` to `end` that a call may use."""

    start: int
    end: int
    use: Use

    def collides_with(self, other: Touch) -> bool:
        ours, theirs = self.use.lifetime, other.use.lifetime
        if not (self.use.is_written or other.use.is_written):
            return False
        if ours and theirs and ours[0] <= theirs[1] and theirs[0] <= ours[1]:
            return self.start == other.start  # Tensors that are alive together never overlap.
        return self.start < other.end and other.start < self.end


def waits(calls: Iterable[Sequence[Touch]]) -> Iterator[bool]:
    """For each call, whether all before it must finish first."""
    running: set[Touch] = set()
    for touches in calls:
        must_wait = any(ours.collides_with(theirs) for ours in touches for theirs in running)
        running = set(touches) if must_wait else running.union(touches)
        yield must_wait
