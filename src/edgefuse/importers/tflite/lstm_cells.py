"""One direction of an LSTM, in floats (with float or 8-bit weights) and in integers.

Large input weights multiply all steps at once, ahead of the loop, so that they are read once. Small
ones multiply each step in turn, which saves a tensor four times the size of the output.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I8, I16, I32, I64, Array, DType
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tflite import fixed_point, products, short_fixed_point
from edgefuse.importers.tflite.quantization import Multiplier, rescale
from edgefuse.importers.tflite.recurrence import (
    GateWeights,
    Inputs,
    real_weights,
    required,
    state_activation,
)
from edgefuse.importers.tflite.tracer import Node
from edgefuse.operators.recurrent import Gate, Step

_NORM_EPSILON = 1e-8
_CACHED_WEIGHTS = 1 << 17
"""Bytes of weights that stay in the cache from one step to the next."""


@dataclass(frozen=True)
class Positions:
    """Where one direction's tensors are among the inputs. Most are runs with one for each
    `Gate`, in its order."""

    weights: int
    output_state: int
    """The cell state follows."""
    norms: int | None = None
    auxiliary_weights: int | None = None

    @property
    def recurrent_weights(self) -> int:
        return self.weights + 4

    def peephole(self, gate: Gate) -> int | None:
        return None if gate is Gate.CELL else self.weights + 8 + min(gate, 2)

    @property
    def biases(self) -> int:
        return self.weights + 11

    @property
    def projection(self) -> int:
        """Its bias follows."""
        return self.weights + 15


class Cell(ABC):
    def __init__(self, node: Node, inputs: Inputs, at: Positions) -> None:
        self.node, self.inputs, self.at = node, inputs, at
        # With no input gate of its own, a cell takes in as much as it forgets.
        self.gates = [gate for gate in Gate if gate or self.has(at.weights)]
        self.is_normalized = at.norms is not None and self.has(at.norms + Gate.FORGET)

    def run(
        self, x: Value, auxiliary: Value | None = None, *, axis: int, backward: bool = False
    ) -> Value:
        """The output of each step along `axis`. The last state is kept for the next run."""
        positions = self.at.output_state, self.at.output_state + 1
        batch = x.shape[1 - axis]
        first = [ops.reshape(self.input(n), (batch, -1)) for n in positions]
        step: Step = self.step
        if auxiliary is None and self._input_weight_bytes() <= _CACHED_WEIGHTS:
            step = self._whole_step
        else:
            x = self.from_input(x, auxiliary)
        outputs, last = ops.over_time(step, x, first, axis=axis, backward=backward)
        for position, value in zip(positions, last, strict=True):
            self.node.assign(position, value)
        return outputs

    def _input_weight_bytes(self) -> int:
        return sum(E.hint(self.input(self.at.weights + gate).nbytes) for gate in self.gates)

    def _whole_step(self, x: Value, state: Sequence[Value]) -> Sequence[Value]:
        return self.step(self.from_input(x, None), state)

    @abstractmethod
    def from_input(self, x: Value, auxiliary: Value | None) -> Value:
        """The input's share of every gate, side by side."""

    @abstractmethod
    def step(self, given: Value, state: Sequence[Value]) -> Sequence[Value]:
        """The next output and cell state."""

    def has(self, position: int | None) -> bool:
        return position is not None and any(
            x is not None and x.size != 0 for x in self.inputs[position : position + 1]
        )

    def input(self, position: int) -> Value:
        return required(self.inputs, position)

    def weights(self, first: int) -> GateWeights:
        positions = [first + gate for gate in self.gates]
        asymmetric = self.node.options.asymmetric_quantize_inputs
        return GateWeights.of(self.node, self.inputs, positions, asymmetric=asymmetric)

    def joined(self, first: int) -> Value:
        return ops.concat([self.input(first + gate) for gate in self.gates], 0)

    def by_gate(self, totals: Value) -> dict[Gate, Value]:
        return dict(zip(self.gates, ops.split_gates(totals, len(self.gates)), strict=True))


