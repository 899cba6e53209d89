"""A compiled model, as one value."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from edgefuse.compiler.schedule import Compute, Schedule, extent_key
from edgefuse.compiler.sizes import sizes_at
from edgefuse.importers import TensorSpec
from edgefuse.options import Options
from edgefuse.program import Code, Program
from edgefuse.source.interface import Interface
from edgefuse.target import Target

if TYPE_CHECKING:
    from edgefuse.compiler.plan import Plan


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """What `ef.compile` returns: stages, programs, kernels and packed weights, with the guards
    under which they hold. It belongs to no device.

    `inputs`, `outputs`, `target`, `plan` and `export_c` are public.
    """

    schedule: Schedule
    targets: tuple[Target, ...]
    options: Options
    interface: Interface
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        kernels = sum(len(program.groups) for _, _, program in self.programs())
        return f"Module({kernels} kernels for {self.target.name})"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.interface.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.interface.outputs

    @property
    def target(self) -> Target:
        return self.targets[0]

    @cached_property
    def plan(self) -> Plan:
        """For the shapes that are built in, or else for typical ones, which a note gives."""
        from edgefuse.compiler.plan import describe

        schedule, notes = self.schedule, self.notes
        if schedule.entry.symbols:
            notes += (f"The kernels suit every size. This plan is for shapes {self.typical}.",)
        names = [spec.name for spec in self.outputs]
        return describe(schedule, self.targets, names, sizes_at(schedule, schedule.typical), notes)

    def export_c(self, folder: str | os.PathLike[str], *, name: str = "model") -> tuple[Path, Path]:
        """Writes a C library that runs the model with no Python, and gives its two files' paths.

        They are `NAME.h`, and `libNAME.a` for a processor or `NAME.c` for an OpenCL device.
        """
        from edgefuse.compiler.c_library import export

        return export(self, folder, name)

    @property
    def typical(self) -> dict[str, tuple[int, ...]]:
        """The inputs' shapes that tiles were chosen for."""
        schedule = self.schedule
        return {
            name: tuple(schedule.typical[extent_key(n, axis)] for axis in range(rank))
            for n, (name, rank) in enumerate(zip(schedule.feeds, schedule.ranks, strict=True))
        }

    def programs(self) -> Iterator[tuple[int, Compute, Program]]:
        """Each stage that a device runs, with its position and its program."""
        for position, stage in enumerate(self.schedule.stages):
            if isinstance(stage, Compute):
                assert isinstance(stage.work, Program)
                yield position, stage, stage.work

    def codes(self, device: int) -> tuple[Code, ...]:
        """The distinct kernels for one of the targets."""
        programs = [program for _, stage, program in self.programs() if stage.device == device]
        return tuple(dict.fromkeys(code for program in programs for code in program.codes))
