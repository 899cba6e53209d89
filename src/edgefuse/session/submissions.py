"""Runs that go on while their caller does something else.

Each is an ordinary run in another thread. It has an arena of its own, and on a GPU that thread has
its own queue of commands, so one run's copies overlap another's kernels.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any


class Submissions:
    """The threads start when they are needed, and end once this object has gone."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._start()

    def _start(self) -> None:
        self._process, self._inside = os.getpid(), threading.local()
        self._together = ThreadPoolExecutor(self._at_once, "edgefuse-run")
        marking = self._inside, "is_worker", True
        self._in_turn = ThreadPoolExecutor(1, "edgefuse-run", setattr, marking)
        self._waiting: set[Future[Any]] = set()

    def add(self, run: Callable[[], Any], *, in_turn: bool) -> Future[Any]:
        if self._process != os.getpid():  # A fork leaves the threads behind.
            self._start()
        if not in_turn:
            return self._together.submit(run)
        future = self._in_turn.submit(run)
        self._waiting.add(future)
        future.add_done_callback(self._waiting.discard)
        return future

    def settle(self) -> None:
        """Waits for the runs that take turns. Their own callbacks cannot, and so do not."""
        if self._waiting and self._process == os.getpid() and not vars(self._inside):
            wait(self._waiting.copy())
