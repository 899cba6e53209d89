"""Normalization. Statistics are kept in float32 or wider."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.graph import Value, apply
from edgefuse.graph import primitives as P
from edgefuse.importers.expectations import positive, shape_as
from edgefuse.importers.onnx.registry import Ints, one_of, operator
from edgefuse.importers.onnx.tensors import element_type


def scaled(y: Value, scale: Value, bias: Value | None) -> Value:
    """`y * scale + bias` in the type and shape of `y`."""
    result = y * ops.cast(scale, y.dtype)
    result = result if bias is None else result + ops.cast(bias, y.dtype)
    if not E.shapes_agree(result.shape, y.shape):
        raise ModelError(f"a scale or bias of {scale.shape} does not fit shape {y.shape}")
    return result


def _per_channel(x: Value, parameter: Value) -> Value:
    wide = ops.cast(parameter, x.dtype.wide)
    return ops.reshape(wide, (*wide.shape, *[1] * (x.ndim - 1 - wide.ndim)))


@operator("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise ModelError("training mode is not supported")
    scale, bias, mean, variance = (_per_channel(x, p) for p in (scale, bias, mean, variance))
    factor = scale / ops.unary("sqrt", variance + epsilon)
    return ops.cast(scaled(ops.widened(x), factor, bias - mean * factor), x.dtype)


def _in_groups(x: Value) -> Value:
    """Exporters spell a group norm as an instance norm of `(N, groups, -1)`. This gives that last
    axis its parts back, so that they can lie in memory in any order."""
    if not (x.ndim == 3 and isinstance(x.op, P.Reshape) and x.inputs[0].ndim > 2):
        return x
    (batch, channels, *rest), groups = x.inputs[0].shape, x.shape[1]
    is_whole = (
        isinstance(channels, int) and isinstance(groups, int) and groups and not channels % groups
    )
    if not (is_whole and E.as_expr(batch) is E.as_expr(x.shape[0])):
        return x
    return ops.reshape(x, (batch, groups, channels // groups, *rest))


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    y = ops.widened(_in_groups(x))
    y = ops.normalize(y, range(2, y.ndim), epsilon)
    y = scaled(y, _per_channel(y, scale), _per_channel(y, bias))
    return ops.reshape(ops.cast(y, x.dtype), x.shape)


@operator("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Value:
    batch, channels, *rest = shape_as(x, "N C ...")
    groups = (batch, num_groups, channels // positive("num_groups", num_groups), *rest)
    y = ops.normalize(ops.reshape(ops.widened(x), groups), range(2, x.ndim + 1), epsilon)
    y = ops.reshape(y, x.shape) if opset >= 21 else y  # Before that, a scale is for a whole group.
    y = scaled(y, _per_channel(y, scale), _per_channel(y, bias))
    return ops.cast(ops.reshape(y, x.shape), x.dtype)


def _inverse_deviation(centered: Value, axes: range, epsilon: float) -> Value:
    return 1 / ops.unary("sqrt", ops.mean(centered * centered, axes) + epsilon)


@operator("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    axes, stash = range(ops.axis_of(axis, x.ndim), x.ndim), element_type(stash_type)
    wide = ops.widened(x)
    mean = ops.mean(wide, axes)
    centered = wide - mean
    inverse = _inverse_deviation(centered, axes, epsilon)
    y = ops.cast(scaled(centered * inverse, scale, bias), x.dtype)
    return y, ops.cast(mean, stash), ops.cast(inverse, stash)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    wide = ops.widened(x)
    inverse = _inverse_deviation(wide, range(ops.axis_of(axis, x.ndim), x.ndim), epsilon)
    y = ops.cast(scaled(wide * inverse, scale, None), scale.dtype)
    return y, ops.cast(inverse, element_type(stash_type))


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    centered = ops.widened(x) - ops.mean(ops.widened(x), axes or None)
    deviation = ops.unary("sqrt", ops.mean(centered * centered, axes or None))
    return ops.cast(centered / (deviation + epsilon), x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    one_of("p", p, 1, 2)
    wide = ops.widened(x)
    norm = ops.reduce("add", abs(wide) if p == 1 else wide * wide, [axis])
    norm = norm if p == 1 else ops.unary("sqrt", norm)
    return ops.cast(apply(lambda a, n: E.select(n.eq(0), 0, a / n), wide, norm), x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    image, reach = ops.channels_last(ops.widened(x)), ((size - 1) // 2, size // 2)
    y = ops.local_response(image, reach, alpha / size, bias, beta)
    return ops.channels_first(ops.cast(y, x.dtype))
