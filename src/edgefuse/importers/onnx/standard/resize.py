"""Resize, one axis at a time.

Interpolation takes its source coordinates as ratios of integers. Which pixel is nearest, and
whether a point is inside the image, can turn on a last bit: `float_coordinates` decides those.
Either way an image's size stays symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, I64
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply, as_value
from edgefuse.importers.onnx.registry import Floats, Ints, one_of, operator
from edgefuse.importers.onnx.standard import float_coordinates
from edgefuse.importers.onnx.standard.movement import distinct_axes
from edgefuse.operators.shape_arithmetic import as_size, elements_of

_LARGEST_DENOMINATOR = 1 << 16
_LARGEST_SIMPLE = 1 << 10
_MOST_UNROLLED_TAPS = 4
_ONLY_DIVIDE = "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"
"""The transformations whose one inexact step is a division by the scale."""

Pick = Callable[[Expr], Expr]
"""From an output's place on an axis to its input's."""


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `before` to `after` elements, at a scale of `up / down`."""

    before: Dim
    after: Dim
    up: Dim
    down: Dim
    scale: Expr
    """The scale as a float32."""

    @property
    def has_exact_scale(self) -> bool:
        """Whether float32 holds the scale exactly, so that dividing by it keeps a tie a tie."""
        if not (isinstance(self.up, int) and isinstance(self.down, int)):
            return False
        return self.up <= _LARGEST_SIMPLE and self.scale.value == Fraction(self.up, self.down)


def _axis(before: Dim, after: Dim, up: Dim, down: Dim) -> _Axis:
    return _Axis(before, after, up, down, E.as_expr(up, F32) / E.as_expr(down, F32))


@dataclass(frozen=True)
class _Line:
    """Output element `n` lies at input coordinate `(n * slope + offset) / denominator`."""

    slope: Dim
    offset: Dim
    denominator: Dim

    def numerator(self, n: Expr) -> Expr:
        return n * self.slope + self.offset


def _half_pixel(axis: _Axis, shift: Dim = 0) -> _Line:
    return _Line(2 * axis.down, axis.down - axis.up + shift, 2 * axis.up)


def _align_corners(axis: _Axis) -> _Line:
    if E.same(axis.before, axis.after):
        return _Line(1, 0, 1)
    return _Line(E.larger(axis.before - 1, 0), 0, E.larger(axis.after - 1, 1))


def _pytorch_half_pixel(axis: _Axis) -> _Line:
    line = _half_pixel(axis)
    return replace(line, offset=E.choose(axis.after, "le", 1, 0, line.offset))


def _crop(axis: _Axis, start: Fraction, end: Fraction) -> _Line:
    unit, last = math.lcm(start.denominator, end.denominator), axis.before - 1
    first, final = int(start * unit) * last, int(end * unit) * last
    steps = E.choose(axis.after, "le", 1, 2, axis.after - 1)
    offset = E.choose(axis.after, "le", 1, first + final, first * (axis.after - 1))
    return _Line(final - first, offset, unit * steps)


_TRANSFORMS: dict[str, Callable[[_Axis], _Line]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda a: _half_pixel(a, a.before * a.up - a.after * a.down),
    "pytorch_half_pixel": _pytorch_half_pixel,
    "tf_half_pixel_for_nn": lambda a: _half_pixel(a, E.choose(a.up, "eq", a.down, 0, a.up)),
    "asymmetric": lambda a: _Line(a.down, 0, a.up),
    "align_corners": _align_corners,
}
_ROUNDINGS: dict[str, Callable[[Expr, Dim], Expr]] = {
    "floor": lambda n, d: n // d,
    "ceil": lambda n, d: (n + d - 1) // d,
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
    "round_prefer_floor": lambda n, d: (2 * n + d - 1) // (2 * d),
}


def _fraction(number: float) -> Fraction:
    """The ratio that a float32 stands for: a third for 0.33333334."""
    if not abs(number) < _LARGEST_DENOMINATOR:
        raise ModelError(f"{number} is out of range for a scale or a region")
    exact = Fraction(float(number))
    simple = exact.limit_denominator(_LARGEST_SIMPLE)
    if np.float32(float(simple)) == np.float32(number):
        return simple
    return exact.limit_denominator(_LARGEST_DENOMINATOR)