class FloatCell(Cell):
    def from_input(self, x: Value, auxiliary: Value | None) -> Value:
        total = self.weights(self.at.weights).times(x)
        if auxiliary is not None and self.at.auxiliary_weights is not None:
            total += self.weights(self.at.auxiliary_weights).times(auxiliary)
        return total if self.is_normalized else total + self.joined(self.at.biases)

    def step(self, given: Value, state: Sequence[Value]) -> Sequence[Value]:
        (output, cell), options = state, self.node.options
        places = {gate: self.at.peephole(gate) for gate in self.gates}
        output, cell = ops.lstm_cell(
            self.by_gate(given + self._from_output(output)),
            cell,
            activate=self._activate,
            squash=self._squash,
            peepholes={
                gate: real_weights(self.node, self.inputs, place)
                for gate, place in places.items()
                if place is not None and self.has(place)
            },
            limit=options.cell_clip if options.cell_clip > 0 else None,
        )
        if self.has(self.at.projection):
            asymmetric = options.asymmetric_quantize_inputs
            w = GateWeights.of(self.node, self.inputs, [self.at.projection], asymmetric=asymmetric)
            output = products.add_bias(w.times(output), self.inputs[self.at.projection + 1])
            output = _clipped(output, options.proj_clip)
        return output, cell

    def _from_output(self, output: Value) -> Value:
        first = self.at.recurrent_weights
        if all(self.input(first + gate).ndim == 2 for gate in self.gates):
            return self.weights(first).times(output)
        diagonals = [real_weights(self.node, self.inputs, first + gate) for gate in self.gates]
        return ops.concat([output * diagonal for diagonal in diagonals], -1)

    def _squash(self, x: Value) -> Value:
        return state_activation(x, self.node.options.fused_activation_function)

    def _activate(self, gate: Gate, total: Value) -> Value:
        if self.at.norms is not None and self.is_normalized:
            total = ops.normalize(total, [-1], _NORM_EPSILON) * self.input(self.at.norms + gate)
            total += self.input(self.at.biases + gate)
        return self._squash(total) if gate is Gate.CELL else ops.unary("sigmoid", total)


def _clipped(x: Value, limit: float) -> Value:
    return ops.clip(x, -limit, limit) if limit > 0 else x


