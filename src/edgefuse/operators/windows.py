"""The sliding windows of convolutions and pooling, and the images that they slide over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from edgefuse import expr as E
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.operators.movement import move_axis

Pads = Sequence[tuple[Dim, Dim]]
Padding = Pads | Literal["valid", "same", "same_lower"]
"""Amounts before and after each spatial axis. `same` puts an odd one after; `same_lower` before."""


def sliding_window(
    extents: E.Shape,
    size: Sequence[Dim],
    stride: Sequence[int] | None,
    dilation: Sequence[int] | None,
    padding: Padding,
) -> tuple[P.Window, E.Shape]:
    """A checked window over spatial `extents`, and the extents of the output."""
    rank = len(extents)
    parts = [tuple(map(int, [1] * rank if p is None else p)) for p in (size, stride, dilation)]
    if any(len(part) != rank or min(part, default=1) < 1 for part in parts):
        raise ModelError(
            f"window {parts[0]}, stride {parts[1]} and dilation {parts[2]} must each be "
            f"{rank} positive numbers"
        )
    window = P.Window(parts[0], parts[1], parts[2], (0,) * rank)
    is_same = isinstance(padding, str) and padding != "valid"
    if isinstance(padding, str):
        pads: list[tuple[Dim, Dim]] = []
        for axis, extent in enumerate(extents):
            needed = window.after(axis, extent, E.ceil_div(extent, window.stride[axis]))
            total = 0 if padding == "valid" else E.larger(needed, 0)
            lead = (total + (padding == "same_lower")) // 2
            pads.append((lead, total - lead))
        padding = pads
    if len(padding) != rank or any(amount < 0 for pair in padding for amount in pair):
        raise ModelError(f"padding {padding} does not fit {rank} spatial axes")
    shape = []
    for axis, (extent, amounts) in enumerate(zip(extents, padding, strict=True)):
        room = extent + sum(amounts) - window.span(axis)
        if is_same:
            room = extent - 1
        if not E.at_most(-window.stride[axis], room):
            raise ModelError(f"a window of {window.size} does not fit an input of {extents}")
        shape.append(room // window.stride[axis] + 1)
    return replace(window, before=tuple(pair[0] for pair in padding)), tuple(shape)


def channels_last(x: Value) -> Value:
    return move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return move_axis(x, -1, 1)
