"""RNN, GRU and LSTM. One product takes the inputs of all steps; a device loop does the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.errors import ModelError
from edgefuse.expr import Shape
from edgefuse.graph import Value, constant
from edgefuse.importers.expectations import shape_as
from edgefuse.importers.onnx.registry import Floats, Strings, choose, one_of, operator
from edgefuse.importers.onnx.standard.activations import BY_NAME, parameters_of
from edgefuse.importers.onnx.standard.indexing import reversed_prefixes
from edgefuse.operators.control import Results

Activation = Callable[[Value], Value]
Cell = Callable[[Value, Sequence[Value]], list[Value]]
"""From one step's projected input and the state: the next state, whose first part is the output."""


def _activations(names: Strings, alphas: Floats, betas: Floats) -> list[Activation]:
    """Each function that has a parameter takes the next one from its list."""
    pending = {"alpha": list(alphas), "beta": list(betas)}
    result: list[Activation] = []
    for name in names:
        function = choose("an activation", name.lower(), BY_NAME)
        takes = parameters_of(function)
        given = {key: rest.pop(0) for key, rest in pending.items() if key in takes and rest}
        result.append(partial(function, **given))
    return result


@dataclass(frozen=True)
class Direction:
    """The parameters of one direction of a layer."""

    number: int
    recurrent: GateMatrices
    input_bias: Value
    state_bias: Value
    activations: Sequence[Activation]
    bound: float | None

    def recur(self, state: Value, rows: slice) -> Value:
        return self.recurrent.multiply(state, self.number, rows)

    def clip(self, x: Value) -> Value:
        return x if self.bound is None else ops.clip(x, -self.bound, self.bound)


@dataclass(frozen=True)
class GateMatrices:
    """A layer's matrices, of shape `(directions, gates * hidden, inputs)`."""

    shape: Shape
    multiply: Callable[[Value, int, slice], Value]
    """`x` times the transpose of some rows of one direction's matrix."""


def float_weights(w: Value) -> GateMatrices:
    def multiply(x: Value, direction: int, rows: slice) -> Value:
        matrix = ops.strided_slice(ops.unstack(ops.widened(w), 0)[direction], [rows])
        return ops.matmul(x, ops.transpose(matrix))

    return GateMatrices(w.shape, multiply)


@dataclass(frozen=True)
class _Kind:
    gates: int
    activations: tuple[str, ...]
    build: Callable[[Direction], tuple[Value, Cell]]
    """The bias to add to the projected inputs, and the cell."""


