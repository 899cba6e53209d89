"""Keeps Python's cycle collector out of the compiler's way.

A kernel is tens of thousands of objects that reference counts free a moment later. Left alone, the
collector walks them over and over, and then the whole heap: a fifth of the time of compiling.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from edgefuse import system

_pauses: set[object] = set()


@contextmanager
def paused_collector() -> Iterator[None]:
    """Of threads that overlap, only one that found the collector running starts it again."""
    pause = object()
    try:
        if gc.isenabled():
            _pauses.add(pause)
            gc.disable()
        yield
    finally:
        if pause in _pauses:
            gc.enable()
            _pauses.discard(pause)


def collect_recent_cycles() -> None:
    """During a pause, frees the cycles made since the last call. They may hold weights."""
    if _pauses:
        gc.collect(0)


def _resume_in_child() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


system.on_fork(after_in_child=_resume_in_child)
