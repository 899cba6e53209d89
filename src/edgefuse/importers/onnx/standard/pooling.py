"""Pooling of any rank."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I64, DType
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr, Shape
from edgefuse.graph import Like, Value, apply
from edgefuse.graph import primitives as P
from edgefuse.importers.expectations import paired, positive
from edgefuse.importers.onnx.registry import Ints, operator
from edgefuse.importers.onnx.standard.convolution import padding_of
from edgefuse.operators.windows import Padding

_MOST_TAPS_WITH_INDICES = 1024


@dataclass(frozen=True)
class _Windows:
    window: P.Window
    outputs: Shape
    reach: Padding
    """The padding, with what `ceil_mode` adds."""
    padded: Shape | None = None
    """The input's extents with the stated padding alone, if `reach` goes past them."""

    def pool(self, kind: P.ReduceKind, x: Value) -> Value:
        size, stride, dilation = self.window.size, self.window.stride, self.window.dilation
        image = ops.channels_last(x)
        return ops.pool(kind, image, size, stride=stride, dilation=dilation, padding=self.reach)

    def average(self, x: Value, counts: Like) -> Value:
        total = self.pool("add", ops.widened(x))
        return ops.channels_first(ops.cast(total / counts, x.dtype))

    def counts_with_padding(self, dtype: DType) -> Like:
        """What `ceil_mode` adds is not padding to PyTorch and ONNX Runtime, so it does not count.

        The standard's node tests count it in dilated windows, which PyTorch does not have.
        """
        if self.padded is None or set(self.window.dilation) != {1}:
            return E.volume(self.window.size)
        window = replace(self.window, before=(0,) * len(self.padded))
        return ops.window_counts(window, self.padded, self.outputs, dtype)


def windows_of(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> _Windows:
    extents, padding = x.shape[2:], padding_of(auto_pad, pads)
    window, outputs = ops.sliding_window(
        extents, kernel_shape, strides or None, dilations or None, padding
    )
    if padding in ("same", "same_lower"):
        return _Windows(window, outputs, padding)
    reach: list[tuple[Dim, Dim]] = []
    stated = [(0, 0)] * len(extents) if isinstance(padding, str) else padding
    for axis, (lead, trail) in enumerate(stated):
        # Rounding up is more padding, but no window may start past the input's last element.
        # An axis too short for any window is rounded up too, as it is in ONNX Runtime.
        if ceil_mode or outputs[axis] == 0:
            trail = min(trail + window.stride[axis], window.span(axis)) - 1
        reach.append((lead, trail))
    _, outputs = ops.sliding_window(extents, kernel_shape, window.stride, window.dilation, reach)
    padded = tuple(extent + sum(pair) for extent, pair in zip(extents, stated, strict=True))
    return _Windows(window, outputs, reach, None if reach == stated else padded)


@operator("AveragePool", attributes_of=windows_of)
def average_pool(x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    windows, wide = windows_of(x, **attributes), x.dtype.wide
    if count_include_pad:
        return windows.average(x, windows.counts_with_padding(wide))
    return windows.average(x, ops.window_counts(windows.window, x.shape[2:], windows.outputs, wide))


@operator("MaxPool", attributes_of=windows_of)
def max_pool(
    x: Value, *, storage_order: int = 0, outputs: int, **attributes: Any
) -> tuple[Value, ...]:
    windows = windows_of(x, **attributes)
    peaks = ops.channels_first(windows.pool("max", x))
    return (peaks,) if outputs == 1 else (peaks, _places(x, peaks, windows.window, storage_order))


def _places(x: Value, peaks: Value, window: P.Window, column_major: int) -> Value:
    """The flat position in `x` of the first element of each window that equals its peak."""
    if E.volume(window.size) > _MOST_TAPS_WITH_INDICES:
        raise ModelError(f"indices need a window of at most {_MOST_TAPS_WITH_INDICES} elements")
    order = slice(None, None, -1 if column_major else 1)
    result = ops.full(peaks.shape, -1, I64)
    for tap in reversed(list(itertools.product(*map(range, window.size)))):

        def source(at: P.Index, _: object = None, tap: tuple[int, ...] = tap) -> list[Expr]:
            return [*at[:2], *(window.position(n, at[2 + n], k) for n, k in enumerate(tap))]

        def flat(*at: Expr) -> Expr:
            batch, channel, *spatial = source(at)
            inside = E.TRUE
            for position, extent in zip(spatial, x.shape[2:], strict=True):
                inside &= (position >= 0) & (position < extent)
            extents = E.exprs((*x.shape[:2], *x.shape[2:][order]))
            place = E.flatten([batch, channel, *spatial[order]], extents)
            return E.select(inside, place, -1).cast(I64)

        met, places = ops.gather(x, peaks.shape, [], source), ops.generate(peaks.shape, flat)
        result = apply(_earlier_hit, met, peaks, places, result)
    return result


def _earlier_hit(element: Expr, peak: Expr, place: Expr, later: Expr) -> Expr:
    return E.select((element.eq(peak) | E.is_nan(element)) & (place >= 0), place, later)


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    places: Value,
    output_shape: Value | None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    rank = x.ndim - 2
    pads = pads or [0] * 2 * rank
    parts = paired(
        "its spatial axes, kernel sizes, strides and pads at each end",
        *(x.shape[2:], kernel_shape, strides or [1] * rank, pads[:rank], pads[rank:]),
    )
    shape = [*x.shape[:2], *((size - 1) * step + k - a - b for size, k, step, a, b in parts)]
    shape = shape if output_shape is None else ops.sizes_of(output_shape)
    zeros = ops.full([E.volume(shape)], 0, x.dtype)
    flat = [ops.reshape(value, [x.size]) for value in (places, x)]
    return ops.reshape(ops.scatter_along(zeros, flat[0], flat[1], 0), shape)


def _powers(x: Value, p: int) -> Value:
    return ops.binary("pow", abs(ops.widened(x)), positive("p", p))


@operator("LpPool", attributes_of=windows_of)
def lp_pool(x: Value, *, p: int = 2, **attributes: Any) -> Value:
    total = windows_of(x, **attributes).pool("add", _powers(x, p))
    return ops.channels_first(ops.cast(ops.binary("pow", total, 1 / p), x.dtype))


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    total = ops.reduce("add", _powers(x, p), range(2, x.ndim))
    return ops.cast(ops.binary("pow", total, 1 / p), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.channels_first(ops.mean(ops.channels_last(x), range(1, x.ndim - 1)))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.channels_first(ops.reduce("max", ops.channels_last(x), range(1, x.ndim - 1)))
