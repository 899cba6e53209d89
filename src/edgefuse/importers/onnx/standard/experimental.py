"""Operators that ONNX called experimental and later removed. Old files have them, and ONNX Runtime
still runs them."""

from __future__ import annotations

from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.importers.expectations import exactly, shape_as
from edgefuse.importers.onnx.registry import Floats, Ints, operator
from edgefuse.importers.onnx.standard.activations import affine, scaled_tanh
from edgefuse.importers.onnx.standard.movement import strided_slice
from edgefuse.importers.onnx.standard.normalization import mean_variance_normalization

operator("Affine")(affine)
operator("ScaledTanh")(scaled_tanh)


@operator("Scale")
def scale(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.softplus(x * beta) * alpha


@operator("ImageScaler")
def image_scaler(x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    _, channels, _, _ = shape_as(x, "N C H W")
    if not bias:
        return x * scale
    if len(bias) != channels:
        raise ModelError(f"it has {len(bias)} biases for {channels} channels")
    return x * scale + ops.reshape(constant(bias, x.dtype), (-1, 1, 1))


@operator("Crop")
def crop(x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`scale` is no factor: it is the result's height and width, which overrule the far borders."""
    _, _, height, width = shape_as(x, "N C H W")
    left, top, right, bottom = exactly(4, border, "borders")
    rows, columns = (
        exactly(2, scale, "sizes") if scale else (height - top - bottom, width - left - right)
    )
    if min(border) < 0 or not (0 <= rows <= height - top and 0 <= columns <= width - left):
        raise ModelError(f"the border {border} and the size {scale} do not fit shape {x.shape}")
    return ops.slice_axis(ops.slice_axis(x, 2, top, top + rows), 3, left, left + columns)


@operator("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None) -> Value:
    return strided_slice(x, starts, ends, axes, None)


@operator("MeanVarianceNormalization")
def normalize_channels(x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    shape_as(x, "N C H W")
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    return ops.cast(ops.widened(x) - ops.mean(ops.widened(x), axes), x.dtype)
