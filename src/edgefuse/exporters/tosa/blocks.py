"""Lays out the steps that are needed as named records, or says which ones TOSA lacks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.exporters.tosa.elements import WIDE
from edgefuse.exporters.tosa.steps import REFUSED, Ref, Region, Step
from edgefuse.importers.tosa import OPERATORS
from edgefuse.importers.tosa.records import DTYPES, MAX_RANK, Block, Operation, Tensor, encode

_PLACES_LISTED = 20
_UNNAMED = "the graph"


@dataclass(frozen=True)
class State:
    """A variable: its first data, what stands for it when a run starts, and what the run leaves."""

    name: str
    initial: Array
    entry: Ref
    final: Ref


def _needed(refs: Sequence[Ref]) -> list[Step]:
    found: set[Step] = set()
    pending = list(refs)
    while pending:
        step = pending.pop().step
        if step is not None and step not in found:
            found.add(step)
            pending.extend(step.inputs)
    return sorted(found, key=lambda step: step.serial)


def _lacking(ref: Ref) -> str | None:
    if ref.type not in DTYPES:
        return WIDE if ref.type == "INT64" else f"the type {ref.type}"
    if len(ref.shape) > MAX_RANK:
        return f"a tensor with over {MAX_RANK} axes"
    return "an empty tensor" if 0 in ref.shape and ref.type != "SHAPE" else None


def _fault(step: Step) -> str | None:
    if step.operator == REFUSED:
        return str(step.attributes["reason"])
    for ref in (*step.inputs, *step.outputs):
        if reason := _lacking(ref):
            return reason
    inputs, outputs = ([ref.type for ref in side] for side in (step.inputs, step.outputs))
    if OPERATORS[step.operator].accepts(inputs, outputs):
        return None
    return f"{step.operator} from {' and '.join(dict.fromkeys(inputs[:2]))} to {outputs[0]}"


def _faults(refs: Sequence[Ref]) -> Iterator[tuple[str, str]]:
    for step in _needed(refs):
        if reason := _fault(step):
            places = [f'node "{name}"' for name in step.origin]
            yield from ((place, reason) for place in places or [_UNNAMED])
        for region in step.attributes.values():
            if isinstance(region, Region):
                yield from _faults(region.outputs)


def refuse_faults(interface: Mapping[str, Ref], others: Sequence[Ref]) -> None:
    """Raises one error for all that TOSA lacks. `interface` is by what to call each tensor."""
    faults = {place: reason for place, ref in interface.items() if (reason := _lacking(ref))}
    for place, reason in _faults([*interface.values(), *others]):
        faults.setdefault(place, reason)
    if len(faults) > 1:
        faults.pop(_UNNAMED, None)
    places: dict[str, list[str]] = {}
    for place, reason in faults.items():
        places.setdefault(reason, []).append(place)
    parts = [
        f"{reason}, in {', '.join(names[:_PLACES_LISTED])}"
        + f" and {len(names) - _PLACES_LISTED} more" * (len(names) > _PLACES_LISTED)
        for reason, names in places.items()
    ]
    if parts:
        raise ModelError(f"TOSA 1.0 cannot express {'; '.join(parts)}")


class _BlockWriter:
    def __init__(self, blocks: list[Block], fresh: Iterator[str]) -> None:
        self._blocks, self._fresh = blocks, fresh
        self._tensors: dict[str, Tensor] = {}
        self._operations: list[Operation] = []
        self._names: dict[Ref, str] = {}
        self._written: dict[Any, tuple[str, ...]] = {}
        """Equal constants and equal steps are written once."""

    def _declare(self, ref: Ref, name: str | None = None, data: bytes = b"") -> str:
        name = next(self._fresh) if name is None else name
        self._tensors[name] = Tensor(name, ref.type, ref.shape, data)
        return name

    def _name(self, ref: Ref) -> str:
        if ref not in self._names:
            assert ref.data is not None
            data = encode(ref.data, ref.type)
            key = (ref.type, ref.shape, data)
            if key not in self._written:
                self._written[key] = (self._declare(ref, data=data),)
                operator = "CONST_SHAPE" if ref.type == "SHAPE" else "CONST"
                self._operations.append(Operation(operator, (), self._written[key]))
            self._names[ref] = self._written[key][0]
        return self._names[ref]

    def _write(self, step: Step, wanted: dict[Ref, str]) -> None:
        inputs = tuple(map(self._name, step.inputs))
        shapes = tuple((y.type, y.shape) for y in step.outputs)
        key = (step.operator, inputs, shapes, *step.attributes.items())
        if key not in self._written:
            attributes = {
                name: self._callee(value) if isinstance(value, Region) else value
                for name, value in step.attributes.items()
            }
            self._written[key] = tuple(self._declare(y, wanted.get(y)) for y in step.outputs)
            self._operations.append(
                Operation(step.operator, inputs, self._written[key], attributes)
            )
        self._names.update(zip(step.outputs, self._written[key], strict=True))

    def _callee(self, region: Region) -> str:
        name = next(self._fresh)
        inputs, outputs = (
            {next(self._fresh): ref for ref in side} for side in (region.inputs, region.outputs)
        )
        _BlockWriter(self._blocks, self._fresh).block(name, inputs, outputs)
        return name

    def _copy(self, source: str, destination: str) -> None:
        self._operations.append(Operation("IDENTITY", (source,), (destination,)))

    def block(
        self,
        name: str,
        inputs: Mapping[str, Ref],
        outputs: Mapping[str, Ref],
        states: Sequence[State] = (),
    ) -> None:
        self._names = {ref: self._declare(ref, label) for label, ref in inputs.items()}
        kept = [next(self._fresh) for _ in states]
        for label, state in zip(kept, states, strict=True):
            type, data = state.entry.type, encode(state.initial, state.entry.type)
            self._tensors[label] = Tensor(label, type, state.entry.shape, data, state.name)
            self._names[state.entry] = self._declare(state.entry)
            self._copy(label, self._names[state.entry])
        wanted = {ref: label for label, ref in outputs.items() if label not in inputs}
        for step in _needed([*outputs.values(), *(state.final for state in states)]):
            self._write(step, wanted)
        for label, ref in outputs.items():
            if label not in self._tensors:
                self._copy(self._name(ref), self._declare(ref, label))
        for label, state in zip(kept, states, strict=True):
            self._copy(self._name(state.final), label)
        self._blocks.append(
            Block(name, tuple(self._operations), self._tensors, tuple(inputs), tuple(outputs))
        )


def lay_out(
    inputs: Mapping[str, Ref], outputs: Mapping[str, Ref], states: Sequence[State]
) -> list[Block]:
    """The main block, and then those that it calls."""
    names = (f"t{n}" for n in itertools.count())
    blocks: list[Block] = []
    fresh = (name for name in names if name not in inputs and name not in outputs)
    _BlockWriter(blocks, fresh).block("main", inputs, outputs, states)
    return blocks[::-1]
