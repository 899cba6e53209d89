"""Checks that come before an importer unpacks or indexes something on the word of the file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Shape
from edgefuse.graph import Value

_T = TypeVar("_T")
_Count = TypeVar("_Count", bound=Dim)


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


def paired(what: str, *lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    """`zip` of lists that the file gives, which must be equally long. `what` names them all."""
    lengths = [len(items) for items in lists]
    if len(set(lengths)) > 1:
        raise ModelError(f"{what} must be equally many, not {', '.join(map(str, lengths))}")
    return list(zip(*lists, strict=True))


def positive(what: str, number: _Count) -> _Count:
    """`number`, which something is about to be divided by."""
    if not E.at_most(1, number):
        raise ModelError(f"{what} must be positive, not {number}")
    return number


def size_in(x: Value) -> Dim:
    """The one integer that `x` must hold."""
    return ops.sizes_of(_single(x))[0]


def number_in(x: Value) -> Any:
    """The one number that `x` must hold. The graph is then valid only for that number."""
    return ops.data_of(_single(x)).item()


def _single(x: Value) -> Value:
    if not E.shapes_agree(x.shape, [1] * x.ndim):
        raise ModelError(f"{x} must hold one number")
    return x
