"""A module on its devices, with what every run needs to know of its slots worked out once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgefuse.compiler.module import Module
from edgefuse.compiler.schedule import Compute, Read, Slot
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.executable import Executable
from edgefuse.session.sizes import SizeSolver

NOWHERE = -1
"""In place of a result's number, for a slot that is none."""


@dataclass(frozen=True, slots=True)
class LoadedStage:
    executable: Executable
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, int, np.dtype[Any], int], ...]
    """Each one's number, its slot, its type, and the first of the run's results that it is."""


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
        self.variables: list[tuple[int, Slot]] = [
            (before, schedule.slots[before]) for before, _ in schedule.variables
        ]
        self.assigned: list[tuple[Slot, int]] = [
            (schedule.slots[before], after)
            for before, after in schedule.variables
            if after != before
        ]
        """The variables that a run changes, each with the slot of its next value."""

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
            position: LoadedStage(
                executables[position],
                stage.inputs,
                tuple(
                    (k, n, schedule.slots[n].dtype.numpy, firsts.get(n, NOWHERE))
                    for k, n in enumerate(stage.outputs)
                ),
            )
            for position, stage, _ in module.programs()
        }
