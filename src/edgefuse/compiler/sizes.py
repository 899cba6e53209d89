"""The values of a schedule's symbols. A key names an input's extent, or a size read from data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from edgefuse import expr as E
from edgefuse.compiler.schedule import (
    Checkpoint,
    Compute,
    HostCall,
    Read,
    Sample,
    Schedule,
    extent_key,
)

Sizes = dict[E.Expr, int]


def extents_by_key(shapes: Iterable[tuple[int, ...]]) -> dict[str, int]:
    return {
        extent_key(position, axis): size
        for position, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
    }


def keys_of(stage: HostCall | Read) -> list[str]:
    if isinstance(stage, Read):
        return list(stage.keys)
    return [key for keys in stage.keys for key in keys if key]


def _checkpoints(schedule: Schedule, stop: int | None = None) -> list[Checkpoint]:
    hosted = [stage for stage in schedule.stages[:stop] if not isinstance(stage, Compute)]
    return [schedule.entry, *(stage.then for stage in hosted)]


def known_symbols(schedule: Schedule, position: int) -> tuple[E.Expr, ...]:
    """Those that have a value when the stage at `position` starts."""
    return tuple(x for each in _checkpoints(schedule, position) for x, _ in each.symbols)


def sizes_of_sample(schedule: Schedule, sample: Sample | None) -> dict[str, int]:
    """By key: what the sample gives, and the typical sizes for the rest."""
    if sample is None:
        return schedule.typical
    given = extents_by_key(shape for _, shape in sample.types.values())
    return {**schedule.typical, **given, **sample.seen}


def sizes_at(schedule: Schedule, values: Mapping[str, int]) -> Sizes:
    """The symbols' values, given one for every key."""
    sizes = {E.symbol(key): value for key, value in values.items()}
    sizes.update((x, values[key]) for each in _checkpoints(schedule) for x, key in each.symbols)
    return sizes


def holds_at(schedule: Schedule, values: Mapping[str, int]) -> bool:
    sizes = sizes_at(schedule, values)
    return all(E.guards_hold(each.guards, sizes) for each in _checkpoints(schedule))
