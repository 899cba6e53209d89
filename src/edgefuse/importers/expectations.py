"""Checks that come before an importer unpacks or indexes something on the word of the file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from edgefuse.errors import ModelError
from edgefuse.expr import Shape
from edgefuse.graph import Value

_T = TypeVar("_T")


def shape_as(x: Value, axes: str) -> Shape:
    """The shape of `x`, which must have the named axes: `"N H W C"`, or `"... rows columns"`."""
    names = axes.split()
    if x.ndim < len(names) - 1 if "..." in names else x.ndim != len(names):
        raise ModelError(f"{x} must have the shape ({', '.join(names)})")
    return x.shape


def exactly(count: int, items: Sequence[_T], what: str) -> Sequence[_T]:
    """`items`, of which there must be `count`. `what` is their name, in the plural."""
    if len(items) != count:
        raise ModelError(f"it has {len(items)} {what}, and takes {count}")
    return items
