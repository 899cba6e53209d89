"""Reading an image between its pixels, at positions that may come from data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.errors import ModelError
from edgefuse.graph import Value, apply, broadcast_shapes
from edgefuse.operators.elementwise import full, unary, where
from edgefuse.operators.indexing import gather

Tap = tuple[Value, Value]
"""A whole-numbered float position along one axis, and its weight."""
_FARTHEST = float(1 << 30)
_MOST_TAPS = 256


def whole(position: Value) -> Value:
    """A NaN, or a float beyond int32, would cast to anything."""
    return apply(
        lambda a: E.select(a > -_FARTHEST, E.minimum(a, _FARTHEST), -1).cast(I32), position
    )


def nearest(position: Value) -> list[Tap]:
    return [(unary("rint", position), full((), 1, position.dtype))]


def linear(position: Value) -> list[Tap]:
    first = unary("floor", position)
    return [(first, 1 - (position - first)), (first + 1, position - first)]


def terms(image: Value, leading: Sequence[Value], taps: Sequence[Sequence[Tap]]) -> Iterator[Value]:
    """For each combination of taps, the weighted pixels of a channels-last image, or 0 outside it.

    `leading` picks along the axes before the spatial ones. All tensors end in an axis of one.
    """
    if E.volume(map(len, taps)) > _MOST_TAPS:
        raise ModelError(f"a sample would read over {_MOST_TAPS} pixels, which is the limit")
    extents = image.shape[len(leading) : -1]
    prepared = []
    for line, extent in zip(taps, extents, strict=True):
        places = [(whole(place), weight) for place, weight in line]
        prepared.append([(n, weight, (n >= 0) & (n < extent)) for n, weight in places])
    for corner in itertools.product(*prepared):
        indices, weights, insides = zip(*corner, strict=True)
        inside = functools.reduce(Value.__and__, insides)
        points = broadcast_shapes(*(x.shape for x in (*leading, *indices)))
        shape = (*points[:-1], image.shape[-1])
        pixels = gather(image, shape, [*leading, *indices], lambda at, n: (*n, at[-1]))
        yield where(inside, pixels * functools.reduce(Value.__mul__, weights), 0)


def sample(image: Value, leading: Sequence[Value], taps: Sequence[Sequence[Tap]]) -> Value:
    return functools.reduce(Value.__add__, terms(image, leading, taps))
