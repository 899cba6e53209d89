"""The float cells of recurrent layers, and their loop over time.

A cell takes its gates' sums. How the weights are laid out and multiplied is the format's business.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.graph import Value, constant
from edgefuse.operators.elementwise import cast, clip, where
from edgefuse.operators.indexing import take
from edgefuse.operators.loops import loop
from edgefuse.operators.movement import expand_dims, flip, move_axis, reshape, split, squeeze

Activation = Callable[[Value], Value]
Step = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""From one step's input and the state: the next state, whose first part is the step's output."""


class Gate(IntEnum):
    """Of an LSTM."""

    INPUT = 0
    FORGET = 1
    CELL = 2
    OUTPUT = 3


def over_time(
    step: Step,
    x: Value,
    state: Sequence[Value],
    *,
    axis: int = 0,
    backward: bool = False,
    lengths: Value | None = None,
) -> tuple[Value, Sequence[Value]]:
    """Every step's output along `axis`, in the order of `x`, and the last state.

    Past a batch entry's length its outputs are zeros, and its state stays as it is.
    """
    count = x.shape[axis]
    ends = None if lengths is None else reshape(cast(lengths, I32), (x.shape[1 - axis], 1))

    def advance(time: Value, row: Value, old: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        new = list(step(row, old))
        if ends is None:
            return new, new[:1]
        kept = [where(time < ends, *pair) for pair in zip(new, old, strict=True)]
        return kept, [where(time < ends, new[0], 0)]

    def body(number: Value, old: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        time = count - 1 - number if backward else number
        return advance(time, take(x, time, axis, negative="clamp"), old)

    if E.same(count, 1):
        state, (output,) = advance(constant(0, I32), squeeze(x, [axis]), state)
        return expand_dims(output, [axis]), state
    state, (outputs,) = loop(body, state, count=count)
    return move_axis(flip(outputs, [0] * backward), 0, axis), state


def split_gates(sums: Value, count: int) -> list[Value]:
    return split(sums, [sums.shape[-1] // count] * count, -1)


def lstm_cell(
    sums: Mapping[Gate, Value],
    memory: Value,
    *,
    activate: Callable[[Gate, Value], Value],
    squash: Activation,
    peepholes: Mapping[Gate, Value],
    limit: float | None = None,
) -> tuple[Value, Value]:
    """The next output and memory. If the input or the forget gate has no sum, it is one minus the
    other. `limit` bounds the memory."""

    def gate(which: Gate, memory: Value) -> Value:
        total = sums[which] + memory * peepholes[which] if which in peepholes else sums[which]
        return activate(which, total)

    write, keep = (gate(n, memory) if n in sums else None for n in (Gate.INPUT, Gate.FORGET))
    if write is None:
        assert keep is not None
        write = 1 - keep
    memory = (1 - write if keep is None else keep) * memory + write * gate(Gate.CELL, memory)
    if limit is not None:
        memory = clip(memory, -limit, limit)
    return gate(Gate.OUTPUT, memory) * squash(memory), memory


def gru_cell(
    given: Value,
    h: Value,
    recur: Callable[[Value, slice], Value],
    *,
    opening: Activation,
    squash: Activation,
    linear_before_reset: bool,
) -> Value:
    """The next state. `given` is the input's share of the update gate, the reset gate and the
    candidate. `recur` gives a state's share of some of those columns, with its bias."""
    update, reset, new = split_gates(given, 3)
    gated = slice(None if linear_before_reset else 2 * h.shape[-1])
    parts = split_gates(recur(h, gated), 3 if linear_before_reset else 2)
    update, reset = opening(update + parts[0]), opening(reset + parts[1])
    new += reset * parts[2] if linear_before_reset else recur(reset * h, slice(gated.stop, None))
    return (1 - update) * squash(new) + update * h
