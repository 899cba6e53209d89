"""Where the outputs of a `Resize` lie in its input, with the roundings that ONNX Runtime makes.

The standard gives the formulas and not their precision, and at a tie the last bit picks the pixel.
A scale of 0.6 is a little more as a float32, so output 9 lies at 14.999999 and not at 15.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, F64, I32
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply

_TIE = 1e-6
"""A fraction this close to a half counts as one."""


@dataclass(frozen=True)
class _Axis:
    """The lengths, the scale and the region to crop, each as a float32."""

    before: Expr
    after: Expr
    scale: Expr
    start: Expr
    end: Expr


def _half_pixel(n: Expr, a: _Axis) -> Expr:
    return (n + 0.5) / a.scale - 0.5


def _symmetric(n: Expr, a: _Axis) -> Expr:
    offset = a.before / 2 * (1 - a.after / (a.scale * a.before))
    return (offset.cast(F64) + (n.cast(F64) + 0.5) / a.scale.cast(F64) - 0.5).cast(F32)


def _crop(n: Expr, a: _Axis) -> Expr:
    last = a.before - 1
    spread = a.start * last + n * (a.end - a.start) * last / E.maximum(a.after - 1, 1)
    return E.select(a.after > 1, spread, (a.start + a.end) * 0.5 * last)


_TRANSFORMS: dict[str, Callable[[Expr, _Axis], Expr]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda n, a: E.select(a.after > 1, _half_pixel(n, a), 0),
    "tf_half_pixel_for_nn": lambda n, a: E.select(a.scale.eq(1), n, (n + 0.5) / a.scale),
    "asymmetric": lambda n, a: n / a.scale,
    "align_corners": lambda n, a: n * (a.before - 1) / E.maximum(a.after - 1, 1),
    "tf_crop_and_resize": _crop,
}


def of_axis(
    transform: str, before: Dim, after: Dim, scale: Expr, region: tuple[float, float]
) -> Value:
    """The input coordinate of each of the `after` outputs of an axis that was `before` long."""
    axis = _Axis(*(E.as_expr(x, F32) for x in (before, after, scale, *region)))
    return ops.generate([after], lambda n: _TRANSFORMS[transform](n.cast(F32), axis))


def nearest(coordinates: Value, rounding: str) -> Value:
    """The pixel that each coordinate rounds to, by a `nearest_mode`."""

    def pixel(x: Expr) -> Expr:
        if rounding in ("floor", "ceil"):
            return E.unary(rounding, x).cast(I32)
        is_tie = abs(x - E.unary("floor", x) - 0.5) <= _TIE
        preferred = E.unary(rounding.removeprefix("round_prefer_"), x)
        return E.select(is_tie, preferred, E.unary("round", x)).cast(I32)

    return apply(pixel, coordinates)
