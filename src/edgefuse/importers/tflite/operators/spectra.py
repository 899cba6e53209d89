"""Fourier transforms, complex numbers, and the audio features built on them."""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, Array
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, constant
from edgefuse.importers.expectations import exactly, shape_as
from edgefuse.importers.tflite.registry import FLOAT, operator
from edgefuse.importers.tflite.tracer import Node
from edgefuse.operators.fourier import Complex, dft, resized

_COMPLEX = "complex64 complex128"
_LEAST_BAND_ENERGY = 1e-12
_LONGEST = 1 << 24
"""Of a window, and of the matrices of `Mfcc`, in elements."""


def _check_length(what: str, length: Dim) -> None:
    if not 0 < length <= _LONGEST:
        raise ModelError(f"{what} is {length:,}, and must be from 1 to {_LONGEST:,}")


def _half_spectrum(x: Value, length: int) -> Complex:
    """The frequencies that do not repeat, of real rows that are cut or padded to `length`."""
    return dft(resized(x, length), None, length // 2 + 1)


@operator("RFFT2D", types=FLOAT)
def rfft2d(node: Node, x: Value, lengths: Value) -> Value:
    height, width = map(int, exactly(2, ops.sizes_of(lengths), "lengths"))
    shape_as(x, "... rows columns")
    a, b = (resized(ops.move_axis(part, -1, -2), height) for part in _half_spectrum(x, width))
    return ops.move_axis(ops.stack((a, b) if height == 1 else dft(a, b), -1), -2, -3)


@operator("REAL", types=_COMPLEX)
def real(node: Node, x: Value) -> Value:
    return ops.unstack(x, -1)[0]


@operator("IMAG", types=_COMPLEX)
def imaginary(node: Node, x: Value) -> Value:
    return ops.unstack(x, -1)[1]


@operator("COMPLEX_ABS", types=_COMPLEX)
def magnitude(node: Node, x: Value) -> Value:
    a, b = ops.unstack(abs(x), -1)
    # By the ratio of the parts, as their squares could overflow.
    larger, smaller = ops.maximum(a, b), ops.minimum(a, b)
    ratio = ops.where(smaller < larger, smaller / larger, 1.0)
    return larger * ops.unary("sqrt", ratio * ratio + 1)


@operator("AudioSpectrogram", types=FLOAT)
def spectrogram(node: Node, audio: Value) -> Value:
    size, stride = node.integer("window_size"), node.integer("stride")
    _check_length("its window", size)
    _check_length("its stride", stride)
    samples, channels = shape_as(audio, "samples channels")
    count = E.larger((samples - size) // stride + 1, 0)
    frames = ops.gather(
        audio, (channels, count, size), [], lambda at, _: (at[1] * stride + at[2], at[0])
    )
    hann = constant(0.5 - 0.5 * np.cos(2 * np.pi * np.arange(size) / size), F32)
    a, b = _half_spectrum(frames * hann, 1 << (size - 1).bit_length())
    power = a * a + b * b
    return power if node.attributes.get("magnitude_squared") else ops.unary("sqrt", power)


def _mel_filters(bins: int, rate: int, bands: int, low: int, high: int) -> Array:
    """`(bins, bands)` of triangles that are evenly spaced in mels from `low` to `high` hertz."""

    def mels(hertz: Array | int) -> Array:
        return np.asarray(1127 * np.log1p(hertz / 700))

    width, places = 0.5 * rate / (bins - 1), np.arange(bins)
    steps = (mels(places * width) - mels(low)) / (mels(high) - mels(low)) * (bands + 1)
    used = (places >= int(1.5 + low / width)) & (places <= int(high / width))
    triangles = np.maximum(1 - abs(steps[:, None] - np.arange(1, bands + 1)), 0)
    return np.asarray(triangles * used[:, None])


@operator("Mfcc", types=FLOAT)
def cepstrum(node: Node, power: Value, sample_rate: Value) -> Value:
    low, high, bands, count = (
        node.integer(name)
        for name in (
            *("lower_frequency_limit", "upper_frequency_limit"),
            *("filterbank_channel_count", "dct_coefficient_count"),
        )
    )
    (rate,) = map(int, exactly(1, ops.sizes_of(sample_rate), "sample rates"))
    bins = int(shape_as(power, "... bins")[-1])
    if bins < 2:
        raise ModelError(f"its spectrum has {bins} bins, and needs two or more")
    if not (0 <= low < high <= rate / 2 and 0 < count <= bands):
        raise ModelError(
            f"{count} coefficients of {bands} bands from {low} to {high} Hz do not fit a sample "
            f"rate of {rate}"
        )
    _check_length("the size of its matrices", bands * max(bins, count))
    filters = constant(_mel_filters(bins, rate, bands, low, high), F32)
    energies = ops.maximum(ops.matmul(ops.unary("sqrt", power), filters), _LEAST_BAND_ENERGY)
    cosines = np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(count)))
    return ops.matmul(ops.unary("log", energies), constant(cosines * np.sqrt(2 / bands), F32))
