"""`round(accumulator * scale)` as float64 gives it, in the integers that every device has.

LiteRT's fully connected layer requantizes so. The result differs from a 31-bit multiplier's for
about one 8-bit value in ten million, and on every negative tie.
"""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32, I64, Array, DType
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tflite.quantization import round_away

_MOST_STEPS_CHECKED = 1 << 19
_LOW_BITS = 27
_LARGEST_ACCUMULATOR = (1 << 35) - 1
"""Its products with both parts of a 53-bit mantissa fit int64."""


def rounded_product(total: Value, real: Array, output: DType) -> Value:
    """int32 `total * real`, exact wherever `output` can hold it from some zero point."""
    reach = 1 << output.bits
    # Outside these bounds every product is 0, or every product but 0 saturates.
    real = np.clip(real, 2.0**-37, reach)
    if total.dtype is I32 and real.size * reach <= _MOST_STEPS_CHECKED:
        factors = _equivalent_rescale(real, reach)
        if factors is not None:
            return ops.rescale(total, *factors, double=False)
    fraction, exponent = np.frexp(real)
    mantissa = np.ldexp(fraction, 53).astype(np.int64)
    shift = (53 - _LOW_BITS - exponent).astype(np.int64)

    def product(a: Expr, m: Expr, shift: Expr) -> Expr:
        size = E.minimum(abs(a.cast(I64)), _LARGEST_ACCUMULATOR)
        high, low = size * (m >> _LOW_BITS), size * (m & ((1 << _LOW_BITS) - 1))
        # Within half a unit of float64's last place, a product just under a tie becomes the tie.
        excess_bits = 64 + _LOW_BITS - 53 - E.unary("clz", high + (low >> _LOW_BITS))
        half_unit = (1 << E.maximum(excess_bits, 0)) >> 1
        whole = (((high + ((low + half_unit) >> _LOW_BITS)) >> (shift - 1)) + 1) >> 1
        steps = E.minimum(whole, reach).cast(I32)
        return E.select(a < 0, -steps, steps)

    return apply(product, total, mantissa, shift)


def _equivalent_rescale(real: Array, reach: int) -> tuple[Array, Array] | None:
    """A multiplier and shift that step from one output to the next at the same accumulators.

    One of the two 31-bit neighbours of `real` nearly always does, and that is one cheap operation.
    """
    if real.min() < 2.0**-30 or real.max() >= 1:
        return None
    scales, steps = real.reshape(-1, 1), np.arange(1, reach + 1)
    first = np.floor((steps - 0.5) / scales)
    first += round_away(first * scales) < steps
    first = np.minimum(first, 1 << 31).astype(np.int64)
    fraction, exponent = np.frexp(scales)
    below, shift = np.ldexp(fraction, 31).astype(np.int64), 31 - exponent.astype(np.int64)
    chosen = np.zeros_like(below)
    for mantissa in (below, np.minimum(below + 1, (1 << 31) - 1)):
        # The bounds are strict, so that no tie is left for the sign to decide.
        reached = ((first * mantissa - 1) >> (shift - 1) >= 2 * steps - 1) | (first == 1 << 31)
        agrees = reached & ((first - 1) * mantissa >> (shift - 1) < 2 * steps - 1)
        chosen = np.where(agrees.all(axis=1, keepdims=True), mantissa, chosen)
    if not chosen.all():
        return None
    return chosen.astype(np.int32).reshape(real.shape), shift.astype(np.int32).reshape(real.shape)