_ALL = slice(None)
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def layer(
    kind: _Kind,
    x: Value,
    w: GateMatrices,
    r: GateMatrices,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    one_of("layout", layout, 0, 1)
    backwards = choose("direction", direction, _BACKWARDS)
    count, hidden, each = len(backwards), hidden_size or r.shape[-1], len(kind.activations)
    rows, dtype = (count, kind.gates * hidden), x.dtype
    if x.ndim != 3 or not E.shapes_agree((*w.shape, *r.shape), (*rows, x.shape[2], *rows, hidden)):
        raise ModelError(f"weights of {w.shape} and {r.shape} do not fit an input of {x.shape}")

    def time_first(y: Value) -> Value:
        return ops.move_axis(y, 1, 0) if layout else y

    def given(y: Value | None, shape: Shape) -> list[Value]:
        y = ops.full(shape, 0, dtype) if y is None else y
        if not E.shapes_agree(y.shape, shape):
            raise ModelError(f"a bias or first state has shape {y.shape}, and needs {shape}")
        return ops.unstack(ops.widened(y), 0)

    x = time_first(ops.widened(x))
    if lengths is not None:
        ops.check((lengths < 0) | (lengths > x.shape[0]), "a sequence length is out of range")
    functions = _activations(
        activations or kind.activations * count, activation_alpha, activation_beta
    )
    if len(functions) < each * count:
        raise ModelError(f"it needs {each * count} activations, not {len(functions)}")
    biases = given(bias, (count, 2 * rows[1]))
    states = [
        given(y if y is None else time_first(y), (count, x.shape[1], hidden)) for y in initial
    ]
    results = []
    for n, reverse in enumerate(backwards):
        input_bias, state_bias = _gates(biases[n], 2)
        own = functions[n * each : (n + 1) * each]
        offset, cell = kind.build(Direction(n, r, input_bias, state_bias, own, clip))
        projected = w.multiply(x, n, _ALL) + offset
        results.append(_run(cell, projected, [state[n] for state in states], lengths, reverse))
    y, *last = (ops.cast(ops.stack(column, 0), dtype) for column in zip(*results, strict=True))
    return ops.transpose(y, (2, 1, 0, 3) if layout else (1, 0, 2, 3)), *map(time_first, last)


def _run(
    cell: Cell, inputs: Value, first: list[Value], lengths: Value | None, reverse: bool
) -> list[Value]:
    """The output of every step, and then the last state."""

    def oriented(x: Value) -> Value:
        if not reverse:
            return x
        return ops.flip(x, [0]) if lengths is None else reversed_prefixes(x, lengths, 1, 0)

    inputs, (steps, batch, _) = oriented(inputs), inputs.shape
    ends = None if lengths is None else ops.reshape(ops.cast(lengths, I32), (batch, 1))

    def step(number: Value, state: Sequence[Value]) -> Results:
        following = cell(ops.take(inputs, number, 0, negative="clamp"), state)
        if ends is None:
            return following, following[:1]
        kept = [ops.where(number < ends, *pair) for pair in zip(following, state, strict=True)]
        return kept, [ops.where(number < ends, following[0], 0)]

    if E.same(steps, 1):
        last, (row,) = step(constant(0, I32), first)
        y = ops.expand_dims(row, [0])
    else:
        last, (y,) = ops.loop(step, first, count=steps)
    return [oriented(y), *(x if ends is None else ops.where(ends > 0, x, 0) for x in last)]


def _gates(x: Value, count: int) -> list[Value]:
    return ops.split(x, [x.shape[-1] // count] * count, -1)


@operator("RNN", attributes_of=layer)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    first: Value | None,
    **attributes: Any,
) -> tuple[Value, ...]:
    def build(p: Direction) -> tuple[Value, Cell]:
        def cell(row: Value, state: Sequence[Value]) -> list[Value]:
            return [p.activations[0](p.clip(p.recur(state[0], _ALL) + row))]

        return p.input_bias + p.state_bias, cell

    kind, matrices = _Kind(1, ("Tanh",), build), (float_weights(w), float_weights(r))
    return layer(kind, x, *matrices, bias, lengths, [first], **attributes)


@operator("GRU", attributes_of=layer)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    first: Value | None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    def build(p: Direction) -> tuple[Value, Cell]:
        f, g = p.activations

        def cell(row: Value, state: Sequence[Value]) -> list[Value]:
            (h,), (update, reset, new) = state, _gates(row, 3)
            gated = slice(None if linear_before_reset else 2 * h.shape[1])
            sums = p.recur(h, gated) + ops.strided_slice(p.state_bias, [gated])
            parts = _gates(sums, 3 if linear_before_reset else 2)
            update, reset = f(p.clip(update + parts[0])), f(p.clip(reset + parts[1]))
            if linear_before_reset:
                new += reset * parts[2]
            else:
                new += p.recur(reset * h, slice(gated.stop, None)) + _gates(p.state_bias, 3)[2]
            return [(1 - update) * g(p.clip(new)) + update * h]

        return p.input_bias, cell

    kind, matrices = _Kind(3, ("Sigmoid", "Tanh"), build), (float_weights(w), float_weights(r))
    return layer(kind, x, *matrices, bias, lengths, [first], **attributes)


def lstm_kind(peepholes: Value | None, input_forget: int) -> _Kind:
    def build(p: Direction) -> tuple[Value, Cell]:
        f, g, squash = p.activations

        def gate(total: Value, memory: Value, position: int) -> Value:
            if peepholes is not None:
                if shape_as(peepholes, "directions weights")[0] <= p.number:
                    raise ModelError(f"its peepholes {peepholes} lack a direction")
                own = ops.unstack(ops.widened(peepholes), 0)[p.number]
                total += memory * _gates(own, 3)[position]
            return f(p.clip(total))

        def cell(row: Value, state: Sequence[Value]) -> list[Value]:
            h, memory = state
            write, read, keep, new = _gates(p.recur(h, _ALL) + row, 4)
            write = gate(write, memory, 0)
            keep = 1 - write if input_forget else gate(keep, memory, 2)
            memory = keep * memory + write * g(p.clip(new))
            return [gate(read, memory, 1) * squash(memory), memory]

        return p.input_bias + p.state_bias, cell

    return _Kind(4, ("Sigmoid", "Tanh", "Tanh"), build)


@operator("LSTM", attributes_of=layer)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    first: Value | None,
    first_memory: Value | None,
    peepholes: Value | None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    kind, matrices = lstm_kind(peepholes, input_forget), (float_weights(w), float_weights(r))
    return layer(kind, x, *matrices, bias, lengths, [first, first_memory], **attributes)
