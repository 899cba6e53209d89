"""Reading an image at coordinates that come from data: grids, regions and deformed windows."""

from __future__ import annotations

import functools
from collections.abc import Callable

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, I64
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.expectations import exactly, shape_as
from edgefuse.importers.onnx.registry import Ints, choose, one_of, operator
from edgefuse.importers.onnx.standard.convolution import check_kernel, padding_of, with_bias
from edgefuse.importers.onnx.standard.resize import cubic_weight
from edgefuse.operators import sampling


def _cubic(position: Value) -> list[sampling.Tap]:
    first = ops.unary("floor", position)
    places = [first + n for n in range(-1, 3)]
    return [(n, apply(lambda a, b: cubic_weight(a - b, -0.75), position, n)) for n in places]


def _reflected(position: Value, extent: Dim, align_corners: int) -> Value:
    low, span = (0.0, extent - 1) if align_corners else (-0.5, extent)

    def fold(a: Expr, width: Expr) -> Expr:
        within = E.binary("rem", abs(a - low), width * 2)
        return E.select(width.eq(0), a * 0, E.minimum(within, width * 2 - within) + low)

    return apply(fold, position, span)


_INTERPOLATIONS: dict[str, Callable[[Value], list[sampling.Tap]]] = {
    "nearest": sampling.nearest,
    **dict.fromkeys(("linear", "bilinear"), sampling.linear),
    **dict.fromkeys(("cubic", "bicubic"), _cubic),
}


