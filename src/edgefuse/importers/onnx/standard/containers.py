"""Sequences and optionals. They exist only in the trace: a sequence is a list of tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse import limits
from edgefuse import operators as ops
from edgefuse.dtypes import I64
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.importers.expectations import paired, size_in
from edgefuse.importers.onnx.registry import Body, Item, operator

if TYPE_CHECKING:
    from onnx import TypeProto


def _position(position: Value, length: int, last: int) -> int:
    n = size_in(position)
    if not -length <= n <= last:
        raise ModelError(f"position {n} is outside a sequence of {length}")
    return int(n + length if n < 0 else n)


def _check_length(length: int) -> None:
    if length > limits.MAX_UNROLLED_STEPS:
        raise ModelError(
            f"a sequence of {length:,} tensors is over the limit of {limits.MAX_UNROLLED_STEPS:,}"
        )


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceConstruct")
def construct(*tensors: Value) -> list[Value]:
    _check_length(len(tensors))
    return list(tensors)


@operator("SequenceLength")
def length(sequence: list[Value]) -> Value:
    return constant(len(sequence), I64)


@operator("SequenceAt")
def element(sequence: list[Value], position: Value) -> Value:
    if ops.is_known(position) or len({(x.dtype, x.shape) for x in sequence}) != 1:
        return sequence[_position(position, len(sequence), len(sequence) - 1)]
    return ops.take(ops.stack(sequence, 0), ops.reshape(position, ()), 0)


@operator("SequenceInsert")
def insert(sequence: list[Value], x: Value, position: Value | None) -> list[Value]:
    end = len(sequence)
    _check_length(end + 1)
    n = end if position is None else _position(position, end, end)
    return [*sequence[:n], x, *sequence[n:]]


@operator("SequenceErase")
def erase(sequence: list[Value], position: Value | None) -> list[Value]:
    n = _position(constant(-1) if position is None else position, len(sequence), len(sequence) - 1)
    return [*sequence[:n], *sequence[n + 1 :]]


@operator("SequenceMap")
def mapped(sequence: list[Value], *others: Item, body: Body, outputs: int) -> tuple[Item, ...]:
    columns = [x if isinstance(x, list) else [x] * len(sequence) for x in others]
    rows = [body(*row) for row in paired("the tensors in its sequences", sequence, *columns)]
    return tuple([row[n] for row in rows] for n in range(outputs))


@operator("ConcatFromSequence")
def joined(sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return (ops.stack if new_axis else ops.concat)(sequence, axis)


@operator("SplitToSequence")
def parts(x: Value, split: Value | None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    if split is not None and split.ndim:
        return ops.split(x, ops.sizes_of(split), axis)
    chunk = 1 if split is None else size_in(split)
    if chunk < 1:
        raise ModelError(f"cannot split into parts of {chunk}")
    extent = x.shape[ops.axis_of(axis, x.ndim)]
    whole, rest = int(extent // chunk), extent % chunk
    _check_length(whole)
    pieces = ops.split(x, [chunk] * whole + [rest] * bool(rest), axis)
    return pieces if keepdims or split is not None else [ops.squeeze(y, [axis]) for y in pieces]


@operator("Optional")
def optional(x: Item, *, type: TypeProto | None = None) -> Item:
    return x


@operator("OptionalHasElement")
def has_element(x: Item) -> Value:
    return constant(x is not None)


@operator("OptionalGetElement")
def get_element(x: Item) -> Item:
    if x is None:
        raise ModelError("the optional is empty")
    return x
