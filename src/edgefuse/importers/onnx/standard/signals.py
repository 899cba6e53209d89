"""Fourier transforms and mel filters."""

from __future__ import annotations

import numpy as np

from edgefuse import limits
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.importers.expectations import number_in, shape_as, size_in
from edgefuse.importers.onnx.registry import operator
from edgefuse.importers.onnx.tensors import element_type
from edgefuse.operators import fourier


def _number(x: Value) -> int:
    return int(size_in(x))


def _transform(x: Value, axis: int, length: int | None, inverse: int, onesided: int) -> Value:
    axis = ops.axis_of(axis, x.ndim)
    if axis == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise ModelError(f"the last axis of {x.shape} must hold a real number or a complex one")
    parts = [ops.move_axis(part, axis, -1) for part in ops.unstack(ops.widened(x), -1)]
    given, to_real = int(x.shape[axis]), inverse and onesided
    length = (2 * (given - 1) if to_real else given) if length is None else length
    half = length // 2 + 1
    if to_real:  # Each frequency stands for its mirror image too, unless it is its own.
        own = ops.generate([half], lambda k: k.eq(0) | (2 * k).eq(length))
        parts = [
            fourier.resized(y, half) * ops.where(own, ops.full((), 1, y.dtype), 2) for y in parts
        ]
    real, *others = (fourier.resized(part, length) for part in parts)
    imaginary = others[0] if others else None
    if inverse:
        real, imaginary = fourier.dft(real, None if imaginary is None else -imaginary)
        results = [real / length] if to_real else [real / length, -imaginary / length]
    else:
        results = list(fourier.dft(real, imaginary, half if onesided else None))
    return ops.cast(ops.stack([ops.move_axis(y, -1, axis) for y in results], -1), x.dtype)


@operator("DFT", since=17)
def dft_by_attribute(
    x: Value, length: Value | None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return _transform(x, axis, None if length is None else _number(length), inverse, onesided)


@operator("DFT", since=20)
def dft(
    x: Value, length: Value | None, axis: Value | None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    along = -2 if axis is None else _number(axis)
    return dft_by_attribute(x, length, axis=along, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def stft(
    signal: Value, hop: Value, window: Value | None, length: Value | None, *, onesided: int = 1
) -> Value:
    if signal.ndim == 2:  # PyTorch leaves out the last axis of a real signal.
        signal = ops.expand_dims(signal, [2])
    batch, samples, parts = shape_as(signal, "batch samples parts")
    size = _number(length) if length is not None else samples if window is None else window.size
    step = _number(hop)
    _, (count,) = ops.sliding_window((samples,), [size], [step], None, "valid")
    frames = ops.gather(
        ops.widened(signal),
        (batch, count, size, parts),
        [],
        lambda at, _: (at[0], at[1] * step + at[2], at[3]),
    )
    if window is not None:
        frames *= ops.reshape(ops.widened(window), (size, 1))
    return ops.cast(_transform(frames, 2, None, 0, onesided), signal.dtype)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    count, size = _number(bands), _number(length)
    if not 0 <= count <= limits.MAX_SHAPE_ELEMENTS:
        raise ModelError(f"{count} is out of range for the number of bands")
    first, last = (np.log1p(number_in(edge) / 700) for edge in (low, high))
    hertz = 700 * np.expm1(np.linspace(first, last, count + 2, endpoint=False))
    edges = ((size + 1) * hertz // _number(rate)).astype(np.float32)
    left, center, right = (constant(edges[n : n + count]) for n in range(3))
    bins = ops.iota((size // 2 + 1, 1), 0, left.dtype)
    rising = (bins - left) / ops.maximum(center - left, 1)
    falling = (right - bins) / ops.maximum(right - center, 1)
    slopes = ops.relu(ops.where(bins < center, rising, falling))
    return ops.cast(ops.where(ops.equal(bins, center), 1, slopes), element_type(output_datatype))
