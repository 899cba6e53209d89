"""Label files: the names of a model's classes, one to a line."""

from __future__ import annotations

import re

_NUMBERED = re.compile(r"(\d{1,5})(?:\s*[:,;]\s*|[.)]?\s+)(.+)")


def parse_labels(data: bytes) -> list[str]:
    """The names, by class. Lines may all start with their class, counted from 0 or 1."""
    lines = [line.strip() for line in data.decode("utf-8-sig", "replace").rstrip().splitlines()]
    named = [line for line in lines if line]
    numbered = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, named) if match}
    if len(numbered) < len(named) or min(numbered, default=0) > 1:
        return lines
    return [numbered.get(n, "") for n in range(max(numbered, default=-1) + 1)]
