"""Typical sizes: those that tiles are chosen for. They follow from the model, and from no run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse.expr import Expr, Symbols, probing
from edgefuse.expr.probing import Point

_SEQUENCE = 64, 64
"""The least extent of an axis, and the least after all of the model's strides."""
_IMAGE = 320, 16
_FROM_DATA = 128
_WORDS_FOR_LENGTH = ("seq", "len", "time", "token", "frame", "sample")
_FAR = 1 << 20


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of an input."""

    key: str
    name: str | None
    position: int
    rank: int
    value: int | None
    """The sample's extent."""

    @property
    def is_batch(self) -> bool:
        name = (self.name or "").lower()
        is_length = any(word in name for word in _WORDS_FOR_LENGTH)
        return "batch" in name or (self.position == 0 and self.rank > 1 and not is_length)


def first_guess(axis: Axis, number: int) -> int:
    """Unlike any other axis or likely constant, and large enough to outlast every stride."""
    return 3 + 2 * number if axis.is_batch else 32 * (331 + 6 * number)


def move_to_typical(symbols: Symbols, axes: Sequence[Axis], extents: set[Expr]) -> None:
    """Moves each symbol as near to its typical value as the guards allow."""
    names = [name for name in symbols.sources if name not in symbols.findings.solved]
    by_key = {axis.key: axis for axis in axes}
    wanted = {
        x: int(min(max(_wanted(x, by_key.get(symbols.sources[x]), extents), x.lo), x.hi))
        for x in names
    }
    guards = symbols.constraints()
    point = _chosen_in_order(wanted, guards)
    symbols.move(_approached(wanted, guards, symbols.point) if point is None else point)


def _chosen_in_order(wanted: Point, guards: Sequence[Expr]) -> Point | None:
    """None if an early choice leaves a later symbol no value."""
    point: dict[Expr, int] = {}
    for name, target in wanted.items():
        point[name] = target
        ready = [guard for guard in guards if probing.symbols_in(guard) <= point.keys()]
        if not E.guards_hold(ready, dict(point)):
            if (value := _nearest(name, target, ready, point)) is None:
                return None
            point[name] = value
    return point


def _approached(wanted: Point, guards: Sequence[Expr], start: Point) -> Point:
    point = dict(start)
    for name in [*wanted] * 3:  # A symbol may be held back by another, which has yet to move.
        if (value := _nearest(name, wanted[name], guards, point)) is not None:
            point[name] = value
    return point


def _nearest(name: Expr, target: int, guards: Sequence[Expr], point: Point) -> int | None:
    values = probing.suitable_values([name], guards, point, [target])
    distances = np.abs(np.log(np.maximum(values, 0.01) / max(target, 0.01)))
    return int(values[distances.argmin()]) if len(values) else None


def _wanted(name: Expr, axis: Axis | None, extents: set[Expr]) -> int:
    if axis is None:
        return _FROM_DATA
    if axis.is_batch:
        return 1
    least, deepest = _IMAGE if axis.rank >= 4 else _SEQUENCE
    growths = [
        E.evaluate_size(size, {name: 2 * _FAR}) - E.evaluate_size(size, {name: _FAR})
        for size in extents
        if probing.symbols_in(size) == {name}
    ]
    stride = round(_FAR / min([n for n in growths if n > 0], default=_FAR))
    return max(least, deepest * stride)
