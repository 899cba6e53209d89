"""The fused graph as a picture: each kernel one row below the last that it waits for."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

from edgefuse.cli import terminal

_WIDTH, _HEIGHT, _ACROSS, _DOWN, _MARGIN = 220, 40, 236, 62, 56
_CHARACTERS = 32


@dataclass(frozen=True)
class _Box:
    title: str
    subtitle: str
    sources: frozenset[int]
    """The boxes that write what this one reads."""
    kernel: int | None = None
    is_host: bool = False


def _boxes(report: Mapping[str, Any]) -> list[_Box]:
    tensors = {tensor["id"]: tensor for tensor in report["tensors"]}
    boxes: list[_Box] = []
    # A concatenation has several writers.
    writers: defaultdict[int, set[int]] = defaultdict(set)
    for n, kernel in enumerate(report["kernels"]):
        for read in kernel["reads"]:
            if tensors[read]["role"] in ("user", "state") and not writers[read]:
                writers[read].add(len(boxes))
                kind = "input" if tensors[read]["role"] == "user" else "state"
                boxes.append(_Box(kind, tensors[read]["name"], frozenset()))
        sources = frozenset(box for read in kernel["reads"] for box in writers[read])
        for written in kernel["writes"]:
            writers[written].add(len(boxes))
        name = re.sub(r"_[0-9a-f]{10}\b", "", kernel["name"])
        nodes = terminal.abridged(kernel["nodes"], _CHARACTERS - 6)
        boxes.append(_Box(f"{n}. {name}", nodes, sources, n, kernel["backend"] == "host"))
    written = {n: None for kernel in report["kernels"] for n in kernel["writes"]}
    outputs = [n for n in written if tensors[n]["role"] == "user"]
    return boxes + [_Box("output", tensors[n]["name"], frozenset(writers[n])) for n in outputs]


def _places(boxes: list[_Box]) -> list[tuple[int, int]]:
    """The column and row of each box. A box keeps under its sources where that place is free."""
    places: list[tuple[int, int]] = []
    next_free: Counter[int] = Counter()
    for box in boxes:
        above = [places[n] for n in box.sources]
        row = max((row + 1 for _, row in above), default=0)
        column = max(next_free[row], min((column for column, _ in above), default=0))
        next_free[row] = column + 1
        places.append((column, row))
    return places


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    (x0, y0), (x1, y1) = start, end
    if x0 == x1 and y1 - y0 > _DOWN:  # A straight line would pass behind the boxes between.
        bulge = x0 - min(_MARGIN, 14 + 8 * (y1 - y0) // _DOWN)
        y0, y1 = y0 + _HEIGHT * 2 // 3, y1 + _HEIGHT // 3
        return f"M{x0} {y0}C{bulge} {y0} {bulge} {y1} {x1} {y1}"
    x0, x1, y0 = x0 + _WIDTH // 2, x1 + _WIDTH // 2, y0 + _HEIGHT
    return f"M{x0} {y0}C{x0} {y1} {x1} {y0} {x1} {y1}"


def draw_graph(report: Mapping[str, Any]) -> str:
    boxes = _boxes(report)
    corners = [(_MARGIN + column * _ACROSS, 4 + row * _DOWN) for column, row in _places(boxes)]
    parts = [
        f'<path class="edge" d="{_edge(corners[source], corner)}"/>'
        for box, corner in zip(boxes, corners, strict=True)
        for source in sorted(box.sources)
    ]
    for box, (x, y) in zip(boxes, corners, strict=True):
        kind = "port" if box.kernel is None else "kernel host" if box.is_host else "kernel"
        choice = "" if box.kernel is None else f' data-kernel="{box.kernel}"'
        parts.append(
            f'<g class="{kind}"{choice} transform="translate({x} {y})">'
            f"<title>{escape(box.title)}\n{escape(box.subtitle)}</title>"
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
            f'<text class="title" x="8" y="17">{escape(box.title[:_CHARACTERS])}</text>'
            f'<text x="8" y="32">{escape(box.subtitle[-_CHARACTERS:])}</text></g>'
        )
    width = max((x for x, _ in corners), default=0) + _ACROSS
    height = max((y for _, y in corners), default=0) + _DOWN
    return f'<svg width="{width}" height="{height}">{"".join(parts)}</svg>'
