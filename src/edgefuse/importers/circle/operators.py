"""Circle's own operators, as the runtimes of the ONE project compute them."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.expectations import exactly, shape_as
from edgefuse.importers.tflite import products
from edgefuse.importers.tflite.quantization import Activation, activate, real_value
from edgefuse.importers.tflite.recurrence import GateWeights, state_activation
from edgefuse.importers.tflite.registry import FLOAT, FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.tracer import Node

_GPT_NEOX, _GPT_J = 0, 1


def _reals(node: Node, *values: Value) -> list[Value]:
    """The first inputs as floats. ONE has no integer kernel for these operators to equal."""
    return [x if x.dtype.is_float else real_value(x, node.input(n)) for n, x in enumerate(values)]


def _as_output(node: Node, y: Value) -> Value:
    output = node.output
    if output.dtype.is_float:
        return y
    return ops.quantize(y / output.scale, output.zero_point, output.dtype, ties="away")


@operator(
    "INSTANCE_NORM",
    Options("InstanceNormOptions", 254, "epsilon:f32 fused_activation_function:i8"),
    types=FLOAT_OR_QUANTIZED,
    note="quantized tensors are computed in float32",
)
def instance_norm(node: Node, *inputs: Value) -> Value:
    x, gamma, beta = _reals(node, *exactly(3, inputs, "inputs"))
    if x.ndim not in (3, 4):
        raise ModelError(f"it takes (N, H, W, C) or (N, C, L), not {x.shape}")
    axes, line = ((1, 2), (-1,)) if x.ndim == 4 else ((2,), (-1, 1))
    y = ops.normalize(x, axes, node.options.epsilon) * ops.reshape(gamma, line)
    y = activate(y + ops.reshape(beta, line), node.options.fused_activation_function)
    return _as_output(node, y)


@operator(
    "RMS_NORM",
    Options("RmsNormOptions", 250, "epsilon:f32"),
    types=FLOAT_OR_QUANTIZED,
    note="quantized tensors are computed in float32",
)
def rms_norm(node: Node, *inputs: Value) -> Value:
    x, gamma = _reals(node, *exactly(2, inputs, "inputs"))
    return _as_output(node, ops.normalize(x, [-1], node.options.epsilon, center=False) * gamma)


def _rotate(x: Value, sin: Value, cos: Value, mode: int) -> Value:
    """Turns pairs of channels: one from each half of the last axis, or neighbors for GPT-J."""
    if mode not in (_GPT_NEOX, _GPT_J):
        raise ModelError(f"its mode {mode} is unknown")
    sin, cos = (ops.broadcast_to(y, (*y.shape[:-1], x.shape[-1])) for y in (sin, cos))
    return ops.rotate(x, cos, sin, interleaved=mode == _GPT_J)


@operator("ROPE", Options("RoPEOptions", 249, "mode:i32"), types=FLOAT)
def rope(node: Node, x: Value, sin: Value, cos: Value) -> Value:
    return _rotate(x, sin, cos, node.options.mode)


@operator(
    "GRU",
    Options("GRUOptions", 251, "fused_activation_function:i8 return_sequences:bool"),
    types=FLOAT,
    note="time is the first axis; each run starts from the given state",
)
def gru(node: Node, *inputs: Value | None) -> Value:
    x, _, bias, _, recurrent_bias, first = exactly(6, inputs, "inputs")
    if x is None or first is None:
        raise ModelError("it needs an input and a state")
    shape_as(first, "... width")
    from_input, from_state = (GateWeights.of(node, inputs, [n], asymmetric=False) for n in (1, 3))
    # Converters leave the option unset for the usual tanh.
    activation = node.options.fused_activation_function or Activation.TANH

    def step(given: Value, state: Sequence[Value]) -> list[Value]:
        h = ops.gru_cell(
            given,
            state[0],
            lambda h, _: products.add_bias(from_state.times(h), recurrent_bias),
            opening=lambda total: ops.unary("sigmoid", total),
            squash=lambda total: state_activation(total, activation),
            linear_before_reset=True,
        )
        return [h]

    steps, (last,) = ops.over_time(step, products.add_bias(from_input.times(x), bias), [first])
    return steps if node.options.return_sequences else ops.expand_dims(last, [0])


_KEYS, _VALUES = 8, 9


@operator(
    "ATTENTION",
    types=FLOAT,
    note="caches that are variables are kept; those that are inputs are read and not written",
)
def attention(node: Node, *inputs: Value) -> Value:
    x, _, _, _, _, cos, sin, mask, _, _, position = exactly(11, inputs, "inputs")
    batch, capacity, _, depth = shape_as(inputs[_KEYS], "batch capacity groups depth")
    shape_as(inputs[_VALUES], "batch capacity groups depth")
    _, tokens, _ = shape_as(x, "batch tokens width")

    def projected(y: Value, weights: int) -> Value:
        return GateWeights.of(node, inputs, [weights], asymmetric=False).times(y)

    def turned(y: Value) -> Value:
        return _rotate(y, ops.expand_dims(sin, [-2]), ops.expand_dims(cos, [-2]), _GPT_NEOX)

    def cached(number: int, rows: Value) -> Value:
        """The cache with the new `rows` in it, as `(batch, groups, capacity, depth)`."""
        shape_as(rows, "batch tokens groups depth")
        places = ops.iota((1, tokens, 1, 1), 1, start.dtype) + start
        cache = ops.scatter(
            inputs[number], rows, [places], lambda at, n: (at[0], n[0], *at[2:]), unique=True
        )
        if node.input(number).is_variable:
            node.assign(number, cache)
        return ops.transpose(cache, (0, 2, 1, 3))

    start = ops.slice_axis(ops.reshape(position, [-1]), 0, 0, 1)
    ops.check((start < 0) | (start > capacity - tokens), "the position is outside the cache")
    q, k, v = (ops.reshape(projected(x, n), (batch, tokens, -1, depth)) for n in (1, 2, 3))
    keys, values = cached(_KEYS, turned(k)), cached(_VALUES, v)
    y = ops.attention(ops.transpose(turned(q), (0, 2, 1, 3)), keys, values, masks=[mask]).y
    heads = ops.transpose(y, (0, 2, 1, 3))
    return projected(ops.reshape(heads, (batch, tokens, -1)), 4)
