"""One trace of a model, loaded on its devices, and the sizes that it is right for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from edgefuse import expr as E
from edgefuse.api.feeds import Drivers
from edgefuse.api.samples import Shapes
from edgefuse.compiler.schedule import Checkpoint, Compute, HostCall, Read, Schedule, extent_key
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.executable import Executable, Sizes


def extents_by_key(shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    return {
        extent_key(position, axis): size
        for position, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
    }


def passes(checkpoint: Checkpoint, found: Mapping[str, int], sizes: Sizes) -> bool:
    """Adds what was found to `sizes`, and tests the guards."""
    sizes.update((E.symbol(key), value) for key, value in found.items())
    sizes.update((symbol, found[key]) for symbol, key in checkpoint.symbols)
    return E.guards_hold(checkpoint.guards, sizes)


def keys_of(stage: HostCall | Read) -> list[str]:
    if isinstance(stage, Read):
        return list(stage.keys)
    return [key for keys in stage.keys for key in keys if key]


def sizes_for(schedule: Schedule, shapes: Shapes, seen: Mapping[str, int]) -> Sizes | None:
    """The symbols' values for these inputs and these sizes from data. None if a guard fails."""
    if tuple(shapes) != schedule.feeds or tuple(map(len, shapes.values())) != schedule.ranks:
        return None
    sizes: Sizes = {}
    if not passes(schedule.entry, extents_by_key(list(shapes.values())), sizes):
        return None
    for stage in schedule.stages:
        if not isinstance(stage, Compute):
            if not seen.keys() >= set(keys_of(stage)):
                break
            if not passes(stage.then, {key: seen[key] for key in keys_of(stage)}, sizes):
                return None
    return sizes


def is_remote(driver: Driver | None) -> bool:
    """Whether a host array must be copied or imported before the device can use it."""
    return driver is not None and driver.target.has_work_groups


class Variant:
    def __init__(
        self,
        schedule: Schedule,
        drivers: Drivers,
        executables: Mapping[int, Executable],
        observed: Mapping[str, int],
        names: Sequence[str],
    ) -> None:
        self.schedule, self.drivers = schedule, drivers
        self.executables = executables
        """By the position of their stage."""
        self.observed = observed
        """The sizes that it was traced with."""
        self.names = names
        """Of the outputs."""
        computes = [stage for stage in schedule.stages if isinstance(stage, Compute)]
        self.writers = {n: drivers[stage.device] for stage in computes for n in stage.outputs}
        self.readers = Counter((drivers[s.device], n) for s in computes for n in s.inputs)
        """How many of a device's stages read a slot."""
        hosted = [stage for stage in schedule.stages if not isinstance(stage, Compute)]
        self.passed_on = {n for _, n in self.readers} | {
            n
            for stage in hosted
            for n in ([stage.slot] if isinstance(stage, Read) else stage.inputs)
        }
        """The slots that some stage reads."""


class Instance(NamedTuple):
    """A variant, and the values of its symbols."""

    variant: Variant
    sizes: Sizes
