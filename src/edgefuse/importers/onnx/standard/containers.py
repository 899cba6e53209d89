"""Sequences and optionals. They exist only in the trace: a sequence is a list, or `Stacked`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse import expr as E
from edgefuse import limits
from edgefuse import operators as ops
from edgefuse.dtypes import I64
from edgefuse.errors import ModelError
from edgefuse.graph import Value, as_value, constant
from edgefuse.importers.expectations import paired, size_in
from edgefuse.importers.onnx.registry import Body, Item, Stacked, operator

if TYPE_CHECKING:
    from onnx import TypeProto


def _position(position: Value, length: int, last: int) -> int:
    n = size_in(position)
    if not (E.at_most(-length, n) and E.at_most(n, last)):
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
def length(sequence: list[Value] | Stacked) -> Value:
    if isinstance(sequence, Stacked):
        return as_value(len(sequence.head) + sequence.rows.shape[0], I64)
    return constant(len(sequence), I64)


@operator("SequenceAt")
def element(sequence: list[Value] | Stacked, position: Value) -> Value:
    if isinstance(sequence, Stacked):
        if not sequence.head:
            return ops.take(sequence.rows, ops.reshape(position, ()), 0)
        sequence = sequence.unstacked()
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
def mapped(
    sequence: list[Value], *others: Value | list[Value], body: Body, outputs: int
) -> tuple[Item, ...]:
    columns = [x if isinstance(x, list) else [x] * len(sequence) for x in others]
    rows = [body(*row) for row in paired("the tensors in its sequences", sequence, *columns)]
    return tuple([row[n] for row in rows] for n in range(outputs))


@operator("ConcatFromSequence")
def joined(sequence: list[Value] | Stacked, *, axis: int, new_axis: int = 0) -> Value:
    if not isinstance(sequence, Stacked):
        return (ops.stack if new_axis else ops.concat)(sequence, axis)
    head, rows = sequence.head, sequence.rows
    if new_axis:
        axis = ops.axis_of(axis, rows.ndim)
        head, rows = [ops.expand_dims(x, [axis]) for x in head], ops.expand_dims(rows, [axis + 1])
    return ops.Growth(axis).join(head, rows)


@operator("SplitToSequence")
def parts(
    x: Value, split: Value | None, *, axis: int = 0, keepdims: int = 1
) -> list[Value] | Stacked:
    if split is None:
        rows = ops.move_axis(x, axis, 0)
        return Stacked([], ops.expand_dims(rows, [ops.axis_of(axis, x.ndim) + 1] * bool(keepdims)))
    if split.ndim:
        return ops.split(x, ops.sizes_of(split), axis)
    chunk = size_in(split)
    if chunk < 1:
        raise ModelError(f"cannot split into parts of {chunk}")
    extent = x.shape[ops.axis_of(axis, x.ndim)]
    whole, rest = int(extent // chunk), extent % chunk
    _check_length(whole)
    return ops.split(x, [chunk] * whole + [rest] * bool(rest), axis)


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
