"""Lets a caller watch long work, such as compiling and tuning."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

Watcher = Callable[[str, float, float | None], None]
"""Takes what is being done, how many parts are finished, and how many there are, if known."""

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report(text: str, done: int, total: int) -> None:
    if watcher := _watcher.get():
        watcher(text, done, total)


@contextmanager
def on_terminal(text: str) -> Iterator[Watcher]:
    """A spinner on stderr, with a bar once there is a total. It shows on terminals only."""
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        SpinnerColumn,
        TaskProgressColumn,
        TextColumn,
        TimeElapsedColumn,
    )

    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
    with Progress(
        *columns,
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as display:
        task = display.add_task(text, total=None)
        yield lambda text, done, total: display.update(
            task, description=text, completed=done, total=total
        )


@contextmanager
def shown() -> Iterator[None]:
    """Shows what is reported inside on the terminal, if there is one and nobody else watches."""
    with ExitStack() as stack:
        if _watcher.get() is None and sys.stderr is not None and sys.stderr.isatty():
            # A cached load reports nothing, and so pays for no display.
            display = cache(lambda: stack.enter_context(on_terminal("edgefuse")))
            stack.enter_context(
                watching(lambda text, *parts: display()(f"edgefuse: {text}", *parts))
            )
        yield
