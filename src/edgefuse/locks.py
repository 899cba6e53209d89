"""Locks that a forked child finds free, whichever thread held them in the parent."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from functools import cached_property, wraps
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from edgefuse import system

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
    _abandon_imports()
    if sys.version_info < (3, 12):
        _renew_property_locks()


def _abandon_imports() -> None:
    """Makes other threads' unfinished imports start afresh. Python would wait for them for ever."""
    locks = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
    for name, reference in list(locks.items()):
        if (lock := reference()) is None or lock.owner == threading.get_ident():
            continue
        del locks[name]
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            for part in [x for x in sys.modules if x == name or x.startswith(f"{name}.")]:
                del sys.modules[part]


def _renew_property_locks() -> None:
    """Before Python 3.12, a `cached_property` has one lock for all the instances of its class."""
    modules = [x for name, x in sys.modules.items() if name.startswith(f"{__package__}.")]
    for kind in {x for module in modules for x in vars(module).values() if isinstance(x, type)}:
        for member in vars(kind).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = threading.RLock()


system.on_fork(after_in_child=_after_fork)
