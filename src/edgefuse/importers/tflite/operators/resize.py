"""Resizing images. Coordinates take the same roundings as LiteRT's, which decide the ties."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I8, I16, I32, I64
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tflite.registry import FLOAT_OR_QUANTIZED, Options, operator
from edgefuse.importers.tflite.tracer import Node

_MODES = "align_corners:bool half_pixel_centers:bool"
_FRACTION_BITS = 10
_ONE = 1 << _FRACTION_BITS


@dataclass(frozen=True)
class _Axis:
    """`outputs` places, of which every `steps` span `span` of the input's."""

    outputs: Dim
    span: Dim
    steps: Dim

    @property
    def scale(self) -> Expr:
        return E.as_expr(self.span, F32) / E.as_expr(self.steps, F32)

    def line(self, function: Callable[[Expr], Expr]) -> Value:
        return ops.generate([self.outputs], function)


def _axes(node: Node, x: Value, size: Value) -> list[_Axis]:
    sizes = ops.sizes_of(size)
    if x.ndim != 4 or len(sizes) != 2 or any(n <= 0 for n in (*sizes, *x.shape[1:3])):
        raise ModelError(f"cannot resize {x} to {sizes}")
    axes = []
    for inputs, outputs in zip(x.shape[1:3], sizes, strict=True):
        corners = E.choose(outputs, "le", 1, 0, int(node.options.align_corners))
        axes.append(_Axis(outputs, inputs - corners, outputs - corners))
    return axes


def _pixels(x: Value, rows: Value, columns: Value) -> Value:
    shape = (x.shape[0], rows.size, columns.size, x.shape[3])
    places = [ops.reshape(rows, (rows.size, 1, 1)), ops.reshape(columns, (columns.size, 1))]
    return ops.gather(x, shape, places, lambda at, n: (at[0], *n, at[3]))


@operator(
    "RESIZE_NEAREST_NEIGHBOR",
    Options("ResizeNearestNeighborOptions", 74, _MODES),
    types=f"{FLOAT_OR_QUANTIZED} float16 int32 uint32",
)
def resize_nearest(node: Node, x: Value, size: Value) -> Value:
    offset = 0.5 if node.options.half_pixel_centers else 0.0
    rounding = "round" if node.options.align_corners else "floor"

    def nearest(axis: _Axis) -> Value:
        return axis.line(lambda n: E.unary(rounding, (n.cast(F32) + offset) * axis.scale).cast(I32))

    return _pixels(x, *map(nearest, _axes(node, x, size)))


Taps = tuple[Value, Value, Value]
"""For each output place: the input place before it, the one after, and the weight of the latter."""


def _float_taps(axis: _Axis, half_pixel: bool) -> Taps:
    offset = 0.5 if half_pixel else 0.0
    place = axis.line(lambda n: (n.cast(F32) + offset) * axis.scale - offset)
    before = ops.relu(ops.unary("floor", place))
    return ops.cast(before, I32), ops.cast(ops.unary("ceil", place), I32), place - before


def _fixed_taps(axis: _Axis, half_pixel: bool) -> Taps:
    step = (_ONE * axis.span + axis.steps // 2) // axis.steps
    offset = step // 2 - _ONE // 2 if half_pixel else 0
    place = axis.line(lambda n: (n * step + offset).cast(I32))
    before = ops.relu(place) >> _FRACTION_BITS
    return before, (place + (_ONE - 1)) >> _FRACTION_BITS, place - before * _ONE


@operator(
    "RESIZE_BILINEAR",
    Options("ResizeBilinearOptions", 15, f"_ _ {_MODES}"),
    types=FLOAT_OR_QUANTIZED,
)
def resize_bilinear(node: Node, x: Value, size: Value) -> Value:
    fixed = x.dtype in (I8, I16)
    taps = _fixed_taps if fixed else _float_taps
    (*rows, down), (*columns, right) = (
        taps(axis, node.options.half_pixel_centers) for axis in _axes(node, x, size)
    )
    corners = [_pixels(x, row, column) for column in columns for row in rows]
    weights = ops.expand_dims(down, [1, 2]), ops.expand_dims(right, [1])
    blend = _blend_fixed if fixed else _blend_float
    return apply(lambda *args: blend(args[:4], *args[4:]).cast(x.dtype), *corners, *weights)


def _blend_float(corners: Sequence[Expr], down: Expr, right: Expr) -> Expr:
    a, b, c, d = (corner.cast(F32) for corner in corners)
    up, left = 1 - down, 1 - right
    total = a * up * left + b * down * left + c * up * right + d * down * right
    return total if corners[0].dtype.is_float else total + 0.5


def _blend_fixed(corners: Sequence[Expr], down: Expr, right: Expr) -> Expr:
    a, b, c, d = (corner.cast(I32) for corner in corners)
    left_edge, right_edge = a * _ONE + (b - a) * down, c * _ONE + (d - c) * down
    wide = I64 if corners[0].dtype is I16 else I32
    total = left_edge.cast(wide) * _ONE + (right_edge - left_edge).cast(wide) * right.cast(wide)
    # Halves go away from zero.
    return (total + (_ONE * _ONE // 2 - (total < 0).cast(wide))) >> 2 * _FRACTION_BITS
