"""From a sample of inputs to a variant that is ready to run."""

from __future__ import annotations

import gc
from dataclasses import replace
from functools import partial

import numpy as np

from edgefuse import progress
from edgefuse.api.backends import label
from edgefuse.api.feeds import Drivers
from edgefuse.api.source import Origin
from edgefuse.api.variant import Variant
from edgefuse.api.weights import Weights, digest_of, owned
from edgefuse.compiler.partition import partition
from edgefuse.compiler.stages import Compute, Sample, trace_model, with_guards
from edgefuse.errors import DeviceError
from edgefuse.expr import Symbols
from edgefuse.graph import Graph
from edgefuse.options import Options
from edgefuse.runtime.executable import Executable
from edgefuse.target import REFERENCE

_WORTH_COLLECTING = 1 << 23
"""Bytes of model above which the graph's cycles are collected at once: they hold weights."""


class Compilation:
    def __init__(self, origin: Origin, options: Options) -> None:
        self._origin, self._options = origin, options
        self._weights = Weights()

    def variant(self, sample: Sample, varying: frozenset[str], drivers: Drivers) -> Variant:
        try:
            variant = self._compile(sample, varying, drivers)
        except MemoryError as error:
            raise DeviceError(f"the host has too little memory to compile: {error}") from error
        if None not in drivers:
            self._origin.let_go()
            if self._origin.nbytes > _WORTH_COLLECTING:
                gc.collect()
        return variant

    def _compile(self, sample: Sample, varying: frozenset[str], drivers: Drivers) -> Variant:
        progress.report("tracing", 0, 1)
        file, symbols = self._origin.open(), Symbols(frozenset() if None in drivers else varying)
        targets = [driver.target if driver else REFERENCE for driver in drivers]
        schedule = trace_model(file, sample, symbols)
        schedule = partition(schedule, targets, [label(driver) for driver in drivers])
        executables, stages = {}, list(schedule.stages)
        for position, stage in enumerate(stages):
            if isinstance(stage, Compute) and (driver := drivers[stage.device]):
                from edgefuse.compiler.pipeline import compile_graph

                assert isinstance(stage.work, Graph)
                progress.report("compiling", position, len(stages))
                program = compile_graph(stage.work, driver.target, self._options)
                constants = {
                    n: self._weights.place(driver, digest_of(data), partial(owned, data))
                    for n, data in program.constants.items()
                }
                binary = driver.compile(program.codes)
                threads = self._options.threads
                executables[position] = Executable(program, driver, binary, threads, constants)
                stages[position] = replace(stage, work=executables[position].program)
        slots = [s if s.data is None else replace(s, data=np.array(s.data)) for s in schedule.slots]
        schedule = with_guards(replace(schedule, stages=tuple(stages), slots=tuple(slots)), symbols)
        names = [spec.name for spec in file.outputs]
        return Variant(schedule, drivers, executables, symbols.observed, names)
