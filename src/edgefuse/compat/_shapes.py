"""The shapes of a model's results, which scripts ask for before they run it."""

from __future__ import annotations

from collections.abc import Mapping

from edgefuse import expr as E
from edgefuse.compiler.samples import sample_for, with_zeros
from edgefuse.compiler.sizes import sizes_at
from edgefuse.compiler.tracing import trace_fixed
from edgefuse.importers import ModelFile
from edgefuse.source.interface import Interface

Shape = tuple[int, ...]


def output_shapes(file: ModelFile, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """A size that depends on data is a typical one. Nothing is compiled."""
    schedule = trace_fixed(file, with_zeros(sample_for(Interface.of(file), inputs)))
    sizes = sizes_at(schedule, schedule.typical)
    pairs = zip(file.outputs, schedule.outputs, strict=True)
    return {
        spec.name: tuple(E.evaluate_size(size, sizes) for size in schedule.slots[n].shape)
        for spec, n in pairs
    }
