"""The shapes of a model's results, which scripts ask for before they run it."""

from __future__ import annotations

from collections.abc import Mapping

from edgefuse import expr as E
from edgefuse.api.samples import sample_for, with_zeros
from edgefuse.api.source import Interface
from edgefuse.compiler.stages import trace_model
from edgefuse.importers import ModelFile

Shape = tuple[int, ...]


def output_shapes(file: ModelFile, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """A size that depends on data is the one for inputs of zeros. Nothing is compiled."""
    sample = with_zeros(sample_for(Interface.of(file), inputs))
    symbols = E.Symbols(frozenset())
    schedule = trace_model(file, sample, symbols)
    sizes = {E.symbol(key): size for key, size in symbols.observed.items()} | symbols.values
    pairs = zip(file.outputs, schedule.outputs, strict=True)
    return {
        spec.name: tuple(E.evaluate_size(size, sizes) for size in schedule.slots[n].shape)
        for spec, n in pairs
    }
