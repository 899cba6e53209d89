"""Things that threads borrow in turns."""

from __future__ import annotations

import os
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakSet

Item = TypeVar("Item")
_pools: WeakSet[Pool[Any]] = WeakSet()


class Pool(Generic[Item]):
    """At most `limit` items, each made only when all the others are lent."""

    def __init__(self, make: Callable[[], Item], limit: int) -> None:
        self._make, self._limit = make, limit
        self.idle: list[Item] = []
        self._issue_tickets()
        _pools.add(self)

    def _issue_tickets(self) -> None:
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(self._limit):
            self._tickets.put(None)

    def borrow(self) -> Item:
        """Waits for an item. The one used last comes first, as it may still be in a cache."""
        self._tickets.get()
        try:
            return self.idle.pop()
        except IndexError:
            return self._make()

    def give_back(self, item: Item) -> None:
        self.idle.append(item)
        self._tickets.put(None)


class Turn(Pool[None]):
    """A lock that is free in a forked child, whichever thread held it in the parent."""

    def __init__(self) -> None:
        super().__init__(lambda: None, 1)

    def __enter__(self) -> None:
        self.borrow()

    def __exit__(self, *_: object) -> None:
        self.give_back(None)


def _forget_loans() -> None:
    for pool in _pools:
        pool._issue_tickets()


os.register_at_fork(after_in_child=_forget_loans)
