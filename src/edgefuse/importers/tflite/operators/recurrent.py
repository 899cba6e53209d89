"""LSTM, RNN and SVDF layers. Their state is in variable tensors, and lasts from run to run."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import operators as ops
from edgefuse.dtypes import I8, I32
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.expectations import shape_as
from edgefuse.importers.tflite import products
from edgefuse.importers.tflite.lstm_cells import Cell, FloatCell, IntegerCell, Positions
from edgefuse.importers.tflite.quantization import requantize, rescale
from edgefuse.importers.tflite.recurrence import (
    GateWeights,
    Inputs,
    optional,
    real_weights,
    required,
    state_activation,
)
from edgefuse.importers.tflite.registry import FLOAT, Options, operator
from edgefuse.importers.tflite.tracer import Node

_ACTIVATION = "fused_activation_function:i8"
_ASYMMETRIC = "asymmetric_quantize_inputs:bool"
_LSTM_FIELDS = f"{_ACTIVATION} cell_clip:f32 proj_clip:f32"
_HYBRID = "int8 weights, also with float32"


def _time_axis(node: Node, x: Value) -> int:
    if x.ndim != 3:
        raise ModelError(f"a sequence has three axes, and its input has shape {x.shape}")
    return 0 if node.options.time_major else 1


def _single_step(x: Value) -> Value:
    return ops.reshape(x, (1, -1, shape_as(x, "... inputs")[-1]))


def _directions(x: Value, other: Value | None, has_weights: bool) -> tuple[Value, Value | None]:
    """The input of the backward direction, and the auxiliary input of both.

    A second input with no weights of its own is the backward output of the layer before.
    """
    return (x, other) if has_weights or other is None else (other, None)


def _both_outputs(node: Node, forward: Value, backward: Value) -> list[Value]:
    outputs = [forward, backward]
    return [ops.concat(outputs, -1)] if node.options.merge_outputs else outputs


def _cell(node: Node, inputs: Inputs) -> Cell:
    kind = IntegerCell if required(inputs, 0).dtype is I8 else FloatCell
    return kind(node, inputs, Positions(weights=1, output_state=18, norms=20))


@operator(
    "LSTM",
    Options("LSTMOptions", 14, f"{_LSTM_FIELDS} kernel_type:i8 {_ASYMMETRIC}"),
    types="float32 int8",
    note=f"{_HYBRID}; the full kernel, with int16 gates where it is integer",
)
def lstm(node: Node, *inputs: Value | None) -> Value:
    if node.options.kernel_type:
        raise ModelError("the basic kernel, which only TensorFlow 1 wrote, is not supported")
    return ops.squeeze(_cell(node, inputs).run(_single_step(required(inputs, 0)), axis=0), [0])


@operator(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    Options(
        "UnidirectionalSequenceLSTMOptions", 71, f"{_LSTM_FIELDS} time_major:bool {_ASYMMETRIC}"
    ),
    types="float32 int8",
    note=_HYBRID,
)
def sequence_lstm(node: Node, *inputs: Value | None) -> Value:
    x = required(inputs, 0)
    return _cell(node, inputs).run(x, axis=_time_axis(node, x))


@operator(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    Options(
        "BidirectionalSequenceLSTMOptions",
        69,
        f"{_LSTM_FIELDS} merge_outputs:bool time_major:bool=1 {_ASYMMETRIC}",
    ),
    types=FLOAT,
    note=_HYBRID,
)
def bidirectional_lstm(node: Node, *inputs: Value | None) -> list[Value]:
    x = required(inputs, 0)
    forward = FloatCell(node, inputs, Positions(1, output_state=35, auxiliary_weights=40))
    backward = FloatCell(node, inputs, Positions(18, output_state=37, auxiliary_weights=44))
    axis = _time_axis(node, x)
    backward_x, auxiliary = _directions(x, inputs[39] if forward.has(39) else None, forward.has(41))
    return _both_outputs(
        node,
        forward.run(x, auxiliary, axis=axis),
        backward.run(backward_x, auxiliary, axis=axis, backward=True),
    )


def _product(node: Node, inputs: Inputs, x: Value, position: int) -> Value:
    asymmetric = node.options.asymmetric_quantize_inputs
    return GateWeights.of(node, inputs, [position], asymmetric=asymmetric).times(x)


def _rnn(
    node: Node, inputs: Inputs, first: int, given: Value, *, axis: int, backward: bool = False
) -> Value:
    """`given` is the inputs' share. From `first` on are recurrent weights, a bias and the state."""

    def step(share: Value, state: Sequence[Value]) -> list[Value]:
        total = share + _product(node, inputs, state[0], first)
        return [state_activation(total, node.options.fused_activation_function)]

    given = products.add_bias(given, optional(inputs, first + 1))
    state = required(inputs, first + 2)
    outputs, (last,) = ops.over_time(step, given, [state], axis=axis, backward=backward)
    node.assign(first + 2, last)
    return outputs


