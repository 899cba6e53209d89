"""What recurrent layers share: activations, and products with the weights of all gates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, Array
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.tflite import products
from edgefuse.importers.tflite.quantization import Activation, activate
from edgefuse.importers.tflite.tracer import Node

Inputs = Sequence["Value | None"]


def optional(inputs: Inputs, position: int) -> Value | None:
    return inputs[position] if position < len(inputs) else None


def required(inputs: Inputs, position: int) -> Value:
    if (x := optional(inputs, position)) is None:
        raise ModelError(f"input {position} is missing")
    return x


def state_activation(x: Value, activation: int) -> Value:
    """The activation of a recurrent layer, which may be more than a clamp."""
    if activation == Activation.TANH:
        return ops.unary("tanh", x)
    if activation == Activation.SIGN_BIT:
        return ops.cast(ops.bitcast(x, I32) < 0, F32)
    return activate(x, activation)


def real_weights(node: Node, inputs: Inputs, position: int) -> Value:
    """Weights that a hybrid layer uses as floats."""
    w = required(inputs, position)
    if w.dtype.is_float:
        return ops.cast(w, F32)
    return ops.dequantize(products.signed_weights(w), node.input(position).scale)


@dataclass(frozen=True)
class GateWeights:
    """The matrices of several gates side by side, so that one product serves them all."""

    matrix: Value
    scales: Array | None
    """One for each column, if the matrix holds integers."""
    asymmetric: bool
    """How floats are quantized to meet integer weights."""

    @staticmethod
    def of(
        node: Node, inputs: Inputs, positions: Sequence[int], *, asymmetric: bool
    ) -> GateWeights:
        parts = [required(inputs, n) for n in positions]
        if parts[0].ndim != 2:
            raise ModelError(f"its weights must be matrices, not {parts[0]}")
        matrix = ops.transpose(ops.concat(parts, 0))
        if matrix.dtype.is_float:
            return GateWeights(ops.cast(matrix, F32), None, asymmetric)
        scales = [
            np.broadcast_to(products.channel_scales(node.input(n), w.shape[0]), int(w.shape[0]))
            for n, w in zip(positions, parts, strict=True)
        ]
        return GateWeights(matrix, np.concatenate(scales), asymmetric)

    def times(self, x: Value) -> Value:
        """The product with floats."""
        if self.scales is None:
            return ops.matmul(x, self.matrix)
        return products.hybrid_matmul(x, self.matrix, self.scales, asymmetric=self.asymmetric)
