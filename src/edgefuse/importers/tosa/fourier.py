"""Fourier transforms."""

from __future__ import annotations

import numpy as np

from edgefuse import operators as ops
from edgefuse.graph import Value, constant
from edgefuse.importers.tosa.registry import forms, operator
from edgefuse.importers.tosa.rules import require, require_rank


def _twiddles(length: int, count: int, sign: int) -> tuple[Value, Value]:
    """The two parts of `exp(sign * 2 * pi * i * j * k / length)`, for `k` below `count`."""
    # Rounding makes the zeros at quarter turns exact.
    circle = np.exp(sign * 2j * np.pi * np.arange(length) / length).round(15)

    def matrix(part: np.typing.NDArray[np.float64]) -> Value:
        points = constant(part.astype(np.float32))
        return ops.gather(points, (length, count), [], lambda at, _: [at[0] * at[1] % length])

    return matrix(circle.real), matrix(circle.imag)


def _fourier(real: Value, imag: Value | None, sign: int) -> tuple[Value, Value]:
    """Rows and then columns, as matrix products. With no `imag`, half of each row."""
    require_rank(3, input=real)
    height, width = int(real.shape[1]), int(real.shape[2])
    require(
        height.bit_count() == width.bit_count() == 1,
        f"height {height} and width {width} must be powers of two",
    )

    def along_rows(a: Value, b: Value | None, count: int) -> tuple[Value, Value]:
        cos, sin = _twiddles(int(a.shape[2]), count, sign)
        parts = ops.matmul(a, cos), ops.matmul(a, sin)
        if b is not None:
            parts = parts[0] - ops.matmul(b, sin), parts[1] + ops.matmul(b, cos)
        return ops.transpose(parts[0], (0, 2, 1)), ops.transpose(parts[1], (0, 2, 1))

    return along_rows(*along_rows(real, imag, width // 2 + 1 if imag is None else width), height)


@operator("FFT2D", forms("FP32 FP32 -> FP32 FP32"))
def fft2d(real: Value, imag: Value, *, inverse: bool) -> tuple[Value, Value]:
    require(real.shape == imag.shape, f"the parts {real} and {imag} must have one shape")
    return _fourier(real, imag, 1 if inverse else -1)


@operator("RFFT2D", forms("FP32 -> FP32 FP32"))
def rfft2d(real: Value) -> tuple[Value, Value]:
    return _fourier(real, None, -1)
