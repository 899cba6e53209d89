"""Fills in the files beside this one. What comes from a model is only ever a literal in them."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from importlib.resources import files

MARK = "/* Written by edgefuse."
"""How each C file begins."""
_WIDTH = 96
_IN_C = [
    chr(n) if 32 <= n < 127 and chr(n) not in '"\\?' else f"\\{n:03o}" for n in range(256)
]  # A question mark could begin a trigraph.
_IN_C[ord("\n")] = "\\n"


def filled(file: str, name: str, **values: object) -> str:
    """The file, with `name` for `net`, and then with a value for each `$key`."""
    text = files(__package__).joinpath(file).read_text(encoding="utf-8")
    text = re.sub(r"(?<![A-Za-z$])net(?=_|\.[ach]\b)|(?<=struct )net\b|(?<=lib)net\b", name, text)
    text = re.sub(r"(?<![A-Za-z$])NET(?=_)", name.upper(), text)
    return re.sub(r"\$(\w+)", lambda found: str(values[found[1]]), text)


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def c_string(data: bytes | memoryview) -> str:
    return f'"{str(data, "latin-1").translate(_IN_C)}"'


def c_numbers(numbers: Iterable[object]) -> str:
    """The lines of an array's initializer."""
    line = ", ".join(map(str, numbers))
    return textwrap.fill(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
