"""The usual run, with as little Python as it can have.

A run of one stage on plain, dense arrays needs none of the general path's decisions.
Once that path has accepted arguments of some shapes and types, later ones are only compared.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.api.execution import on_host
from edgefuse.api.state import State
from edgefuse.api.variant import Instance, is_remote
from edgefuse.compiler.schedule import Compute
from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.runtime.workspace import Pool

_DENSE_AND_ALIGNED = 0x101
"""In `flags.num`."""


def signature(arrays: Iterable[Any]) -> tuple[Any, ...] | None:
    """What a shortcut depends on. None unless all are arrays that a kernel can use as they are."""
    parts: list[Any] = []
    for x in arrays:
        if type(x) is not np.ndarray or x.flags.num & _DENSE_AND_ALIGNED != _DENSE_AND_ALIGNED:
            return None
        parts += (x.shape, x.dtype)
    return tuple(parts)


class Shortcut:
    def __init__(self, instance: Instance, stage: Compute) -> None:
        variant, sizes = self.instance = instance
        schedule = variant.schedule
        self._executable = variant.executables[0]
        self._key, self._driver = self._executable.key(sizes), self._executable.driver
        self._imports = is_remote(self._driver)
        self._inputs = stage.inputs
        self._results = [
            (tuple(E.evaluate_size(size, sizes) for size in slot.shape), slot.dtype.numpy)
            for slot in map(schedule.slots.__getitem__, stage.outputs)
        ]
        self._names = dict(
            zip(variant.names, map(stage.outputs.index, schedule.outputs), strict=True)
        )
        self._status = None if schedule.status is None else stage.outputs.index(schedule.status)
        self._variables = [schedule.slots[before] for before, _ in schedule.variables]
        self._assigned = {
            schedule.slots[before].name: stage.outputs.index(after)
            for before, after in schedule.variables
            if after != before
        }

    @classmethod
    def of(cls, instance: Instance) -> Shortcut | None:
        schedule, executables = instance.variant.schedule, instance.variant.executables
        if len(schedule.stages) != 1 or not executables:
            return None
        if schedule.variables and is_remote(executables[0].driver):
            return None
        (stage,) = schedule.stages
        assert isinstance(stage, Compute)
        ends = [
            *schedule.outputs,
            *(after for before, after in schedule.variables if after != before),
        ]
        ends += [] if schedule.status is None else [schedule.status]
        return cls(instance, stage) if sorted(ends) == sorted(stage.outputs) else None

    def _given(self, out: Any, feeds: list[Array]) -> list[Array] | None:
        """The results' arrays, or None if `out` needs a closer look."""
        if type(out) is not dict:
            return None
        results: list[Any] = [None] * len(self._results)
        others = feeds.copy()
        for name, y in out.items():
            n = self._names.get(name)
            if n is None or type(y) is not np.ndarray or not y.flags.carray:
                return None
            if (y.shape, y.dtype) != self._results[n]:
                return None
            for x in others:
                if np.may_share_memory(x, y):
                    return None
            others.append(y)
            results[n] = y
        if len(out) < len(results):
            for n, (shape, dtype) in enumerate(self._results):
                if results[n] is None:
                    results[n] = np.empty(shape, dtype)
        return results

    def run(self, pool: Pool, state: State, feeds: list[Any], out: Any) -> dict[str, Any] | None:
        """The outputs, or None if this run must take the general path."""
        if out is None:
            results = [np.empty(shape, dtype) for shape, dtype in self._results]
        elif (given := self._given(out, feeds)) is not None:
            results = given
        else:
            return None
        if self._variables:
            with state.lock:
                values = [on_host(state.read(slot.name, slot.data)) for slot in self._variables]  # type: ignore[arg-type]
                self._launch(pool, feeds + values, results, out)
                state.commit({name: results[n] for name, n in self._assigned.items()})
        else:
            self._launch(pool, feeds, results, out)
        return {name: results[n] for name, n in self._names.items()}

    def _launch(self, pool: Pool, slots: list[Array], results: list[Array], out: Any) -> None:
        arguments: list[Any] = [slots[n] for n in self._inputs] + results
        workspaces = pool.pick()
        with workspaces.lock:
            workspace = workspaces.on(self._driver)
            if self._imports:
                fed = len(self._inputs)
                for n in [*range(fed), *(fed + self._names[name] for name in out or ())]:
                    arguments[n] = workspace.imported(n, arguments[n])
            workspace.recording(self._executable, self._key).replay.run(arguments)
        if self._status is not None and (code := int(results[self._status])):
            raise InputError(self.instance.variant.schedule.messages[code - 1])
