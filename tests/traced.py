"""Runs the trace that the compiler gets, with its symbols, in the interpreter.

The `reference` backend traces each shape anew with constants. That would not do for a function
that builds another graph where an extent is a symbol.
"""

import numpy as np

from edgefuse.compiler.schedule import Sample
from edgefuse.compiler.sizes import extents_by_key, holds_at, sizes_at
from edgefuse.compiler.tracing import trace_general
from edgefuse.dtypes import dtype_of
from edgefuse.errors import InputError
from edgefuse.reference import run_graph
from tests.graphs import FunctionFile


class TracedModel:
    """`function`, traced for the `declared` shapes, which name the axes that vary. Without them,
    an axis varies where it differs from the first run's."""

    def __init__(self, function, declared=None):
        self.function, self.declared = function, declared
        self.first, self.schedules = None, {}

    def run(self, arrays):
        schedule, extents = self._schedule(arrays), extents_by_key(x.shape for x in arrays)
        if not holds_at(schedule, extents):
            raise InputError("the trace does not hold for these shapes")
        sizes = sizes_at(schedule, extents)
        slots = dict(enumerate(slot.data for slot in schedule.slots)) | dict(enumerate(arrays))
        for stage in schedule.stages:
            results = self.run_stage(stage.work, [slots[n] for n in stage.inputs], sizes)
            slots.update(zip(stage.outputs, results, strict=True))
        if schedule.status is not None and np.any(slots[schedule.status]):
            raise InputError("the graph refuses this data")
        return {f"y{n}": slots[slot] for n, slot in enumerate(schedule.outputs)}

    def run_stage(self, graph, arrays, sizes):
        return run_graph(graph, arrays, sizes)

    def _schedule(self, arrays):
        self.first = self.first or [x.shape for x in arrays]
        declared = self.declared or [
            tuple(n if n == first[a] else f"{a}.{n}" for a, n in enumerate(x.shape))
            for x, first in zip(arrays, self.first, strict=True)
        ]
        if (key := tuple(declared)) not in self.schedules:
            types = {f"x{n}": (dtype_of(x.dtype), x.shape) for n, x in enumerate(arrays)}
            file = FunctionFile(self.function, arrays, declared)
            self.schedules[key] = trace_general(file, None if self.declared else Sample(types))
        return self.schedules[key]
