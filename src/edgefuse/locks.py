"""Locks that a forked child finds free, whichever thread held them in the parent."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_all: WeakValueDictionary[int, Lockable] = WeakValueDictionary()


class Lockable:
    """Hold it by `with lockable.lock`. Ctrl-C cannot come between that lock and its block."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _all[id(self)] = self

    def abandon(self) -> None:
        """Called in a child, if a thread of the parent held the lock at the fork."""
        self.lock = threading.Lock()


def once(make: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Every call gets the first one's result. `functools.cache` would let first callers race."""
    made: list[Result] = []
    making = Lockable()

    @wraps(make)
    def result(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with making.lock:
            if not made:
                made.append(make(*args, **kwargs))
            return made[0]

    return result


def _after_fork() -> None:
    for lockable in list(_all.values()):
        if lockable.lock.locked():
            lockable.abandon()


os.register_at_fork(after_in_child=_after_fork)
