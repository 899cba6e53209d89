"""Writes a model as TOSA 1.0, from its primitives: every format and operator exports alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from edgefuse.dtypes import DType, dtype_of
from edgefuse.errors import Error, InputError
from edgefuse.exporters.tosa import steps as S
from edgefuse.exporters.tosa.blocks import State, lay_out, refuse_faults
from edgefuse.exporters.tosa.elements import operation
from edgefuse.exporters.tosa.scope import Scope, shape_of
from edgefuse.exporters.tosa.steps import Ref
from edgefuse.exporters.tosa.storage import offset_of, type_of
from edgefuse.exporters.tosa.translation import translate
from edgefuse.exporters.tosa.writing import serialize
from edgefuse.graph import Trace, Value, ancestors, tracing
from edgefuse.importers import ModelFile, TensorSpec

__all__ = ["export"]


def export(file: ModelFile, shapes: Mapping[str, Sequence[int]] | None = None) -> bytes:
    """The model for inputs of these shapes, or of those in the file.

    A ModelError names the nodes that TOSA cannot express.
    """
    feeds = _feeds(file, shapes or {})
    # With data to go on, the trace gets past sizes that depend on data, and all can be named.
    zeros = {x: np.broadcast_to(np.zeros((), x.dtype.numpy), shape_of(x)) for x in feeds.values()}
    with tracing(Trace(examples=zeros)) as trace:
        try:
            results = list(file.trace(feeds))
        except Error:
            refuse_faults({}, _readings(trace))  # The zeros may be what the model cannot take.
            raise
    variables = list(trace.variables.values())

    scope = Scope(trace.symbols.values)
    entries = {
        x: Ref(type_of(x.dtype), shape_of(x))
        for x in (*feeds.values(), *(kept.entry for kept in variables))
    }
    for x, ref in entries.items():
        scope.bind(x, _flipped(ref, x.dtype))
    translate(scope, ancestors([*results, *(kept.value for kept in variables)]))

    inputs = {name: entries[x] for name, x in feeds.items()}
    outputs = {
        spec.name: _flipped(scope.stored(y), y.dtype)
        for spec, y in zip(file.outputs, results, strict=True)
    }
    states = [
        State(
            kept.name,
            kept.initial,  # type: ignore[arg-type]
            entries[kept.entry],
            _flipped(scope.stored(kept.value, entries[kept.entry].type), kept.value.dtype),
        )
        for kept in variables
    ]
    interface = {
        **{f'input "{name}"': ref for name, ref in inputs.items()},
        **{f'output "{name}"': ref for name, ref in outputs.items()},
        **{f'variable "{state.name}"': state.final for state in states},
    }
    refuse_faults(interface, _readings(trace))
    return serialize(lay_out(inputs, outputs, states))


def _readings(trace: Trace) -> list[Ref]:
    """A refusal for each node that read sizes from data."""
    readings = []
    for node in trace.effects:
        with tracing(Trace(origin=node.origin)):
            readings.append(S.refused("shapes or options that depend on data", [], "INT32", ()))
    return readings


def _flipped(x: Ref, dtype: DType) -> Ref:
    """Between the bits of an unsigned tensor, which the caller sees, and its stored form."""
    offset = offset_of(dtype)
    return operation("xor", [x, S.constant(-offset, x.type)], x.type) if offset else x


def _feeds(file: ModelFile, shapes: Mapping[str, Sequence[int]]) -> dict[str, Value]:
    specs = [*file.inputs, *(spec for spec in file.optional_inputs if spec.name in shapes)]
    names = [spec.name for spec in specs]
    for name in shapes:
        if name not in names:
            raise InputError(f'the model has no input "{name}"; its inputs are {names}')
    return {
        spec.name: Value(
            _shape(spec, shapes.get(spec.name, file.stored_shapes.get(spec.name))),
            dtype_of(spec.dtype),
            spec.name,
        )
        for spec in specs
    }


def _shape(spec: TensorSpec, given: Sequence[int] | None) -> Sequence[int]:
    fixed = {axis: n for axis, n in enumerate(spec.shape or ()) if isinstance(n, int)}
    if given is None:
        if spec.shape is None or len(fixed) < len(spec.shape):
            raise InputError(f'input "{spec.name}" has the dynamic shape {spec.shape}; give it one')
        return list(fixed.values())
    if min(given, default=1) < 1:
        raise InputError(f'input "{spec.name}" cannot be {tuple(given)}: TOSA has no empty tensors')
    if spec.shape is not None and (
        len(given) != len(spec.shape) or any(given[axis] != n for axis, n in fixed.items())
    ):
        raise InputError(f'input "{spec.name}" of shape {spec.shape} cannot be {tuple(given)}')
    return given