@operator(
    "RNN", Options("RNNOptions", 7, f"{_ACTIVATION} {_ASYMMETRIC}"), types=FLOAT, note=_HYBRID
)
def rnn(node: Node, *inputs: Value | None) -> Value:
    given = _product(node, inputs, _single_step(required(inputs, 0)), 1)
    return ops.squeeze(_rnn(node, inputs, 2, given, axis=0), [0])


@operator(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    Options("SequenceRNNOptions", 31, f"time_major:bool {_ACTIVATION} {_ASYMMETRIC}"),
    types=FLOAT,
    note=_HYBRID,
)
def sequence_rnn(node: Node, *inputs: Value | None) -> Value:
    x = required(inputs, 0)
    return _rnn(node, inputs, 2, _product(node, inputs, x, 1), axis=_time_axis(node, x))


@operator(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    Options(
        "BidirectionalSequenceRNNOptions",
        70,
        f"time_major:bool {_ACTIVATION} merge_outputs:bool {_ASYMMETRIC}",
    ),
    types=FLOAT,
    note=_HYBRID,
)
def bidirectional_rnn(node: Node, *inputs: Value | None) -> list[Value]:
    x = required(inputs, 0)
    backward_x, auxiliary = _directions(x, optional(inputs, 9), optional(inputs, 10) is not None)

    def direction(own: Value, first: int, auxiliary_weights: int, backward: bool) -> Value:
        given = _product(node, inputs, own, first)
        if auxiliary is not None:
            given += _product(node, inputs, auxiliary, auxiliary_weights)
        return _rnn(node, inputs, first + 1, given, axis=_time_axis(node, x), backward=backward)

    return _both_outputs(node, direction(x, 1, 10, False), direction(backward_x, 5, 11, True))


@operator(
    "SVDF",
    Options("SVDFOptions", 6, f"rank:i32 {_ACTIVATION} {_ASYMMETRIC}"),
    types="float32 int8",
    note=_HYBRID,
)
def svdf(node: Node, *inputs: Value | None) -> Value:
    x, over_features, over_memory, state = (required(inputs, n) for n in (0, 1, 2, 4))
    (batch, _), (filters, memory) = (
        shape_as(x, "batch inputs"),
        shape_as(over_memory, "filters memory"),
    )
    source, feature_weights, time_weights, kept = (node.input(n) for n in (0, 1, 2, 4))
    if x.dtype.is_float:
        newest, over_memory = _product(node, inputs, x, 1), real_weights(node, inputs, 2)
    else:
        total = ops.matmul(x, ops.transpose(over_features), a_zero=source.zero_point)
        total = rescale(total, source.scale * feature_weights.scale / kept.scale)
        newest, over_memory = ops.saturate(total, state.dtype), ops.cast(over_memory, I32)
    older = ops.slice_axis(ops.reshape(state, (batch, filters, memory)), 2, 1, None)
    state = ops.concat([older, ops.expand_dims(newest, [2])], 2)
    node.assign(4, state)
    terms = ops.cast(state, over_memory.dtype) * over_memory
    units = ops.reshape(terms, (batch, -1, node.options.rank * memory))
    total = products.add_bias(ops.reduce("add", units, [2], keepdims=False), optional(inputs, 3))
    if x.dtype.is_float:
        return state_activation(total, node.options.fused_activation_function)
    return requantize(total, kept.scale * time_weights.scale / node.output.scale, node.output)
