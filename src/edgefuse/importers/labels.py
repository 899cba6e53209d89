"""Label files: the names of a model's classes, one to a line."""

from __future__ import annotations

import re

_NUMBERED = re.compile(r"(\d{1,5})(?:\s*[:,]\s*|\s+)(.+)")


def parse_labels(data: bytes) -> list[str]:
    """The names, by class. If every line starts with a different number, that is its class."""
    lines = [line.strip() for line in data.decode("utf-8-sig", "replace").rstrip().splitlines()]
    named = [line for line in lines if line]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, named) if match}
    if len(numbered) < len(named):
        return lines
    return [numbered.get(n, "") for n in range(max(numbered, default=-1) + 1)]
