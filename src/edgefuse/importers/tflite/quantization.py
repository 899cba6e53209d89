"""LiteRT's requantization, as `rescale`, and the fused activations that end most operators."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import numpy.typing as npt

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32, I64, Array
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tflite.tensors import Tensor


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


_BOUNDS: dict[int, tuple[int | None, int | None]] = {
    Activation.NONE: (None, None),
    Activation.RELU: (0, None),
    Activation.RELU_N1_TO_1: (-1, 1),
    Activation.RELU6: (0, 6),
}


def round_away(x: npt.ArrayLike) -> Array:
    """C's `round`, in the precision of `x`."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


@dataclass(frozen=True)
class Multiplier:
    """Positive reals as `mantissa * 2**(exponent - 31)`: one, or one for each channel."""

    mantissa: Array
    exponent: Array

    @staticmethod
    def of(real: npt.ArrayLike) -> Multiplier:
        real = np.asarray(real, np.float64)
        if not (np.isfinite(real) & (real >= 0)).all():
            raise ModelError("its scales give a multiplier that is negative or not finite")
        fraction, exponent = np.frexp(real)
        mantissa = round_away(fraction * 2.0**31).astype(np.int64)
        carry = mantissa >> 31
        mantissa, exponent = mantissa >> carry, exponent + carry
        tiny, huge = exponent < -31, exponent > 30
        mantissa = np.select([tiny, huge], [0, (1 << 31) - 1], mantissa)
        exponent = np.select([tiny, huge], [0, 30], exponent)
        return Multiplier(mantissa.astype(np.int32), exponent.astype(np.int32))

    @property
    def short_mantissa(self) -> Array:
        """The mantissa rounded to 15 bits."""
        return np.asarray(np.minimum((self.mantissa.astype(np.int64) + (1 << 15)) >> 16, 0x7FFF))

    def times(self, x: Expr, *, double: bool = True) -> Expr:
        """The product with an int32, for a single multiplier."""
        return E.rescale(x, self.mantissa.item(), 31 - self.exponent.item(), double=double)


def rescale(x: Value, real: npt.ArrayLike, *, double: bool = True) -> Value:
    """int32 `x * real`, as LiteRT's `MultiplyByQuantizedMultiplier`. `real` broadcasts.

    It rounds twice if `double`. An int64 `x` meets a 16-bit mantissa, and rounds once.
    """
    multiplier = Multiplier.of(real)
    if x.dtype is not I64:
        return ops.rescale(x, multiplier.mantissa, 31 - multiplier.exponent, double=double)
    short = multiplier.short_mantissa
    shift = np.maximum(15 - multiplier.exponent, 1).astype(np.int64)
    return apply(lambda a, m, s: (((a * m >> (s - 1)) + 1) >> 1).cast(I32), x, short, shift)


def scale_ratio(source: Tensor, output: Tensor) -> float:
    """From the steps of one tensor to those of another, divided in float64."""
    return float(source.scale) / float(output.scale)


def require_output(output: Tensor, scale: float, zero_point: float) -> None:
    """For arithmetic that gives these parameters, whichever the file declares."""
    # Quantizers differ on whether the range has 2**n steps, or one fewer.
    if not math.isclose(output.scale, scale, rel_tol=0.01) or output.zero_point != zero_point:
        raise ModelError(
            f"its output must have the scale {scale:g} and the zero point {zero_point}, not "
            f"{output.scale:g} and {output.zero_point}"
        )


def centered(x: Value, tensor: Tensor) -> Value:
    """`x` less its zero point, in int32."""
    return apply(lambda a: a.cast(I32) - tensor.zero_point, x)


def parameters(tensor: Tensor, rank: int) -> tuple[Array, Array]:
    """The scales and zero points, shaped to broadcast against the tensor."""
    if tensor.scales.size <= 1:
        return np.asarray(tensor.scale), np.asarray(tensor.zero_point, np.int32)
    line = (-1, *[1] * (rank - 1 - tensor.axis))
    return tensor.scales.reshape(line), tensor.zero_points.astype(np.int32).reshape(line)


def real_value(x: Value, tensor: Tensor) -> Value:
    """The float32 that `x` stands for, by one scale or by one for each channel."""
    return ops.dequantize(x, *parameters(tensor, x.ndim))


def _bounds(activation: int) -> tuple[int | None, int | None]:
    if activation not in _BOUNDS:
        name = {known.value: known.name for known in Activation}.get(activation, activation)
        raise ModelError(f"the fused activation {name} is not supported")
    return _BOUNDS[activation]


def activate(x: Value, activation: int) -> Value:
    """A fused activation of a tensor that is not quantized."""
    return ops.clip(x, *_bounds(activation))


def quantized_range(output: Tensor, low: float | None, high: float | None) -> tuple[int, int]:
    """The integers of `output` that stand for the reals from `low` to `high`."""
    if not output.dtype.is_integer:
        raise ModelError(f"its output must be quantized as its input is, and is {output.type}")
    least, most = int(output.dtype.lowest), int(output.dtype.highest)

    def level(real: float) -> int:
        steps = float(round_away(np.float32(real) / output.scale))
        return int(np.clip(steps + output.zero_point, least, most))

    return least if low is None else level(low), most if high is None else level(high)


def saturate(x: Value, output: Tensor, activation: int = Activation.NONE) -> Value:
    """Integers clamped to the activation's range, in the type of `output`."""
    low, high = quantized_range(output, *_bounds(activation))
    return apply(lambda a: E.clamp(a, low, high).cast(output.dtype), x)


def requantize(
    total: Value,
    real: npt.ArrayLike,
    output: Tensor,
    activation: int = Activation.NONE,
    *,
    double: bool = True,
) -> Value:
    """Rescales an accumulator by `real`, adds the output's zero point, and saturates."""
    return saturate(rescale(total, real, double=double) + output.zero_point, output, activation)
