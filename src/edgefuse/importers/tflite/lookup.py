"""Quantized functions of one tensor, as the tables that LiteRT builds for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I16, I32, Array, DType
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply, constant
from edgefuse.importers.tflite.quantization import round_away
from edgefuse.importers.tflite.tensors import Tensor
from edgefuse.reference import fold

RealFunction = Callable[[Array], Array]
_SEGMENTS = 512


def levels(dtype: DType) -> Array:
    """Every value of an integer type, rising, in int32."""
    return np.arange(dtype.lowest, dtype.highest + 1).astype(np.int32)


def entry(entries: Array, position: Value) -> Value:
    return ops.take(constant(entries), position, 0, negative="clamp")


def tabulated(function: Callable[[Value], Value], x: Value) -> Value:
    """An elementwise `function`. For eight bits it is worked out beforehand, as a table."""
    if x.dtype.bits != 8:
        return function(x)
    return ops.table(x, fold(function(constant(levels(x.dtype).astype(x.dtype.numpy)))))


def through_reals(function: RealFunction, x: Value, source: Tensor, output: Tensor) -> Value:
    """`function` of the reals that `x` stands for, quantized as `output`."""

    def in_float32(reals: Array) -> Array:
        # NumPy's float32 functions differ between processors; rounded float64 ones do not.
        return function(reals.astype(np.float64)).astype(np.float32)

    if x.dtype is I16:
        return interpolate(
            segment_table(in_float32, source.scale, source.zero_point, output.scale), x
        )
    reals = (levels(x.dtype) - source.zero_point).astype(np.float32) * source.scale
    steps = round_away(in_float32(reals) * (np.float32(1) / output.scale)) + output.zero_point
    entries = np.clip(np.nan_to_num(steps), output.dtype.lowest, output.dtype.highest)
    return ops.table(x, entries.astype(output.dtype.numpy))


def segment_table(
    function: RealFunction, scale: np.floating[Any], zero_point: int, output_scale: np.floating[Any]
) -> Array:
    """513 samples over the range of int16, in the precision of the scales.

    Each is moved by half of the error that a straight line would have in mid-segment.
    """
    first, last = scale * (-32768 - zero_point), scale * (32767 - zero_point)
    step = (last - first) / _SEGMENTS
    gain = 65536 / (output_scale * 32767 - output_scale * -32768)
    starts = first + np.arange(_SEGMENTS + 1, dtype=scale.dtype) * step
    exact = function(starts) * gain
    samples = round_away(exact[:-1])
    middles = round_away(function(starts[:-1] + step / 2) * gain)
    error = round_away((exact[1:] + samples) / 2) - middles
    end = round_away(function(np.array([last])) * gain)
    entries = np.concatenate([samples - round_away(error / 2), end])
    table: Array = np.clip(np.nan_to_num(entries, nan=32767), -32768, 32767).astype(np.int16)
    return table


def interpolate(table: Array, x: Value) -> Value:
    """The int16 `x` through a `segment_table`."""
    segment = (ops.cast(x, I32) >> 7) + _SEGMENTS // 2

    def blend(a: Expr, base: Expr, slope: Expr) -> Expr:
        return (base.cast(I32) + ((slope.cast(I32) * (a.cast(I32) & 127) + 64) >> 7)).cast(I16)

    return apply(blend, x, entry(table[:-1], segment), entry(np.diff(table), segment))


_SIGMOID_EXCESS = (
    "0110101011111111111111111111221112121111111211111111111111111111"
    "1011101011111111111110111100011001111101000110111011101100010011"
    "0101001100011010111110111100110010000001010001000110101001110000"
    "0111001101101010101001011011001100110001100001110000011111000001"
)
"""How far each of LiteRT's samples lies above `floor(65536 * sigmoid(n / 24))`."""


def _sigmoid_of_magnitude(x: Value, bits: int, beyond: int) -> Value:
    """Interpolates between samples that are `2**bits` apart, to `16 + bits` fractional bits."""
    samples = np.floor(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int32)
    samples += np.array(list(_SIGMOID_EXCESS), np.int32)
    bases = np.append(samples[:-1] << bits, beyond).astype(np.int32)
    slopes = np.append(np.diff(samples), 0).astype(np.int32)
    segment = abs(x) >> bits
    return entry(bases, segment) + entry(slopes, segment) * (abs(x) & ((1 << bits) - 1))


def _in_sample_units(x: Value, source: Tensor, exact_shifts: tuple[int, ...]) -> Value:
    """`x` at the scale 1 / (3 * 4096)."""
    gain, shift = float(source.scale) * 4096, 0
    # LiteRT takes a scale that is close to one of these powers of two to be that power.
    gain = 3 * next((2.0**n for n in exact_shifts if abs(np.log2(gain) - n) < 1e-3), gain)
    while gain <= 32767 / 2 and shift <= 30:
        gain, shift = gain * 2, shift + 1
    return (ops.cast(x, I32) * int(gain) + (1 << shift >> 1)) >> shift


def sigmoid_int16(x: Value, source: Tensor) -> Value:
    """At the scale 2**-15."""
    x = _in_sample_units(x, source, (0,))

    def mirrored(a: Expr, y: Expr) -> Expr:
        return ((E.select(a >= 0, y, (1 << 25) - 1 - y) + (1 << 9)) >> 10).cast(I16)

    return apply(mirrored, x, _sigmoid_of_magnitude(x, 9, 0x7FFF << 10))


def tanh_int16(x: Value, source: Tensor) -> Value:
    """At the scale 2**-15, as `2 * sigmoid(2 * x) - 1`."""
    x = _in_sample_units(x, source, (0, 1))

    def mirrored(a: Expr, y: Expr) -> Expr:
        return ((E.select(a >= 0, y - (1 << 23), (1 << 23) - 1 - y) + (1 << 7)) >> 8).cast(I16)

    return apply(mirrored, x, _sigmoid_of_magnitude(x, 8, 0xFFFF << 8))
