"""What convolutions and matrix products share: the ways that their operands are quantized."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I8, I16, I32, I64, U8, Array, DType
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value
from edgefuse.importers.tflite.tensors import Tensor


def channel_scales(weights: Tensor, channels: Dim) -> Array:
    """The float32 scale of all the output channels, or one for each."""
    if weights.scales.size == 1:
        return weights.scales.reshape(())
    if weights.scales.size != channels:
        raise ModelError(f"its weights have {weights.scales.size} scales for {channels} channels")
    return weights.scales


def exact_multiplier(source: Tensor, weights: Tensor, output: Tensor, channels: Dim) -> Array:
    """From the accumulator's scale to the output's, in float64."""
    scales = channel_scales(weights, channels).astype(np.float64)
    return np.asarray(float(source.scale) * scales / float(output.scale))


def offset_weights(w: Value, weights: Tensor) -> tuple[Value, int]:
    """Weights whose first axis is the outputs, and the one zero point that is left to subtract.

    Only Circle's quantizer gives each channel a zero point of its own.
    """
    if weights.zero_points.size <= 1 or not weights.zero_points.any():
        return w, weights.zero_point
    zero_points = weights.zero_points.astype(np.int32).reshape(-1, *[1] * (w.ndim - 1))
    return ops.cast(ops.cast(w, I32) - zero_points, I16 if w.dtype.bits <= 8 else I32), 0


def accumulator(x: Value, w: Value, depth: Dim) -> DType:
    """int32 wherever it cannot overflow or LiteRT uses it too, for it is much the faster."""
    if x.dtype.bits <= 8:
        return I32
    return I32 if depth < 1 << (33 - x.dtype.bits - w.dtype.bits) else I64


def add_bias(total: Value, bias: Value | None) -> Value:
    if bias is None:
        return total
    if bias.size != total.shape[-1]:
        raise ModelError(f"a bias of shape {bias.shape} does not fit {total.shape[-1]} channels")
    if total.dtype.is_integer and bias.dtype.is_integer:
        wider = max(total.dtype, bias.dtype, key=lambda dtype: dtype.bits)
        total, bias = ops.cast(total, wider), ops.cast(bias, wider)
    return total + ops.reshape(bias, [bias.size])


def is_hybrid(x: Value, w: Value) -> bool:
    """Whether only the weights are quantized in the file, and `x` is quantized on each run."""
    return x.dtype.is_float and w.dtype.is_integer


def signed_weights(w: Value) -> Value:
    """Old converters declared the signed weights of hybrid operators as uint8."""
    return ops.bitcast(w, I8) if w.dtype is U8 else w


@dataclass(frozen=True)
class Dynamic:
    """Floats quantized by their own range: `real = scale * (integers - zero_point)`."""

    integers: Value
    scale: Value
    zero_point: Value | None

    @staticmethod
    def of(x: Value, axes: range, *, asymmetric: bool) -> Dynamic:
        """One range is taken over `axes` for each place on the other axes."""
        if not asymmetric:
            reach = ops.reduce("max", abs(x), axes)
            reach = ops.where(reach > 0, reach, 127.0)
            return Dynamic(ops.quantize(x * (127 / reach), 0, I8, ties="away"), reach / 127, None)
        low = ops.minimum(ops.reduce("min", x, axes), 0)
        span = ops.maximum(ops.reduce("max", x, axes), 0) - low
        scale = ops.where(span > 0, span / 255, 1.0)
        zero_point = ops.cast(ops.quantize(-128 - low / scale, 0, I8, ties="away"), F32)
        integers = ops.quantize(x * (1 / scale) + zero_point, 0, I8, ties="away")
        return Dynamic(integers, scale, ops.cast(zero_point, I32))

    def real_product(self, total: Value, weight_sums: Value, weight_scales: Array | Value) -> Value:
        """The floats that `total`, the product of the integers and some weights, stands for."""
        if self.zero_point is not None:
            total = total - self.zero_point * weight_sums
        return ops.cast(total, F32) * self.scale * weight_scales


def hybrid_matmul(x: Value, w: Value, scales: Array | Value, *, asymmetric: bool) -> Value:
    """Float `x` times the integers `w` with their `scales`. Each row of `x` has its own range."""
    rows, w = Dynamic.of(x, range(x.ndim - 1, x.ndim), asymmetric=asymmetric), signed_weights(w)
    sums = ops.reduce("add", ops.cast(w, I32), [-2])
    return rows.real_product(ops.matmul(rows.integers, w), sums, scales)


def window_volume(w: Value) -> Dim:
    """How many products go into one output, for filters whose first axis is the outputs."""
    return E.volume(w.shape[1:])
