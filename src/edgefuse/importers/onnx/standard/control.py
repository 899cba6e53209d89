"""Branches and loops. They stay on the device while their shapes are stable."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from edgefuse import expr as E
from edgefuse import limits
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, I64
from edgefuse.errors import InputError, ModelError
from edgefuse.expr import Dim
from edgefuse.graph import NotInLoopError, Value, constant, current_trace
from edgefuse.importers.expectations import paired, shape_as
from edgefuse.importers.onnx.accumulators import growing_sequences, growing_tensors
from edgefuse.importers.onnx.records import Graph
from edgefuse.importers.onnx.registry import Body, Ints, Item, Stacked, operator
from edgefuse.importers.onnx.tensors import element_type
from edgefuse.operators.control import Results

_Step = Callable[[Value, Sequence[Item]], tuple[Value, list[Any], list[Value]]]
"""From the step number and the carried items: whether to go on, the next items, rows to stack."""


class _ContainerError(Exception):
    """A sub-graph passes on a sequence or an empty optional, which no device loop can carry."""


class _StopsEarlyError(Exception):
    """A loop that was taken for a counted one computes its condition."""


def _tensors(items: Sequence[Item]) -> list[Value]:
    tensors = [x for x in items if isinstance(x, Value)]
    if len(tensors) != len(items):
        raise _ContainerError
    return tensors


def _flag(condition: Value) -> Value:
    is_flag = isinstance(condition, Value) and condition.dtype is BOOL
    if not is_flag or not E.agree(condition.size, 1):
        raise ModelError(f"a condition must be one bool, not {condition}")
    return ops.reshape(condition, ())


@operator("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Item, ...]:
    return tuple(ops.cond(_flag(condition), then_branch, else_branch))


@operator("Loop")
def loop(
    trips: Value | None, condition: Value | None, *first: Item, body: Body, outputs: int
) -> tuple[Item, ...]:
    def step(number: Value, carried: Sequence[Item]) -> tuple[Value, list[Any], list[Value]]:
        results = body(ops.cast(number, I64), constant(True), *carried)
        if len(results) <= len(first):
            raise ModelError(f"its body gives {len(results)} of {1 + len(first)} values")
        # The standard ignores the body's condition when the node has none. ONNX Runtime does not,
        # and that is how ONNX Script writes a `break`.
        return _flag(results[0]), results[1 : 1 + len(first)], results[1 + len(first) :]

    first = tuple(x.unstacked() if isinstance(x, Stacked) else x for x in first)
    limit = None if trips is None else ops.reshape(ops.cast(trips, I64), ())
    going = constant(True) if condition is None else _flag(condition)
    try:
        try:
            return _device_loop(step, limit, going, first, body.graph, outputs > len(first))
        except (_ContainerError, NotInLoopError):
            if not current_trace().can_read_sizes:
                raise NotInLoopError from None
        return _unrolled_loop(step, limit, going, first)
    except (ModelError, InputError):
        # A body that never runs need not fit its inputs, as when it takes a row of no detections.
        rows = body.graph.declared_outputs[1 + len(first) : 1 + outputs]
        runs = going if limit is None else going & (limit > 0)
        if not all(code for code, _ in rows) or ops.sizes_of(runs)[0]:
            raise
        return (*first, *(ops.full((0, *shape), 0, element_type(code)) for code, shape in rows))


def _device_loop(
    step: _Step, limit: Value | None, going: Value, first: Sequence[Item], body: Graph, stacks: bool
) -> tuple[Item, ...]:
    """A sequence that only grows is left out of the loop, which stacks its new tensors."""
    heads = {n: head for n in growing_sequences(body) for head in first[n : n + 1]}
    sequences = {n: head for n, head in heads.items() if isinstance(head, list)}
    tensors = [n for n in range(len(first)) if n not in sequences]
    growing = {tensors.index(n): way for n, way in growing_tensors(body).items() if n in tensors}

    def on_tensors(number: Value, carried: Sequence[Item]) -> tuple[Value, list[Any], list[Value]]:
        items = dict(zip(tensors, carried, strict=True))
        again, following, rows = step(number, [items.get(n, []) for n in range(len(first))])
        return (
            again,
            [following[n] for n in tensors],
            [*(following[n][0] for n in sequences), *rows],
        )

    start, stacks = _tensors([first[n] for n in tensors]), stacks or bool(sequences or growing)
    last, rows = _tensor_loop(on_tensors, limit, going, start, growing, stacks)
    results: dict[int, Item] = dict(zip(tensors, last, strict=True))
    for (n, head), pieces in zip(sequences.items(), rows, strict=False):
        results[n] = Stacked(head, pieces)
    return *(results[n] for n in range(len(first))), *rows[len(sequences) :]


def _always(flag: Value) -> bool:
    return flag.is_constant and bool(ops.data_of(flag))


def _tensor_loop(
    step: _Step,
    limit: Value | None,
    going: Value,
    first: list[Value],
    growing: Mapping[int, ops.Growth],
    stacks: bool,
) -> Results:
    def never_stopping(number: Value, carried: Sequence[Value]) -> Results:
        again, following, rows = step(number, carried)
        if not _always(again):
            raise _StopsEarlyError
        return _tensors(following), rows

    def within_limit(flag: Value, done: Value) -> Value:
        return flag if limit is None or count is not None else flag & (done < limit)

    def conditional(number: Value, carried: Sequence[Value]) -> Results:
        again, following, rows = step(number, carried[1:])
        return [within_limit(again, ops.cast(number, I64) + 1), *_tensors(following)], rows

    # Stacks need their length beforehand, so for them it pays to read a limit from data.
    count = _count(limit) if limit is not None and (stacks or ops.is_known(limit)) else None
    if count is not None and _always(going):
        with suppress(_StopsEarlyError):
            return ops.device_loop(never_stopping, first, count=count, growing=growing)
    start = [within_limit(going, constant(0, I64)), *first]
    shifted = {n + 1: way for n, way in growing.items()}
    last, rows = ops.device_loop(conditional, start, count=count, conditional=True, growing=shifted)
    return last[1:], rows


def _count(limit: Value) -> Dim | None:
    """Exporters give a loop that has no limit the largest int64."""
    (count,) = ops.sizes_of(limit if ops.is_known(limit) else ops.clip(limit, 0, E.LARGEST_SYMBOL))
    return None if isinstance(count, int) and count >= E.LARGEST_SYMBOL else count


def _unrolled_loop(
    step: _Step, limit: Value | None, going: Value, first: Sequence[Item]
) -> tuple[Item, ...]:
    def conditional(number: Value, carried: Sequence[Item]) -> Results:
        again, following, rows = step(number, carried[1:])
        return [again, *following], rows

    count = None if limit is None else _count(limit)
    last, stacks = ops.unrolled_loop(conditional, [going, *first], count=count, conditional=True)
    return *last[1:], *stacks


def _scan(body: Body, first: Sequence[Value], sequences: Sequence[Value]) -> Results:
    """Runs `body` along the first axis of `sequences`."""
    count: Dim = sequences[0].shape[0]
    if not all(E.agree(x.shape[0], count) for x in sequences):
        raise ModelError(f"the scanned inputs {list(sequences)} differ in length")

    def step(number: Value, state: Sequence[Value]) -> Results:
        rows = [ops.take(x, number, 0, negative="clamp") for x in sequences]
        try:
            results = _tensors(body(*state, *rows))
        except _ContainerError:
            raise ModelError("its body must give tensors") from None
        return results[: len(first)], results[len(first) :]

    return ops.loop(step, first, count=count)


def _oriented(values: Sequence[Value], directions: Ints) -> list[Value]:
    pairs = paired("its sequences and their directions", values, directions or [0] * len(values))
    return [ops.flip(x, [0]) if backwards else x for x, backwards in pairs]


def _state_count(inputs: Sequence[Value], scanned: int) -> int:
    if not 0 < scanned <= len(inputs):
        raise ModelError(f"cannot scan {scanned} of {len(inputs)} inputs")
    return len(inputs) - scanned


@operator("Scan", since=9)
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Value, ...]:
    states = _state_count(inputs, num_scan_inputs)
    pairs = paired(
        "its scan inputs and their axes", inputs[states:], scan_input_axes or [0] * num_scan_inputs
    )
    sequences = _oriented([ops.move_axis(x, axis, 0) for x, axis in pairs], scan_input_directions)
    last, stacks = _scan(body, inputs[:states], sequences)
    stacks = _oriented(stacks, scan_output_directions)
    pairs = paired("its scan outputs and their axes", stacks, scan_output_axes or [0] * len(stacks))
    return (*last, *(ops.move_axis(y, 0, axis) for y, axis in pairs))


@operator("Scan", since=8)
def batched_scan(
    lengths: Value | None, *inputs: Value, body: Body, num_scan_inputs: int, directions: Ints = ()
) -> tuple[Value, ...]:
    states = _state_count(inputs, num_scan_inputs)
    batch, longest = shape_as(inputs[states], "batch steps ...")[:2]
    if E.hint(batch) > limits.MAX_UNROLLED_STEPS:
        raise ModelError(f"a batch of {batch} is over the limit of {limits.MAX_UNROLLED_STEPS}")
    counts = [longest] * int(batch) if lengths is None else ops.sizes_of(lengths)
    results = []
    for count, *entry in paired(
        "the batch entries of its inputs", counts, *(ops.unstack(x, 0) for x in inputs)
    ):
        sequences = _oriented([ops.slice_axis(x, 0, 0, count) for x in entry[states:]], directions)
        last, stacks = _scan(body, entry[:states], sequences)
        tails = [ops.pad(y, [(0, longest - count), *[(0, 0)] * (y.ndim - 1)]) for y in stacks]
        results.append([*last, *tails])
    return tuple(ops.stack(column, 0) for column in zip(*results, strict=True))