def _scaled_axis(before: Dim, scale: float) -> _Axis:
    ratio = _fraction(scale)
    if ratio <= 0:
        raise ModelError(f"a scale must be positive, not {scale}")
    if ratio == float(scale):
        after = before * ratio.numerator // ratio.denominator
    else:  # The product is rounded to float32 before its fraction is dropped.
        product = apply(lambda size: (size * float(scale)).cast(I64), as_value(before, F32))
        (after,) = ops.sizes_of(product)
    return _Axis(before, after, ratio.numerator, ratio.denominator, E.const(scale, F32))


def _ratio(scale: Expr) -> tuple[Dim, Dim] | None:
    """A scale that the model computes from sizes, as a numerator and a denominator."""
    if scale.is_const:
        return _fraction(scale.value).as_integer_ratio()
    if scale.op == "cast" and scale.args[0].dtype.is_integer:
        size = as_size(scale.args[0])
        return None if size is None else (size, 1)
    if scale.op not in ("div", "mul", "add", "sub", "min", "max"):
        return None
    left, right = map(_ratio, scale.args)
    if left is None or right is None:
        return None
    (a, b), (c, d) = left, right
    if scale.op in ("div", "mul"):
        return (a * d, b * c) if scale.op == "div" else (a * c, b * d)
    if scale.op in ("add", "sub"):
        return a * d + b * c * (1 if scale.op == "add" else -1), b * d
    return (E.smaller if scale.op == "min" else E.larger)(a * d, b * c), b * d


def _scaled_axes(before: Sequence[Dim], scales: Value) -> list[_Axis]:
    elements = [] if scales.is_constant else elements_of(scales)
    ratios = [ratio for ratio in map(_ratio, elements) if ratio is not None]
    if len(ratios) < len(before):
        return list(map(_scaled_axis, before, ops.data_of(scales)))
    return list(map(_computed_axis, before, elements, ratios))


def _computed_axis(before: Dim, scale: Expr, ratio: tuple[Dim, Dim]) -> _Axis:
    up, down = ratio
    if not (E.at_most(1, up) and E.at_most(1, down)):
        raise ModelError(f"a scale must be positive, not {up} / {down}")
    if fixed := _constant_ratio(up, down):
        return _scaled_axis(before, scale.value if scale.is_const else float(np.float32(fixed)))
    (after,) = ops.sizes_of(ops.generate((), lambda: (scale * before).cast(I64)))
    return _Axis(before, after, up, down, scale)


def _constant_ratio(up: Dim, down: Dim) -> Fraction | None:
    """`up / down`, if it is the same at every size."""
    ratio = Fraction(_growth(up), _growth(down))
    return ratio if E.as_expr(up * ratio.denominator) is E.as_expr(down * ratio.numerator) else None


def _growth(size: Dim) -> int:
    """The greatest common factor of a size's terms."""
    terms, constant = E.terms_of(E.as_expr(size))
    return math.gcd(constant, *terms.values())


def _sized_axis(before: Dim, after: Dim) -> _Axis:
    if not (E.at_most(0, after) and E.either((1, "le", before), (after, "eq", 0))):
        raise ModelError(f"cannot resize an axis of {before} to {after}")
    if E.same(after, 0) or E.same(before, after):
        return _axis(before, after, 1, 1)
    ratio = _constant_ratio(after, before)
    return _axis(before, after, *((after, before) if ratio is None else ratio.as_integer_ratio()))


