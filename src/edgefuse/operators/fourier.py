"""The discrete Fourier transform, as matrix products."""

from __future__ import annotations

import math

import numpy as np

from edgefuse import limits
from edgefuse.dtypes import Array, DType
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.operators.convolution import matmul
from edgefuse.operators.elementwise import generate, where
from edgefuse.operators.movement import move_axis, pad, reshape, slice_axis

Complex = tuple[Value, Value]
"""The real and the imaginary part."""

_LONGEST_DIRECT = 512
_LONGEST = limits.MAX_FOLDED_BYTES // 256


def resized(x: Value, length: int) -> Value:
    """The last axis cut to `length`, or filled up with zeros."""
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, length - x.shape[-1])])


def _parts(numbers: Array, dtype: DType) -> Complex:
    return constant(numbers.real.astype(dtype.numpy)), constant(numbers.imag.astype(dtype.numpy))


def _roots(rows: int, columns: int, length: int, dtype: DType) -> Complex:
    turns = np.outer(np.arange(rows), np.arange(columns)) % length
    roots = np.exp(-2j * np.pi / length * turns)
    # The sine of a float's pi is not zero, and its sign would turn a phase from -pi to pi.
    return _parts(np.where(4 * turns % length == 0, roots.round(), roots), dtype)


def _times(real: Value, imaginary: Value | None, by: Complex) -> Complex:
    if imaginary is None:
        return real * by[0], real * by[1]
    return real * by[0] - imaginary * by[1], real * by[1] + imaginary * by[0]


def dft(real: Value, imaginary: Value | None, bins: int | None = None) -> Complex:
    """The first `bins` frequencies along the last axis.

    Those of a real signal are exactly real at zero and at half the sampling rate.
    """
    length = int(real.shape[-1])
    if not 0 < length <= _LONGEST:
        raise ModelError(f"a Fourier transform takes 1 to {_LONGEST:,} samples, not {length:,}")
    bins = length if bins is None else bins
    if length <= _LONGEST_DIRECT:
        cos, sin = _roots(length, bins, length, real.dtype)
        a, b = matmul(real, cos), matmul(real, sin)
        if imaginary is None:
            return a, b
        return a - matmul(imaginary, sin), b + matmul(imaginary, cos)
    factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    a, b = _by_factors(real, imaginary, factor) if factor > 1 else _by_chirps(real, imaginary)
    if imaginary is None:
        b = where(generate([length], lambda k: (2 * k % length).eq(0)), 0, b)
    return slice_axis(a, -1, 0, bins), slice_axis(b, -1, 0, bins)


def _by_factors(real: Value, imaginary: Value | None, rows: int) -> Complex:
    """Cooley and Tukey: the columns' transforms, a twist, and the rows' transforms."""
    *batch, length = real.shape
    columns = int(length) // rows

    def turned(x: Value) -> Value:
        return move_axis(x, -1, -2)

    def folded(x: Value) -> Value:
        return turned(reshape(x, (-1, rows, columns)))

    a, b = dft(folded(real), None if imaginary is None else folded(imaginary))
    a, b = _times(a, b, _roots(columns, rows, int(length), real.dtype))
    a, b = dft(turned(a), turned(b))
    return reshape(turned(a), (*batch, length)), reshape(turned(b), (*batch, length))


def _by_chirps(real: Value, imaginary: Value | None) -> Complex:
    """Bluestein: a prime length as a convolution, whose length is a power of two."""
    length, dtype = int(real.shape[-1]), real.dtype
    size = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(-1j * np.pi / length * (np.arange(length) ** 2 % (2 * length)))
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    a, b = _times(real, imaginary, _parts(chirp, dtype))
    a, b = _times(
        *dft(resized(a, size), resized(b, size)), _parts(np.fft.fft(kernel) / size, dtype)
    )
    b, a = dft(b, a, length)
    return _times(a, b, _parts(chirp, dtype))
