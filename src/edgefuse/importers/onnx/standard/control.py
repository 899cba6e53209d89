"""Branches and loops. They stay on the device while their shapes are stable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from edgefuse import expr as E
from edgefuse import limits
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, I32, I64
from edgefuse.errors import InputError, ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, constant
from edgefuse.importers.expectations import paired, shape_as, size_in
from edgefuse.importers.onnx.registry import Body, Ints, Item, operator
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
    if condition.dtype is not BOOL or condition.size != 1:
        raise ModelError(f"a condition must be one bool, not {condition}")
    return ops.reshape(condition, ())


@operator("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Item, ...]:
    taken = _flag(condition)
    if not ops.is_known(taken):
        try:
            return tuple(
                ops.cond(taken, lambda: _tensors(then_branch()), lambda: _tensors(else_branch()))
            )
        except _ContainerError:
            pass
    return tuple(then_branch() if ops.sizes_of(taken)[0] else else_branch())


@operator("Loop")
def loop(
    trips: Value | None, condition: Value | None, *first: Item, body: Body, outputs: int
) -> tuple[Item, ...]:
    def step(number: Value, carried: Sequence[Item]) -> tuple[Value, list[Any], list[Value]]:
        going, *results = body(ops.cast(number, I64), constant(True), *carried)
        if len(results) < len(first):
            raise ModelError(f"its body gives {len(results)} of {len(first)} carried values")
        # The standard ignores the body's condition when the node has none. ONNX Runtime does not,
        # and that is how ONNX Script writes a `break`.
        return _flag(going), results[: len(first)], results[len(first) :]

    limit = None if trips is None else ops.reshape(ops.cast(trips, I64), ())
    going = constant(True) if condition is None else _flag(condition)
    try:
        try:
            last, stacks = _tensor_loop(step, limit, going, _tensors(first), outputs > len(first))
        except _ContainerError:
            last, stacks = _container_loop(step, limit, going, first)
    except (ModelError, InputError):
        # A body that never runs need not fit its inputs, as when it takes a row of no detections.
        rows = body.declared_outputs[1 + len(first) : 1 + outputs]
        runs = going if limit is None else going & (limit > 0)
        if not all(code for code, _ in rows) or ops.sizes_of(runs)[0]:
            raise
        return (*first, *(ops.full((0, *shape), 0, element_type(code)) for code, shape in rows))
    return (*last, *stacks)


def _always(flag: Value) -> bool:
    return flag.is_constant and bool(ops.data_of(flag))


def _tensor_loop(
    step: _Step, limit: Value | None, going: Value, first: list[Value], stacks: bool
) -> Results:
    def counted(number: Value, carried: Sequence[Value]) -> Results:
        _, following, rows = step(number, carried)
        return _tensors(following), rows

    def never_stopping(number: Value, carried: Sequence[Value]) -> Results:
        again, following, rows = step(number, carried)
        if not _always(again):
            raise _StopsEarlyError
        return _tensors(following), rows

    def within_limit(flag: Value, done: Value) -> Value:
        return flag if limit is None else flag & (done < limit)

    def conditional(number: Value, carried: Sequence[Value]) -> Results:
        again, following, _ = step(number, carried[2:])
        done = ops.cast(number, I64) + 1
        return [within_limit(again, done), done, *_tensors(following)], []

    if limit is not None and _always(going) and ops.is_known(limit):
        count = size_in(limit)
        if count <= int(I32.highest):
            try:
                return ops.loop(never_stopping, first, count=count)
            except _StopsEarlyError:
                pass
    none = constant(0, I64)
    start = [within_limit(going, none), none, *first]
    (_, done, *last), _ = ops.loop(conditional, start, conditional=True)
    if not stacks:
        return last, []
    # The stacks need their length beforehand, so the first pass only counted the steps.
    return ops.loop(counted, first, count=ops.sizes_of(done)[0])


def _container_loop(
    step: _Step, limit: Value | None, going: Value, first: Sequence[Item]
) -> Results:
    def conditional(number: Value, carried: Sequence[Item]) -> Results:
        again, following, rows = step(number, carried[1:])
        return [again, *following], rows

    count = None if limit is None else ops.sizes_of(limit)[0]
    last, stacks = ops.unrolled_loop(conditional, [going, *first], count=count, conditional=True)
    return last[1:], stacks


def _scan(body: Body, first: Sequence[Value], sequences: Sequence[Value]) -> Results:
    """Runs `body` along the first axis of `sequences`."""
    count: Dim = sequences[0].shape[0]
    if any(x.shape[0] != count for x in sequences):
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
