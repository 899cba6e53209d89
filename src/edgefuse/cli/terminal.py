"""What the commands print. Results go to stdout, and notes and progress to stderr.

Names come from model files, so all text is printed as text: never as markup or control codes.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from edgefuse import system
from edgefuse.errors import InputError
from edgefuse.progress import on_terminal, watching

Update = Callable[[str, float, float | None], None]
"""Reports what is being done, how much of it is done, and how much there is if that is known."""

_HARMLESS = "\u00a0\u202f\u3000\u200c\u200d"
"""Spaces and joiners that ordinary text has, though Python does not call them printable."""

_noted: set[str] = set()


def printable(text: str) -> str:
    """Escapes control codes, and the invisible characters that reorder or hide text."""
    return "".join(c if c.isprintable() or c in _HARMLESS else repr(c)[1:-1] for c in text)


def discard_output() -> None:
    """Python flushes stdout once more as it exits, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def writing() -> Iterator[None]:
    """Sends what is printed inside on its way. A full disk is an error of the command."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno == system.PIPE_CLOSED:
            raise BrokenPipeError from error
        discard_output()
        raise InputError(f"cannot write the results: {error.strerror}") from error


def stream(text: str) -> None:
    """Prints part of a running text at once, with its line breaks and tabs."""
    with writing():
        print("".join(c if c in "\n\t" else printable(c) for c in text), end="")


def line(text: str = "", style: str = "") -> None:
    if style and sys.stdout.isatty():
        Console().print(Text(printable(text), style), soft_wrap=True)
    else:
        print(printable(text))


def heading(text: str) -> None:
    line()
    line(text, "bold")


def table(
    rows: Iterable[Sequence[object]], header: Sequence[str] = (), *, right: Collection[int] = ()
) -> None:
    """Aligned columns; those numbered in `right` are flush right. No row is wrapped or cut."""
    cells = [[printable(str(cell)) for cell in row] for row in ([header] if header else [])]
    cells += [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        parts = [gaps[n] + cell if n in right else cell + gaps[n] for n, cell in enumerate(row)]
        line("  ".join(parts).rstrip(), "dim" if header and not number else "")


def message(text: str) -> None:
    print("\n".join(map(printable, text.splitlines())), file=sys.stderr)


def note(text: str) -> None:
    """Says, once in a command, what was assumed on the user's behalf."""
    if text not in _noted:
        _noted.add(text)
        message(printable(text))


def forget_notes() -> None:
    _noted.clear()


@contextmanager
def progress(text: str) -> Iterator[Update]:
    """A spinner, with a bar once there is a total. The compiler and the tuner report to it too.

    It shows on terminals only, and then goes.
    """
    with on_terminal(printable(text)) as show:

        def update(text: str, done: float, total: float | None) -> None:
            show(printable(text[:1].upper() + text[1:]), done, total)

        with watching(update):
            yield update


def size(nbytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_name(name: str) -> str:
    """TFLite's converter joins the names of all that it has folded into a node with semicolons."""
    return name.partition(";")[0]


def abridged(names: Sequence[str], width: int) -> str:
    """The last of a kernel's nodes, which is the end of its chain, and how many others it has."""
    last = short_name(names[-1]) if names else ""
    last = last if len(last) <= width else f"...{last[3 - width :]}"
    return f"{last} (+{len(names) - 1})" if len(names) > 1 else last
