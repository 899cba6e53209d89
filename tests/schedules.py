"""Runs a traced model in NumPy at any sizes, testing its guards on the way."""

import numpy as np

from edgefuse import expr as E
from edgefuse.compiler.schedule import Compute, Read, Sample, extent_key
from edgefuse.dtypes import dtype_of
from edgefuse.errors import InputError
from edgefuse.reference import run_graph


class BrokenGuardError(Exception):
    def __init__(self, guard, seen):
        super().__init__(f"{guard} does not hold")
        self.guard, self.seen = guard, seen


def _enter(checkpoint, found, sizes, seen):
    sizes.update((E.symbol(key), value) for key, value in found.items())
    sizes.update((symbol, found[key]) for symbol, key in checkpoint.symbols)
    for guard in checkpoint.guards:
        if not E.evaluate_size(guard, sizes):
            raise BrokenGuardError(guard, seen)


def sample_of(feeds, seen=None):
    types = {name: (dtype_of(x.dtype), x.shape) for name, x in feeds.items()}
    return Sample(types, feeds, seen=seen or {})


def assert_typical_sizes_fit(schedule):
    sizes, later = {}, [stage.then for stage in schedule.stages if not isinstance(stage, Compute)]
    for checkpoint in (schedule.entry, *later):
        _enter(checkpoint, schedule.typical, sizes, {})


def interpret(schedule, arrays):
    """The outputs, for one array for each of the schedule's feeds."""
    slots = [*arrays, *(slot.data for slot in schedule.slots[len(arrays) :])]
    extents = {extent_key(n, a): k for n, x in enumerate(arrays) for a, k in enumerate(x.shape)}
    sizes, seen = {}, {}
    _enter(schedule.entry, extents, sizes, seen)
    for stage in schedule.stages:
        if isinstance(stage, Read):
            found = dict(zip(stage.keys, slots[stage.slot].ravel().tolist(), strict=True))
        else:
            inputs = [slots[n] for n in stage.inputs]
            if isinstance(stage, Compute):
                results = run_graph(stage.work, inputs, sizes)
            else:
                results = stage.function(*inputs)
            for n, result in zip(stage.outputs, results, strict=True):
                slots[n] = np.asarray(result)
            if isinstance(stage, Compute):
                continue
            pairs = zip(stage.keys, results, strict=True)
            found = {key: y.shape[a] for keys, y in pairs for a, key in enumerate(keys) if key}
        seen.update(found)
        _enter(stage.then, found, sizes, seen)
    if schedule.status is not None and (code := int(slots[schedule.status])):
        raise InputError(schedule.messages[code - 1])
    return [slots[n] for n in schedule.outputs]
