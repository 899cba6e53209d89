"""Arithmetic on quantized tensors, rounded as ONNX Runtime rounds it.

The `QLinear` operators and the patterns that spell them with `DequantizeLinear` both come here.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, F32, I16, I32, I64, U8
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply, as_value, broadcast_shapes
from edgefuse.importers.onnx.standard.convolution import convolve, padding_of


@dataclass(frozen=True)
class Quantized:
    """`(values - zero) * scale`. The scale is float32, and both broadcast against the values."""

    values: Value
    scale: Value
    zero: Value

    @property
    def is_per_tensor(self) -> bool:
        return not self.scale.ndim and not self.zero.ndim

    def real(self) -> Value:
        return ops.dequantize(self.values, self.scale, self.zero)


@dataclass(frozen=True)
class Grid:
    """The integers that a result is rounded to. They have the zero point's type."""

    scale: Value
    zero: Value

    def of_steps(self, steps: Value) -> Value:
        return ops.quantize(steps, self.zero, self.zero.dtype, ties="even")

    def of_reals(self, x: Value) -> Value:
        return self.of_steps(x / self.scale)

    def holds(self, x: Quantized) -> bool:
        """Whether the values of `x` are known to be on this grid already."""
        return all(
            a.is_constant
            and b.is_constant
            and a.dtype is b.dtype
            and np.array_equal(ops.data_of(a), ops.data_of(b))
            for a, b in ((self.scale, x.scale), (self.zero, x.zero))
        )

    def of(self, x: Quantized) -> Value:
        return x.values if self.holds(x) else self.of_reals(x.real())

    def of_sums(self, sums: Value, scale: Value) -> Value:
        return self.of_steps(ops.cast(sums, F32) * (scale / self.scale))