class IntegerCell(Cell):
    """int8 inputs, outputs and weights. Gates and the cell state are int16."""

    _INTERMEDIATES = 5
    """One for each gate, and one for the output before its projection."""

    def __init__(self, node: Node, inputs: Inputs, at: Positions) -> None:
        super().__init__(node, inputs, at)
        intermediates = node.operation.intermediates
        if len(intermediates) != self._INTERMEDIATES:
            raise ModelError(
                f"an integer LSTM needs {self._INTERMEDIATES} intermediate tensors, not "
                f"{len(intermediates)}"
            )
        self._hidden = intermediates[-1]
        self._gate_scales = {
            gate: intermediates[gate].scale if self.is_normalized else np.float32(2**-12)
            for gate in self.gates
        }
        self._cell_scale = node.input(at.output_state + 1).scale
        exponent = math.log2(self._cell_scale)
        self._cell_bits = 15 + round(exponent)
        if abs(exponent - round(exponent)) >= 1e-3 or not 0 <= self._cell_bits <= 6:
            raise ModelError(
                f"its cell state's scale is {self._cell_scale}, and must be a power of two from "
                "2**-15 to 2**-9"
            )

    def from_input(self, x: Value, auxiliary: Value | None) -> Value:
        bias = None if self.is_normalized else self.joined(self.at.biases)
        return ops.saturate(self._product(x, 0, self.at.weights, bias), I16)

    def step(self, given: Value, state: Sequence[Value]) -> Sequence[Value]:
        output, cell = state
        fed_back = self._product(output, self.at.output_state, self.at.recurrent_weights)
        totals = self.by_gate(ops.saturate(fed_back + ops.cast(given, I32), I16))

        def through(table: Array, gate: Gate, cell: Value) -> Value:
            return ops.cast(ops.table(self._finished(gate, totals[gate], cell), table), I32)

        sigmoid, bits = short_fixed_point.sigmoid_table(), self._cell_bits
        forget = through(sigmoid, Gate.FORGET, cell)
        coupled = Gate.INPUT not in totals
        admit = short_fixed_point.ONE - forget if coupled else through(sigmoid, Gate.INPUT, cell)
        new = through(short_fixed_point.tanh_table(3), Gate.CELL, cell)
        cell = _shortened(forget * ops.cast(cell, I32), 15) + _shortened(admit * new, 15 + bits)
        limit = _steps(self.node.options.cell_clip, self._cell_scale, I16)
        cell = ops.saturate(_clipped(cell, limit), I16)

        squashed = ops.cast(ops.table(cell, short_fixed_point.tanh_table(bits)), I32)
        real = np.float32(2.0**-30 / float(self._hidden.scale))
        hidden = rescale(through(sigmoid, Gate.OUTPUT, cell) * squashed, real)
        return self._projected(hidden), cell

    def _product(self, x: Value, position: int, first: int, bias: Value | None = None) -> Value:
        """Input `position` times the weights from `first` on, at the scales of the gates."""
        source, weights = self.node.input(position), self.weights(first)
        if weights.scales is None:
            raise ModelError("an integer LSTM needs integer weights")
        if weights.scales.size % len(self.gates):
            raise ModelError("the weights of its gates must have equally many rows")
        total = products.add_bias(ops.matmul(x, weights.matrix, a_zero=source.zero_point), bias)
        targets = np.repeat([*self._gate_scales.values()], weights.scales.size // len(self.gates))
        return rescale(total, weights.scales * source.scale / targets)

    def _finished(self, gate: Gate, total: Value, cell: Value) -> Value:
        peephole = self.at.peephole(gate)
        if peephole is not None and self.has(peephole):
            scale = 2.0 ** (self._cell_bits - 15) * float(self.node.input(peephole).scale)
            seen = ops.cast(cell, I32) * ops.cast(self._peephole_weights(peephole, cell), I32)
            seen = rescale(seen, np.float32(scale / float(self._gate_scales[gate])))
            total = ops.saturate(ops.cast(total, I32) + seen, I16)
        if self.at.norms is None or not self.is_normalized:
            return total
        weights, bias = self.input(self.at.norms + gate), self.input(self.at.biases + gate)
        return _layer_norm(total, weights, bias, self.node.input(self.at.norms + gate).scale)

    def _peephole_weights(self, position: int, cell: Value) -> Value:
        """LiteRT takes the cell state to be as wide as the output, which a projection narrows.

        It runs the batches of a batch-major sequence one by one, and all others as one vector.
        """
        weights, (batch, cells) = self.input(position), cell.shape
        width = self.input(self.at.output_state).size // batch
        if width >= cells:
            return weights
        rows = batch if getattr(self.node.options, "time_major", True) else 1
        repeated = ops.tile(ops.slice_axis(weights, 0, 0, width), [rows])
        return ops.reshape(ops.pad(repeated, [(0, rows * (cells - width))]), (rows, cells))

    def _projected(self, hidden: Value) -> Value:
        """The output, from the steps by which the hidden values lie above zero."""
        position, node, zero = self.at.projection, self.node, self._hidden.zero_point
        if not self.has(position):
            return ops.saturate(hidden + zero, I8)
        state = node.input(self.at.output_state)
        w = ops.transpose(self.input(position))
        # LiteRT negates this zero point both ways, so only the range that saturates is mirrored.
        total = ops.matmul(ops.saturate(hidden - zero, I8), w)
        total += ops.reduce("add", ops.cast(w, I32), [0], keepdims=False) * zero
        total = products.add_bias(total, self.inputs[position + 1])
        total = rescale(total, node.input(position).scale * self._hidden.scale / state.scale)
        limit = _steps(node.options.proj_clip, node.output.scale, I8)
        return ops.saturate(_clipped(total + state.zero_point, limit), I8)


def _steps(limit: float, scale: np.float32, dtype: DType) -> int:
    return int(np.clip(np.float32(limit) / scale, 0, dtype.highest))


def _shortened(product: Value, count: int) -> Value:
    return apply(lambda a: fixed_point.shift_right(a, count), product)


def _layer_norm(x: Value, weights: Value, bias: Value, scale: np.float32) -> Value:
    """From int16 to Q3.12. The normalized values on the way have 10 fractional bits."""
    count, wide = int(x.shape[-1]), ops.cast(x, I64)
    mean = ops.reduce("add", wide, [-1]) * 1024 / count
    variance = (ops.reduce("add", wide * wide, [-1]) * ((1 << 20) // count) - mean * mean) >> 20
    guard = int(np.clip(np.float32(10000) * scale, 1, 1 << 30))
    variance = ops.cast(ops.where(variance < 1, guard, variance), I32)
    inverse = apply(lambda a: fixed_point.inverse_sqrt(a)[0], variance)
    shift = apply(lambda a: 31 + fixed_point.inverse_sqrt(a)[1], variance)
    unit = ops.rescale(ops.cast(wide * 1024 - mean, I32), inverse, shift, double=True)
    multiplier = Multiplier.of(float(scale) * 4096)

    def to_gate(a: Expr) -> Expr:
        return E.clamp(multiplier.times(fixed_point.shift_right(a, 10)), I16.lowest, I16.highest)

    return ops.cast(apply(to_gate, unit * ops.cast(weights, I32) + bias), I16)
