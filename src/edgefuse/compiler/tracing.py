"""Traces a model once for all of its sizes.

A trace starts from guesses, and finds out what the model requires of its sizes: that a mask is as
long as the tokens, say. The model is then traced again with that built in, so that the compiler
sees one symbol where there were two.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from edgefuse import expr as E
from edgefuse.compiler.schedule import Sample, Schedule, extent_key
from edgefuse.compiler.stages import schedule_of
from edgefuse.compiler.typical import Axis, first_guess, move_to_typical
from edgefuse.dtypes import DType, dtype_of
from edgefuse.errors import DeviceError, Error, NeedsDataError
from edgefuse.expr import Dim, Expr, Findings, Symbols, probing
from edgefuse.graph import Node, Trace, Value, ancestors, tracing
from edgefuse.graph import primitives as P
from edgefuse.importers import ModelFile

Inputs = Mapping[str, tuple[DType, tuple[int | Axis, ...]]]
_MOST_REFINEMENTS = 3
_MOST_FAILURES = 6


def trace_general(file: ModelFile, sample: Sample | None = None) -> Schedule:
    """A schedule in which every dynamic axis, and every size from data, is a symbol.

    It holds for `sample`, if there is one. Raises NeedsDataError if the graph itself depends on
    sizes or data that it was not given.
    """
    return _schedule(file, _dynamic_inputs(file, sample), sample or Sample({}))


def trace_fixed(file: ModelFile, sample: Sample) -> Schedule:
    """A schedule for the shapes of `sample` alone. Sizes from data are still symbols."""
    return _schedule(file, sample.types, sample)


def _dynamic_inputs(file: ModelFile, sample: Sample | None) -> Inputs:
    specs = {spec.name: spec for spec in (*file.inputs, *file.optional_inputs, *file.state)}
    names = sample.types if sample else [spec.name for spec in (*file.inputs, *file.state)]
    inputs = {}
    for position, name in enumerate(names):
        dtype, given = sample.types[name] if sample else (dtype_of(specs[name].dtype), None)
        declared = specs[name].shape
        if declared is None or (given is not None and len(given) != len(declared)):
            if given is None:
                raise NeedsDataError
            declared = (None,) * len(given)
        # A name that one input has twice mostly says no more than "dynamic".
        uses = Counter(declared)
        shape: list[int | Axis] = []
        for n, size in enumerate(declared):
            value = None if given is None else given[n]
            if isinstance(size, int):
                shape.append(size if value is None else value)
            else:
                label = size if uses[size] == 1 else None
                shape.append(Axis(extent_key(position, n), label, n, len(declared), value))
        inputs[name] = dtype, tuple(shape)
    return inputs


def _axes(inputs: Inputs) -> list[Axis]:
    return [axis for _, shape in inputs.values() for axis in shape if isinstance(axis, Axis)]


@dataclass(frozen=True)
class _Traced:
    trace: Trace
    feeds: Mapping[str, Value]
    outputs: list[Value]

    @cached_property
    def nodes(self) -> list[Node]:
        kept = [variable.value for variable in self.trace.variables.values()]
        return ancestors([*self.outputs, *kept], self.trace.effects)

    @cached_property
    def extents(self) -> set[Expr]:
        return {size for node in self.nodes for y in node.outputs for size in E.exprs(y.shape)}


def _schedule(file: ModelFile, inputs: Inputs, sample: Sample) -> Schedule:
    try:
        traced = _refined(file, inputs, replace(sample, data=None))
    except NeedsDataError:
        if sample.data is None:
            raise
        traced = _refined(file, inputs, sample)
    move_to_typical(traced.trace.symbols, _axes(inputs), traced.extents)
    return schedule_of(traced.trace, traced.feeds, traced.outputs)


def _refined(file: ModelFile, inputs: Inputs, sample: Sample) -> _Traced:
    """Traces until a trace finds out nothing new."""
    findings = Findings()
    for remaining in reversed(range(_MOST_REFINEMENTS)):
        traced = _successful(file, inputs, sample, findings)
        symbols = traced.trace.symbols
        if not remaining or not symbols.sources:
            break
        if loose := _worth_loosening(traced, _axes(inputs)):
            findings = Findings(findings.numbers, loose=findings.loose | loose)
            continue
        earlier, findings = findings, symbols.conclusions(ones=_batches(symbols, inputs))
        # An extent that seems able to be negative keeps the simplifier from cancelling divisions.
        gains_sign = findings.least != earlier.least and any(x.lo < 0 for x in traced.extents)
        if not (
            len(findings.solved) > len(earlier.solved) or gains_sign or symbols.could_settle_more()
        ):
            break
    if symbols.pinned:
        raise NeedsDataError
    return traced


def _successful(file: ModelFile, inputs: Inputs, sample: Sample, findings: Findings) -> _Traced:
    """A trace at guesses that suit the model. After a failure, one decision is reversed."""
    tried: set[Expr] = set()
    for _ in range(_MOST_FAILURES):
        symbols = Symbols(replace(findings, solved=dict(findings.solved)))
        try:
            return _trace(file, inputs, sample, symbols)
        except DeviceError:
            raise
        except Error as error:
            if not symbols.guessed:
                raise
            failure = error
        guesses = symbols.other_guesses(tried)
        if guesses is None:
            break
        findings = replace(findings, guesses=guesses)
    raise NeedsDataError from failure


def _trace(file: ModelFile, inputs: Inputs, sample: Sample, symbols: Symbols) -> _Traced:
    axes = _axes(inputs)
    named = {(axis.name, axis.value) for axis in axes if axis.name}
    names_hold = len(named) == len(dict(named))
    by_name: dict[str | None, Dim] = {}

    def extent(key: str, axis: int | Axis) -> Dim:
        if not isinstance(axis, Axis):
            return symbols.tie(key, axis)
        if axis.name and names_hold and axis.name in by_name:
            return symbols.tie(key, by_name[axis.name])
        value = first_guess(axis, axes.index(axis)) if axis.value is None else axis.value
        by_name[axis.name] = symbols.declare(key, value, is_guess=axis.value is None)
        return by_name[axis.name]

    shapes = {
        name: [extent(extent_key(position, n), axis) for n, axis in enumerate(shape)]
        for position, (name, (_, shape)) in enumerate(inputs.items())
    }
    feeds = {name: Value(shapes[name], dtype, name) for name, (dtype, _) in inputs.items()}
    trace = Trace(symbols, state=sample.state, seen=sample.seen)
    if sample.data is not None:
        trace.examples = {value: sample.data[name] for name, value in feeds.items()}
    with tracing(trace):
        return _Traced(trace, feeds, list(file.trace(feeds)))


def _batches(symbols: Symbols, inputs: Inputs) -> set[Expr]:
    return {symbols.extents[axis.key] for axis in _axes(inputs) if axis.is_batch}


def _worth_loosening(traced: _Traced, axes: list[Axis]) -> set[Expr]:
    """Axes of different names that were taken to be equal, though no product gains by it."""
    symbols = traced.trace.symbols
    named = {symbols.extents[axis.key] for axis in axes if axis.name}
    pairs = [pair for pair in symbols.meetings if named.issuperset(pair)]
    if not pairs:
        return set()
    kinds = P.Contract | P.BlockProduct | P.Loop
    products = [node for node in traced.nodes if isinstance(node.op, kinds)]
    extents = {size for node in products for x in node.inputs for size in E.exprs(x.shape)}
    busy = {name for size in extents for name in probing.symbols_in(symbols.reduced(size))}
    return {x for pair in pairs for x in pair if symbols.reduced(x) not in busy}
