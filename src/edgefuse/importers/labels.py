"""Label files: the names of a model's classes, one to a line."""

from __future__ import annotations

import re
from collections.abc import Iterable

_COMMENT = re.compile(r"#[^#].*|//.*")
"""A lone `#` is a name in an alphabet, and `##ing` is one in a vocabulary."""
_REMARK = re.compile(r"\s+#\s.*")
_INDEX = r"""["']?(?P<index>\d{1,5})["']?"""
_NUMBERED = (
    re.compile(rf"{_INDEX}(?:\s*(?P<mark>[:,;=\t])\s*|[.)]?\s+)(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?)\s*(?P<mark>[:,;=\t])\s*{_INDEX},?"),
)
_QUOTED = re.compile(r"""(["'])(.+)\1\s*,?""")
_MOST_CLASSES = 1 << 20


class LabelError(ValueError):
    """The text does not say which name each class has. It reads on from the file's name."""


def decode(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LabelError(f"is not UTF-8 text, on line {line}: save it as UTF-8") from error
    if "\0" in text:
        raise LabelError("is not UTF-8 text: save it as UTF-8")
    return text


def meaningful_lines(text: str) -> list[str]:
    """Without comments. An empty line stays, for it may stand for a class that has no name."""
    lines = [line.strip() for line in text.splitlines()]
    kept = [_REMARK.sub("", line) for line in lines if not _COMMENT.fullmatch(line)]
    kept = kept if any(kept) else lines  # They are all names, such as `#cats`.
    while kept and not kept[-1]:
        kept.pop()
    return kept


def by_index(pairs: Iterable[tuple[int, str]]) -> list[str]:
    """The names in the order of their classes, with "" for a class that has none."""
    names: dict[int, str] = {}
    for index, name in pairs:
        if not 0 <= index < _MOST_CLASSES:
            raise LabelError(f"has the class {index}, which is out of range")
        if names.setdefault(index, name) != name:
            raise LabelError(f'names class {index} both "{names[index]}" and "{name}"')
    return [names.get(n, "") for n in range(max(names, default=-1) + 1)]


def parse_labels(text: str) -> list[str]:
    """The names, by class. The lines may all have their class before or after the name."""
    lines = meaningful_lines(text)
    named = [line for line in lines if line]
    for pattern in _NUMBERED:
        matches = {line: pattern.fullmatch(line) for line in named}
        found = [match for match in matches.values() if match]
        pairs = [(int(match["index"]), _unquoted(match["name"])) for match in found]
        indices = {index for index, _ in pairs}
        # Without a mark such as a colon, a number may be part of the name: "20 km/h".
        marked = sum(bool(match["mark"]) for match in found) > len(matches) / 2
        counted = len(matches) / 2 < len(pairs) == len(indices) and min(indices) <= 1
        if marked or counted:
            if odd := next((line for line, match in matches.items() if not match), None):
                raise LabelError(f'numbers most of its lines, but not "{odd}"')
            return by_index(pairs)
    return [_unquoted(line) for line in lines]


def _unquoted(name: str) -> str:
    match = _QUOTED.fullmatch(name)
    return match[2].replace(f"\\{match[1]}", match[1]) if match else name