@operator("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """The standard's body for it squeezes a batch of one away, and divides by zero at one pixel."""
    sizes = ops.sizes_of(size)
    extents = sizes[2:]
    rank = len(extents)
    if rank not in (2, 3) or not E.shapes_agree(theta.shape, (sizes[0], rank, rank + 1)):
        raise ModelError(f"the matrices {theta} do not fit an image of shape {tuple(sizes)}")
    matrices = ops.expand_dims(ops.widened(theta), range(1, rank + 1))
    *columns, grid = ops.unstack(matrices, -1)
    shape = (sizes[0], *extents, rank)
    for axis, column in zip(range(rank, 0, -1), columns, strict=True):  # x comes first.
        doubled = ops.iota(shape, axis, grid.dtype) * 2
        if align_corners:
            grid += column * (doubled / E.larger(shape[axis] - 1, 1) - 1)
        else:
            grid += column * ((doubled + 1) / shape[axis] - 1)
    return ops.cast(grid, theta.dtype)


@operator("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    interpolate = choose("mode", mode, _INTERPOLATIONS)
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    ends = (*grid.shape[:1], *grid.shape[-1:])
    if grid.ndim != x.ndim or not E.shapes_agree(ends, (*x.shape[:1], x.ndim - 2)):
        raise ModelError(f"a grid of shape {grid.shape} does not fit an input of {x.shape}")

    def padded(position: Value, extent: Dim) -> Value:
        if padding_mode == "reflection":
            position = _reflected(position, extent, align_corners)
        return position if padding_mode == "zeros" else ops.clip(position, 0, extent - 1)

    image = ops.channels_last(ops.widened(x) if x.dtype.is_float else ops.cast(x, F32))
    coordinates = ops.split(ops.cast(grid, image.dtype), [1] * (x.ndim - 2), -1)
    taps = []
    for unit, extent in zip(reversed(coordinates), x.shape[2:], strict=True):
        position = (unit + 1) / 2 * (extent - 1) if align_corners else ((unit + 1) * extent - 1) / 2
        if interpolate is _cubic:
            taps.append([(padded(place, extent), weight) for place, weight in _cubic(position)])
        else:
            taps.append(interpolate(padded(position, extent)))
    y = sampling.sample(image, [ops.iota(grid.shape, 0, I32)], taps)
    return ops.channels_first(ops.cast(y, x.dtype))


@operator("DeformConv")
def deformable_convolution(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None,
    mask: Value | None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_kernel(w, kernel_shape)
    (batch, channels, *extents), padding = shape_as(x, "N C length ..."), padding_of("NOTSET", pads)
    window, spatial = ops.sliding_window(
        tuple(extents), w.shape[2:], strides or None, dilations or None, padding
    )
    rank, count = len(extents), E.volume(window.size)
    points = (batch, *spatial, count, offset_group, 1)

    def per_point(y: Value, numbers: int) -> list[Value]:
        y = ops.reshape(ops.widened(y), (batch, offset_group, count, numbers, *spatial))
        return ops.split(ops.transpose(y, (0, *range(4, y.ndim), 2, 1, 3)), [1] * numbers, -1)

    def regular(axis: int, *at: Expr) -> Expr:
        tap = E.unflatten(at[-3], E.exprs(window.size))[axis]
        return window.position(axis, at[1 + axis], tap).cast(x.dtype.wide)

    taps = [
        sampling.linear(ops.generate(points, functools.partial(regular, axis)) + offset)
        for axis, offset in enumerate(per_point(offsets, rank))
    ]
    image = ops.reshape(ops.widened(x), (batch, offset_group, channels // offset_group, *extents))
    leading = [ops.iota(points, axis, I32) for axis in (0, -2)]
    columns = sampling.sample(ops.move_axis(image, 2, -1), leading, taps)
    if mask is not None:
        columns *= per_point(mask, 1)[0]
    # Each output's samples are a short signal, which one window of the filter covers.
    signals = ops.reshape(columns, (batch * E.volume(spatial), count, channels))
    filters = ops.channels_last(ops.reshape(ops.widened(w), (*w.shape[:2], count)))
    sums = ops.reshape(ops.conv(signals, filters, groups=group), (batch, *spatial, w.shape[0]))
    return ops.channels_first(ops.cast(with_bias(sums, bias), x.dtype))


def _regions(x: Value, rois: Value, numbers: int) -> list[Value]:
    """Each number of a region, shaped for `(regions, rows, columns, two axes of samples, 1)`."""
    if x.ndim != 4 or rois.ndim != 2 or not E.agree(rois.shape[1], numbers):
        raise ModelError(f"regions of shape {rois.shape} do not fit an input of {x.shape}")
    return [ops.expand_dims(part, range(1, 6)) for part in ops.unstack(ops.widened(rois), 1)]


def _along(axis: int, size: Dim, like: Value) -> Value:
    return ops.iota([size] * 6, axis, like.dtype)


def _most(counts: Value) -> Dim:
    """The largest number of samples in a bin, which sets the size of the work."""
    largest = ops.reduce("max", ops.cast(sampling.whole(counts), I64), keepdims=False)
    return ops.sizes_of(ops.maximum(largest, 1))[0]


@operator("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    one_of("mode", mode, "avg", "max")
    default = "output_half_pixel" if opset < 16 else "half_pixel"
    transform = coordinate_transformation_mode or default
    shift = choose(
        "coordinate_transformation_mode", transform, {"half_pixel": 0.5, "output_half_pixel": 0.0}
    )
    left, top, right, bottom = (edge * spatial_scale - shift for edge in _regions(x, rois, 4))
    sides = (top, bottom, output_height), (left, right, output_width)
    taps, used, counted, counts = [], [], [], []
    for axis, (start, end, bins) in enumerate(sides):
        pitch = (end - start if shift else ops.maximum(end - start, 1)) / bins
        extent = x.shape[2 + axis]
        fixed = sampling_ratio > 0
        count = ops.full((), sampling_ratio, start.dtype) if fixed else ops.unary("ceil", pitch)
        sample = _along(3 + axis, sampling_ratio if fixed else _most(count), start)
        position = start + _along(1 + axis, bins, start) * pitch + (sample + 0.5) * pitch / count
        taps.append(sampling.linear(ops.clip(position, 0, extent - 1)))
        counted.append(sample < count)
        used.append(counted[-1] & (position >= -1) & (position <= extent))
        counts.append(count)
    which = ops.reshape(ops.checked_index(images, x.shape[0], "error"), left.shape)
    terms = sampling.terms(ops.channels_last(ops.widened(x)), [which], taps)
    combined = functools.reduce(Value.__add__ if mode == "avg" else ops.maximum, terms)
    samples = ops.where(used[0] & used[1], combined, 0)
    if mode == "avg":
        y = ops.reduce("add", samples, [3, 4]) / ops.maximum(counts[0] * counts[1], 1)
    else:
        y = _peak(samples, counted[0] & counted[1])
    return ops.channels_first(ops.cast(ops.squeeze(y, [3, 4]), x.dtype))


def _peak(samples: Value, counted: Value) -> Value:
    """The largest counted sample of each bin, or 0 where there is none."""
    peak = ops.reduce("max", ops.where(counted, samples, samples.dtype.lowest), [3, 4])
    return ops.where(ops.reduce("max", counted, [3, 4]), peak, 0)


@operator("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    images, *edges = _regions(x, rois, 5)
    exactly(2, pooled_shape, "pooled sizes")
    left, top, right, bottom = (ops.unary("round", edge * spatial_scale) for edge in edges)
    taps, counted = [], []
    for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
        pitch = ops.maximum(end - start + 1, 1) / pooled_shape[axis]
        number = _along(1 + axis, pooled_shape[axis], start)
        bounds = ops.unary("floor", number * pitch), ops.unary("ceil", (number + 1) * pitch)
        first, last = (ops.clip(bound + start, 0, x.shape[2 + axis]) for bound in bounds)
        position = first + _along(3 + axis, _most(last - first), start)
        taps.append(sampling.nearest(position))
        counted.append(position < last)
    which = ops.checked_index(sampling.whole(images), x.shape[0], "error")
    y = _peak(
        sampling.sample(ops.channels_last(ops.widened(x)), [which], taps), counted[0] & counted[1]
    )
    return ops.channels_first(ops.cast(ops.squeeze(y, [3, 4]), x.dtype))
