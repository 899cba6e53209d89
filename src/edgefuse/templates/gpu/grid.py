"""Loops, work-group numbering and choices that the GPU templates share."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from edgefuse import expr as E
from edgefuse.expr import Dim, Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext

T = TypeVar("T")


def unrolled(
    context: KernelContext, stem: str, count: int, most: int = 256
) -> AbstractContextManager[Expr]:
    """A loop for the driver to unroll. One that runs on a processor would only build slowly."""
    return context.builder.loop(
        stem, count, unroll=min(count, most) * (context.target.busy_items > 1)
    )


def place_group(context: KernelContext, shape: Sequence[Dim]) -> tuple[P.Index, list[Expr]]:
    """The work-group's index in `shape`, and the grid. Only a grid's first axis may be long."""
    count = E.as_expr(E.volume(shape))
    index = E.unflatten(ir.group_id(0, count), E.exprs(shape))
    pairs = zip(index, shape, strict=True)
    return tuple(context.builder.let("tile", at, below=n) for at, n in pairs), [count]


def typical(size: Dim) -> int:
    """The extent to choose a tile for. An empty tensor needs none, so it is at least 1."""
    return max(E.hint(size), 1)


def chosen(context: KernelContext, candidates: Sequence[T]) -> T:
    """The candidate that the tuner picked; by default, and if there are too few, the first."""
    return candidates[context.choice if context.choice < len(candidates) else 0]
