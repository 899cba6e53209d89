"""The arena as a map: kernels from left to right, and offsets from bottom to top."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from typing import Any

from edgefuse.cli import terminal

_LEFT, _TOP, _WIDTH, _HEIGHT, _BOTTOM = 76, 10, 1200, 190, 22


def draw_arena(report: Mapping[str, Any]) -> str:
    placed = [
        tensor
        for tensor in report["tensors"]
        if tensor["role"] == "auxiliary" and tensor["parent"] is None and tensor["lifetime"]
        if tensor["offset"] is not None and tensor["nbytes"]
    ]
    if not placed:
        return "<p>No tensor is stored between kernels.</p>"
    count, total = len(report["kernels"]), report["arena_bytes"]
    column, byte, base = _WIDTH / count, _HEIGHT / total, _TOP + _HEIGHT
    parts = [
        f'<rect class="column" data-kernel="{n}" x="{_LEFT + n * column:.2f}" y="{_TOP}" '
        f'width="{column:.2f}" height="{_HEIGHT}"/>'
        for n in range(count)
    ]
    for quarter in range(5):
        y = base - quarter * _HEIGHT / 4
        parts.append(f'<path class="rule" d="M{_LEFT} {y}h{_WIDTH}"/>')
        label = terminal.size(total * quarter // 4)
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>')
    parts += [
        f'<text x="{_LEFT + (n + 0.5) * column:.2f}" y="{base + 16}" text-anchor="middle">'
        f"{n}</text>"
        for n in range(0, count, -(-count // 30))
    ]
    for n, tensor in enumerate(placed):
        (first, last), offset, nbytes = tensor["lifetime"], tensor["offset"], tensor["nbytes"]
        parts.append(
            f'<rect class="tensor shade{n % 4}" data-first="{first}" data-last="{last}" '
            f'x="{_LEFT + first * column:.2f}" y="{base - (offset + nbytes) * byte:.2f}" '
            f'width="{(last + 1 - first) * column:.2f}" height="{max(1, nbytes * byte):.2f}">'
            f"<title>{escape(tensor['name'])}\n{terminal.size(nbytes)} at offset {offset:,}, "
            f"kernels {first} to {last}</title></rect>"
        )
    size = f"{_LEFT + _WIDTH + 4} {base + _BOTTOM}"
    return f'<svg viewBox="0 0 {size}" role="img" aria-label="The arena">{"".join(parts)}</svg>'