def along(parameter: Value, x: Value, axis: int) -> Value:
    """One number, or a vector for an axis of `x`, shaped to broadcast against it."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    if parameter.ndim > 1:
        return parameter
    axis = ops.axis_of(axis, x.ndim)
    return ops.reshape(parameter, (x.shape[axis], *[1] * (x.ndim - 1 - axis)))


def quantized(x: Value, scale: Value | None, zero: Value | None, axis: int = 0) -> Quantized:
    scale = ops.full((), 1, F32) if scale is None else ops.cast(scale, F32)
    zero = ops.full((), 0, x.dtype) if zero is None else zero
    if not x.dtype.is_integer or zero.dtype is not x.dtype:
        raise ModelError(f"{x.dtype} with a zero point of {zero.dtype} is not a quantized tensor")
    scale, zero = along(scale, x, axis), along(zero, x, axis)
    if not E.shapes_agree(broadcast_shapes(x.shape, scale.shape, zero.shape), x.shape):
        raise ModelError(f"a scale {scale.shape} or zero point {zero.shape} does not fit {x.shape}")
    return Quantized(x, scale, zero)


def grid(scale: Value, zero: Value | None, like: Value) -> Grid:
    zero = ops.full((), 0, like.dtype) if zero is None else zero
    return Grid(ops.reshape(ops.cast(scale, F32), ()), ops.reshape(zero, ()))


def quantize_by_range(x: Value) -> Quantized:
    """To uint8, on the grid that spans the values of `x` and zero."""
    low = ops.minimum(ops.reduce("min", x, keepdims=False), 0)
    high = ops.maximum(ops.reduce("max", x, keepdims=False), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = ops.saturate(ops.unary("rint", -low / scale), U8)
    return Quantized(Grid(scale, zero).of_reals(x), scale, zero)


def _fixed(zero: Value) -> int | None:
    """The zero point as a number, if it is one constant for the whole tensor."""
    numbers = set(ops.data_of(zero).ravel().tolist()) if zero.is_constant else set()
    return int(numbers.pop()) if len(numbers) == 1 else None


def _centered(x: Quantized) -> Value:
    return ops.cast(x.values, I32) - ops.cast(x.zero, I32)


def matmul_sums(a: Quantized, b: Quantized) -> Value:
    """The int32 product. Zero points that a kernel cannot hold are taken out of the sums."""
    if any(x.ndim and x.shape[-1] != 1 for x in (a.zero, a.scale)) or any(
        x.ndim > 1 and x.shape[-2] != 1 for x in (b.zero, b.scale)
    ):
        raise ModelError("a scale or zero point varies along the axis that is summed")
    left = ops.expand_dims(a.values, [0]) if a.values.ndim == 1 else a.values
    right = ops.expand_dims(b.values, [1]) if b.values.ndim == 1 else b.values
    a_zero, b_zero = _fixed(a.zero), _fixed(b.zero)
    sums = ops.matmul(left, right, a_zero=a_zero or 0, b_zero=b_zero or 0)
    if b_zero is None:
        rows = ops.reduce("add", ops.cast(left, I32) - (a_zero or 0), [-1])
        sums -= rows * ops.cast(b.zero, I32)
    if a_zero is None:
        columns = ops.reduce("add", _centered(replace(b, values=right)), [-2])
        sums -= columns * ops.cast(a.zero, I32)
    return ops.squeeze(sums, [-2] * (a.values.ndim == 1) + [-1] * (b.values.ndim == 1))


def conv_sums(x: Quantized, w: Quantized, **window: Any) -> Value:
    """The int32 sums of a channels-first convolution, channels last."""
    if not x.is_per_tensor:
        raise ModelError("the input of a convolution must have one scale and one zero point")
    x_zero, w_zero = _fixed(x.zero), _fixed(w.zero)
    if w_zero is None:
        return convolve(ops.cast(_centered(x), I16), ops.cast(_centered(w), I16), **window)
    if x_zero is not None:
        return convolve(x.values, w.values, x_zero, w_zero, **window)
    sums = convolve(_padded(x, w.values, window), w.values, 0, w_zero, **window | _UNPADDED)
    totals = ops.reduce("add", _centered(w), range(1, w.values.ndim), keepdims=False)
    return sums - totals * ops.cast(x.zero, I32)


_UNPADDED: dict[str, Any] = {"auto_pad": "VALID", "pads": ()}


def _padded(x: Quantized, w: Value, options: dict[str, Any]) -> Value:
    """The values, with the padding of a convolution filled in with their zero point."""
    extents = x.values.shape[2:]
    padding = padding_of(options.get("auto_pad", ""), options.get("pads", ()))
    steps = options.get("strides") or None, options.get("dilations") or None
    window, outputs = ops.sliding_window(extents, w.shape[2:], *steps, padding)
    pads = [(window.before[n], window.after(n, extents[n], size)) for n, size in enumerate(outputs)]
    inside = ops.pad(ops.full(extents, True, BOOL), pads, False)
    return ops.where(inside, ops.pad(x.values, [(0, 0), (0, 0), *pads]), x.zero)


def _whole_tensors(*operands: Quantized) -> None:
    if not all(x.is_per_tensor for x in operands):
        raise ModelError("each input must have one scale and one zero point")


def add(a: Quantized, b: Quantized, result: Grid) -> Value:
    _whole_tensors(a, b)
    # ONNX Runtime adds a broadcast operand first, and the order of the roundings decides ties.
    shape = broadcast_shapes(a.values.shape, b.values.shape)
    swaps: E.Dim = 1
    for size, own in zip(shape, (1,) * (len(shape) - a.values.ndim) + a.values.shape, strict=True):
        is_broadcast = 0 if E.same(own, size) else E.choose(own, "eq", 1, 1, 0)
        swaps = E.choose(size, "eq", 1, swaps, is_broadcast)
    if isinstance(swaps, int):
        return _sum(b, a, result) if swaps else _sum(a, b, result)
    return ops.where(as_value(swaps) > 0, _sum(b, a, result), _sum(a, b, result))


def _sum(a: Quantized, b: Quantized, result: Grid) -> Value:
    def total(x: Expr, y: Expr, p: Expr, q: Expr, x_zero: Expr, y_zero: Expr, zero: Expr) -> Expr:
        offset = zero.cast(F32) - E.fma(p, x_zero.cast(F32), q * y_zero.cast(F32))
        return E.unary("rint", E.fma(x.cast(F32), p, E.fma(y.cast(F32), q, offset)))

    ratios = _folded(a.scale / result.scale), _folded(b.scale / result.scale)
    steps = apply(total, a.values, b.values, *ratios, a.zero, b.zero, result.zero)
    return ops.saturate(steps, result.zero.dtype)


def _folded(x: Value) -> Value:
    """Once its data is known, a number becomes a literal of the expressions that use it."""
    if x.is_constant:
        ops.data_of(x)
    return x


def multiply(a: Quantized, b: Quantized, result: Grid) -> Value:
    _whole_tensors(a, b)
    steps = ops.cast(_centered(a) * _centered(b), F32) * (a.scale * b.scale / result.scale)
    return ops.saturate(ops.unary("rint", steps + ops.cast(result.zero, F32)), result.zero.dtype)


def spatial_mean(x: Quantized, result: Grid) -> Value:
    """The mean of each channel of a channels-first image."""
    _whole_tensors(x)
    image = ops.channels_last(_centered(x))
    pixels = E.volume(image.shape[1:-1])
    if E.as_expr(pixels).hi * (1 << x.values.dtype.bits) > I32.highest:
        image = ops.cast(image, I64)
    sums = ops.channels_first(ops.reduce("add", image, range(1, image.ndim - 1)))
    return replace(result, scale=result.scale * pixels).of_sums(sums, x.scale)
