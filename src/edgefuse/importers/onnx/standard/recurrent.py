"""RNN, GRU and LSTM. One product takes the inputs of all steps; a device loop does the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.expr import Shape
from edgefuse.graph import Value
from edgefuse.importers.expectations import shape_as
from edgefuse.importers.onnx.registry import Floats, Strings, choose, one_of, operator
from edgefuse.importers.onnx.standard.activations import BY_NAME, parameters_of
from edgefuse.operators.recurrent import Activation, Gate, Step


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
    build: Callable[[Direction], tuple[Value, Step]]
    """The bias to add to the projected inputs, and the cell."""


_ALL = slice(None)
_LSTM_GATES = Gate.INPUT, Gate.OUTPUT, Gate.FORGET, Gate.CELL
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
        input_bias, state_bias = ops.split_gates(biases[n], 2)
        own = functions[n * each : (n + 1) * each]
        offset, cell = kind.build(Direction(n, r, input_bias, state_bias, own, clip))
        projected = w.multiply(x, n, _ALL) + offset
        first = [state[n] for state in states]
        outputs, ending = ops.over_time(cell, projected, first, backward=reverse, lengths=lengths)
        if lengths is not None:  # An empty sequence ends in zeros, and not in its first state.
            ending = [ops.where(ops.reshape(lengths, (x.shape[1], 1)) > 0, y, 0) for y in ending]
        results.append([outputs, *ending])
    y, *last = (ops.cast(ops.stack(column, 0), dtype) for column in zip(*results, strict=True))
    return ops.transpose(y, (2, 1, 0, 3) if layout else (1, 0, 2, 3)), *map(time_first, last)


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
    def build(p: Direction) -> tuple[Value, Step]:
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
    def build(p: Direction) -> tuple[Value, Step]:
        f, g = p.activations

        def cell(row: Value, state: Sequence[Value]) -> list[Value]:
            h = ops.gru_cell(
                row,
                state[0],
                lambda h, rows: p.recur(h, rows) + ops.strided_slice(p.state_bias, [rows]),
                opening=lambda total: f(p.clip(total)),
                squash=lambda total: g(p.clip(total)),
                linear_before_reset=bool(linear_before_reset),
            )
            return [h]

        return p.input_bias, cell

    kind, matrices = _Kind(3, ("Sigmoid", "Tanh"), build), (float_weights(w), float_weights(r))
    return layer(kind, x, *matrices, bias, lengths, [first], **attributes)


def lstm_kind(peepholes: Value | None, input_forget: int) -> _Kind:
    def build(p: Direction) -> tuple[Value, Step]:
        f, g, squash = p.activations
        looking: dict[Gate, Value] = {}
        if peepholes is not None:
            if shape_as(peepholes, "directions weights")[0] <= p.number:
                raise ModelError(f"its peepholes {peepholes} lack a direction")
            own = ops.unstack(ops.widened(peepholes), 0)[p.number]
            looking.update(zip(_LSTM_GATES, ops.split_gates(own, 3), strict=False))

        def cell(row: Value, state: Sequence[Value]) -> Sequence[Value]:
            sums = dict(
                zip(_LSTM_GATES, ops.split_gates(p.recur(state[0], _ALL) + row, 4), strict=True)
            )
            if input_forget:
                del sums[Gate.FORGET]
            return ops.lstm_cell(
                sums,
                state[1],
                activate=lambda gate, total: (g if gate is Gate.CELL else f)(p.clip(total)),
                squash=squash,
                peepholes=looking,
            )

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
