"""A module on its devices, with what every run needs to know of its slots worked out once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from edgefuse.compiler.module import Module
from edgefuse.compiler.schedule import Compute, Read
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.executable import Executable
from edgefuse.session.sizes import SizeSolver

NOWHERE = -1
"""In place of a result's number, for a slot that is none."""


@dataclass(frozen=True, eq=False)
class Updated:
    """Variables that a stage updates in place, and that always have one shape."""

    names: tuple[str, ...]
    slots: tuple[int, ...]
    order: tuple[int, ...]
    shape: int
    """The number of their next shape, among the stage's."""


@dataclass(frozen=True, slots=True)
class LoadedStage:
    executable: Executable
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, int, np.dtype[Any], int], ...]
    """Each one's number, its slot, its type, and the first of the run's results that it is."""
    updated: tuple[Updated, ...]
    """They follow `inputs`."""
    assigned: tuple[tuple[int, str, np.dtype[Any], int], ...]
    """On a GPU, the outputs that are next values of variables: each one's number, the variable's
    name, its type and its result."""
    checked: tuple[tuple[int, int, int | None], ...]
    """If it updates variables, all the run's results: each one's number, its slot, and which of the
    stage's outputs it is."""


class LoadedModule:
    """A run's results are the model's outputs, and then the next values of its variables."""

    def __init__(
        self, module: Module, drivers: Sequence[Driver], executables: Mapping[int, Executable]
    ) -> None:
        self.module, self.drivers = module, drivers
        self.schedule = schedule = module.schedule
        self.sizes = SizeSolver(schedule)
        self.names = [spec.name for spec in module.outputs]
        self.initial: list[Any] = [slot.data for slot in schedule.slots[len(schedule.feeds) :]]
        """The slots after the inputs, before a run."""
        slots, variables = schedule.slots, schedule.variables
        self.has_variables = bool(variables)
        self.own = [
            (x.before, slots[x.before]) for x in variables if slots[x.before].data is not None
        ]
        """The file's own variables. The others are feeds."""
        self.read = [x.before for x in variables if x.order is None]
        """The slots of the variables that stages take as they take any input."""
        self.assigned: list[tuple[str, int]] = [
            (schedule.slots[x.before].name, x.after)
            for x in schedule.variables
            if x.after != x.before and x.order is None
        ]
        """The variables that a run computes anew, each with the slot of its next value."""

        computes = [stage for stage in schedule.stages if isinstance(stage, Compute)]
        self.writers = {n: drivers[stage.device] for stage in computes for n in stage.outputs}
        self.readers = Counter((drivers[s.device], n) for s in computes for n in s.inputs)
        """How many of a device's stages read a slot."""
        self.passed_on = {
            n for s in schedule.stages for n in ([s.slot] if isinstance(s, Read) else s.inputs)
        }
        """The slots that some stage reads."""

        ends = [*schedule.outputs, *(after for _, after in self.assigned)]
        firsts = {slot: number for number, slot in reversed(list(enumerate(ends)))}
        keys = [*self.names, *range(len(self.assigned))]
        self.results = [
            (k, keys[k], n, n in self.writers and firsts[n] == k) for k, n in enumerate(ends)
        ]
        """Each one's number; its key, which is an output's name or a position in `assigned`; its
        slot; and whether its array is made for it, and so can be given away."""
        self.no_places: list[Any] = [None] * (len(ends) + 1)
        """One for each result, and a last one for `NOWHERE`."""
        self.stages = {
            position: self._stage(stage, executables[position], firsts)
            for position, stage, _ in module.programs()
        }
        queued = (at for at, x in self.stages.items() if not x.executable.driver.is_host)
        self.last_queued = max(queued, default=None)
        """The position of the last stage that the host only waits for."""

    def _stage(
        self, stage: Compute, executable: Executable, firsts: Mapping[int, int]
    ) -> LoadedStage:
        schedule, slots, count = self.schedule, self.schedule.slots, len(stage.outputs)
        outputs = tuple(
            (k, n, slots[n].dtype.numpy, firsts.get(n, NOWHERE))
            for k, n in enumerate(stage.outputs)
        )
        shapes = schedule.shapes_after(stage)
        variables, updated = schedule.updated_by(stage), []
        for (_, after, order), run in groupby(
            variables, lambda x: (slots[x.before].shape, slots[x.after].shape, x.order or ())
        ):
            numbers = tuple(x.before for x in run)
            names = tuple(slots[n].name for n in numbers)
            updated.append(Updated(names, numbers, order, shapes.index(after, count)))
        assigned = tuple(
            (stage.outputs.index(n), name, slots[n].dtype.numpy, result)
            for result, (name, n) in enumerate(self.assigned, len(self.names))
            if n in stage.outputs and not executable.driver.is_host
        )
        inputs = stage.inputs[: len(stage.inputs) - len(variables)]
        made = {n: k for k, n in enumerate(stage.outputs)}
        checked = tuple((k, n, made.get(n)) for k, _, n, _ in self.results if updated)
        return LoadedStage(executable, inputs, outputs, tuple(updated), assigned, checked)
