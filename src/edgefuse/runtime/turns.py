"""Locks that a forked child finds free, whichever thread held them in the parent."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")
_all: WeakValueDictionary[int, Turns] = WeakValueDictionary()


class Turns:
    """Take a turn by `with turns.lock`. Ctrl-C cannot come between that lock and its block."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _all[id(self)] = self

    def abandon(self) -> None:
        """Called in a child, for a turn that a thread of the parent was in the middle of."""
        self.lock = threading.Lock()


def once(make: Callable[[], Result]) -> Callable[[], Result]:
    """Like `functools.cache`, which would give each of several first callers its own result."""
    cached, turns = cache(make), Turns()

    @wraps(make)
    def result() -> Result:
        with turns.lock:
            return cached()

    return result


def _after_fork() -> None:
    for turns in list(_all.values()):
        if turns.lock.locked():
            turns.abandon()


os.register_at_fork(after_in_child=_after_fork)