def _proportional_axes(before: Sequence[Dim], sizes: Sequence[Dim], smallest: bool) -> list[_Axis]:
    best, *others = (_sized_axis(*pair) for pair in zip(before, sizes, strict=True))
    up, down = best.up, best.down
    for other in others:
        low, high = (other.up * down, up * other.down)[:: 1 if smallest else -1]
        up, down = (
            E.choose(low, "lt", high, *pair) for pair in ((other.up, up), (other.down, down))
        )
    return [_axis(size, (2 * size * up + down) // (2 * down), up, down) for size in before]


def _nearest(x: Value, shape: Sequence[Dim], pixels: dict[int, Value | Pick]) -> Value:
    """The pixels of each resized axis are given by a vector or by a formula."""
    tables = {
        axis: ops.reshape(table, (shape[axis], *[1] * (x.ndim - 1 - axis)))
        for axis, table in pixels.items()
        if isinstance(table, Value)
    }

    def source(at: Sequence[Expr], entries: Sequence[Expr]) -> list[Expr]:
        place = {axis: pick(at[axis]) for axis, pick in pixels.items() if callable(pick)}
        place.update(zip(tables, entries, strict=True))
        return [place.get(axis, n) for axis, n in enumerate(at)]

    return ops.gather(x, shape, list(tables.values()), source)


def _pick(line: _Line, rounding: str) -> Pick:
    return lambda n: _ROUNDINGS[rounding](line.numerator(n), line.denominator)


def _linear_weight(distance: Expr) -> Expr:
    return E.maximum(1 - abs(distance), 0)


def cubic_weight(distance: Expr, a: float) -> Expr:
    """Keys' kernel."""
    t = abs(distance)
    near = ((a + 2) * t - (a + 3)) * t * t + 1
    far = ((a * t - 5 * a) * t + 8 * a) * t - 4 * a
    return E.select(t <= 1, near, E.select(t < 2, far, 0))


@dataclass(frozen=True)
class _Filter:
    weight: Callable[[Expr], Expr]
    radius: int
    antialias: bool
    exclude_outside: bool

    def resample(self, x: Value, position: int, axis: _Axis, line: _Line) -> Value:
        down = E.larger(axis.down, axis.up) if self.antialias else axis.up
        stretched = not E.same(down, axis.up)
        radius = E.ceil_div(self.radius * down, axis.up) if stretched else self.radius
        dtype, shape = x.dtype, (axis.after, 2 * radius)

        def place(n: Expr, tap: Expr) -> Expr:
            return line.numerator(n) // line.denominator + tap + 1 - radius

        def weigh(n: Expr, tap: Expr) -> Expr:
            past = (line.numerator(n) % line.denominator).cast(dtype) / line.denominator
            distance = (tap + 1 - radius).cast(dtype) - past
            result = self.weight(distance * axis.up / down if stretched else distance)
            inside = (place(n, tap) >= 0) & (place(n, tap) < axis.before)
            return E.select(inside, result, 0) if self.exclude_outside else result

        places = ops.generate(shape, lambda n, tap: place(n, tap).cast(I32))
        weights = ops.generate(shape, weigh)
        if stretched or self.exclude_outside:
            total = ops.reduce("add", weights, [1])
            weights = weights / ops.where(ops.equal(total, 0), 1, total)
        if isinstance(radius, int) and 2 * radius <= _MOST_UNROLLED_TAPS:
            return ops.resample(x, position, ops.unstack(places, 1), ops.unstack(weights, 1))
        taps = ops.take(x, places, position, negative="clamp")
        weights = ops.reshape(weights, (*shape, *[1] * (x.ndim - 1 - position)))
        return ops.reduce("add", taps * weights, [position + 1], keepdims=False)


def _interpolate(x: Value, axes: dict[int, _Axis], lines: dict[int, _Line], by: _Filter) -> Value:
    y = ops.cast(x, x.dtype.wide if x.dtype.is_float else F32)
    # The last axis is read a pixel at a time, so it goes where the image is likely to be smallest.
    for position in sorted(lines, reverse=not by.antialias):
        y = by.resample(y, position, axes[position], lines[position])
    if x.dtype.is_float:
        return ops.cast(y, x.dtype)
    return ops.saturate(ops.unary("rint", y), x.dtype)


def _is_identity(axis: _Axis, line: _Line) -> bool:
    pairs = (axis.before, axis.after), (line.slope, line.denominator), (line.offset, 0)
    return all(E.same(*pair) for pair in pairs) or E.same_shape((axis.before, axis.after), (1, 1))


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None,
    scales: Value | None,
    sizes: Value | None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    transform, crops = coordinate_transformation_mode, "tf_crop_and_resize"
    one_of("coordinate_transformation_mode", transform, *_TRANSFORMS, crops)
    one_of("mode", mode, "nearest", "linear", "cubic")
    chosen = distinct_axes(axes, x.ndim)
    planned = _plan([x.shape[n] for n in chosen], scales, sizes, keep_aspect_ratio_policy)
    by_axis = dict(zip(chosen, planned, strict=True))
    shape = [by_axis[n].after if n in by_axis else size for n, size in enumerate(x.shape)]
    regions = dict.fromkeys(chosen, (0.0, 1.0))
    if transform != crops:
        every = [_TRANSFORMS[transform](axis) for axis in planned]
    elif roi is None or roi.size != 2 * len(chosen):
        raise ModelError(f"{crops} needs a start and an end for each of {len(chosen)} axes")
    else:
        starts, ends = ops.data_of(roi).reshape(2, -1).tolist()
        regions = dict(zip(chosen, zip(starts, ends, strict=True), strict=True))
        every = [_crop(by_axis[n], *map(_fraction, regions[n])) for n in chosen]
    lines = {
        n: line for n, line in zip(chosen, every, strict=True) if not _is_identity(by_axis[n], line)
    }
    if not lines or E.is_empty(shape):
        return ops.full(shape, 0, x.dtype) if lines else x

    def coordinates(n: int) -> Value:
        axis = by_axis[n]
        return float_coordinates.of_axis(transform, axis.before, axis.after, axis.scale, regions[n])

    if mode == "nearest":
        one_of("nearest_mode", nearest_mode, *_ROUNDINGS)
        pixels: dict[int, Value | Pick] = {
            n: _pick(line, nearest_mode)
            if transform in _ONLY_DIVIDE and by_axis[n].has_exact_scale
            else float_coordinates.nearest(coordinates(n), nearest_mode)
            for n, line in lines.items()
        }
        y = _nearest(x, shape, pixels)
    else:
        weight = _linear_weight if mode == "linear" else lambda t: cubic_weight(t, cubic_coeff_a)
        by = _Filter(weight, 1 if mode == "linear" else 2, bool(antialias), bool(exclude_outside))
        y = _interpolate(x, by_axis, lines, by)
    if transform == crops:
        fill = ops.cast(as_value(float(extrapolation_value)), x.dtype)
        for n in lines:
            at = ops.reshape(coordinates(n), (shape[n], *[1] * (x.ndim - 1 - n)))
            y = ops.where((at < 0) | (at > x.shape[n] - 1), fill, y)
    return y


def _plan(before: list[Dim], scales: Value | None, sizes: Value | None, policy: str) -> list[_Axis]:
    one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    given = [x for x in (scales, sizes) if x is not None and not E.is_empty(x.shape)]
    if len(given) != 1 or given[0].shape != (len(before),):
        raise ModelError(f"it needs either scales or sizes, for {len(before)} axes")
    if given[0] is scales:
        return _scaled_axes(before, given[0])
    after = ops.sizes_of(given[0])
    if len(before) > 2 and isinstance(after[0], int):
        E.agree(before[0], after[0])  # Most likely the batch, which the exporter took as fixed.
    if policy != "stretch":
        return _proportional_axes(before, after, policy == "not_larger")
    return [_sized_axis(*pair) for pair in zip(before, after, strict=True)]


@operator("Resize")
@operator("Upsample", since=9)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    mode = "linear" if mode == "bilinear" else mode
    # These versions round down on the axes that grow, and up on those that shrink.
    steps = {"floor": ops.maximum(scales, 1), "ceil": ops.minimum(scales, 1)}
    for rounding, part in steps.items():
        x = resize(
            *(x, None, part, None),
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode=rounding,
        )
    return x


@operator("Upsample")
def upsample_by_attribute(x: Value, *, scales: Floats, mode: str = "nearest") -> Value:
    return upsample(x, as_value(np.array(scales, np.float32)), mode=mode)
