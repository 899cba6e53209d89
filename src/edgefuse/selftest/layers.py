"""A layer for each kind of kernel and each type. Their sizes fill no tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from edgefuse import operators as ops
from edgefuse.dtypes import F16, F32, I32, Array
from edgefuse.graph import Value, constant
from edgefuse.operators import selection


class Layer(NamedTuple):
    function: Callable[[Value], Value]
    shape: tuple[int, ...]
    dtype: str = "float32"
    is_timed: bool = False


def noise(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> Array:
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return random.standard_normal(shape).astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def _conv(x: Value, outputs: int, size: int, groups: int = 1) -> Value:
    shape = (outputs, size, size, int(x.shape[-1]) // groups)
    if x.dtype.is_float:
        weights = noise(shape, x.dtype.numpy, 1) / (size * shape[-1] ** 0.5)
        return ops.relu(ops.conv(x, constant(weights), padding="same", groups=groups))
    is_unsigned = x.dtype.kind == "uint"
    weights = noise(shape, "uint8" if is_unsigned else "int8", 1)
    zeros: dict[str, Any] = {"x_zero": int(x.dtype.lowest) // 2, "w_zero": 121 * is_unsigned}
    sums = ops.conv(x, constant(weights), padding="same", groups=groups, **zeros)
    return ops.saturate(ops.rescale(ops.cast(sums, I32), 1_500_000_001, 40, double=True), x.dtype)


def _block(x: Value) -> Value:
    """A first layer, a depthwise one and a pointwise one, as in a mobile network."""
    return _conv(_conv(_conv(x, 16, 3), 16, 3, groups=16), 20, 1)


def _clamp(x: Value) -> Value:
    chosen = ops.where(x < 0, x, constant(3, x.dtype))
    return ops.cast(ops.clip(x, 5, 100), F32) + ops.where(x < 9, ops.cast(chosen, F32), -7.0)


def _pool(x: Value) -> Value:
    return ops.pool("max", x, [3, 3], stride=[2, 2], padding="same")


def _attention(x: Value) -> Value:
    return ops.matmul(ops.softmax(ops.matmul(x, ops.transpose(x, (0, 1, 3, 2))) * 0.1), x)


def _product(x: Value) -> Value:
    return ops.matmul(x, constant(noise((int(x.shape[-1]), 260), x.dtype.numpy, 1)))


def _lookup(x: Value) -> Value:
    return ops.take(constant(noise((256, 3), "int8", 1)), ops.cast(x, I32), 0)


def _suppress(x: Value) -> Value:
    scores = ops.transpose(x, (0, 2, 1))
    eligible = selection.candidates(scores, scores > -1)
    return selection.suppress(ops.concat([x, x + 3], 2), eligible, constant(0.2, F32), 12)


SHORT = {
    "float32 convolutions": Layer(_block, (1, 9, 7, 3)),
    "int8 convolutions": Layer(_block, (1, 9, 7, 3), "int8"),
    "int8 choices": Layer(_clamp, (3, 67), "int8"),
    "softmax": Layer(ops.softmax, (3, 301)),
}
"""Those that are run once for each driver, without being asked for."""

ALL = {
    **SHORT,
    "uint8 convolutions": Layer(_block, (1, 9, 7, 3), "uint8"),
    "int16 convolutions": Layer(lambda x: _conv(x, 12, 3), (1, 9, 7, 3), "int16"),
    **{f"{t} choices": Layer(_clamp, (3, 67), t) for t in ("uint8", "int16", "int32", "int64")},
    **{f"{t} pooling": Layer(_pool, (1, 7, 9, 12), t) for t in ("float32", "int8")},
    "float16 conversions": Layer(lambda x: ops.cast(ops.cast(x, F32) * 3, F16), (259,), "float16"),
    "quantization": Layer(lambda x: ops.cast(ops.cast(x, F32) * 7 / 7, I32), (999,), "int16"),
    "matrix by vector": Layer(_product, (1, 300)),
    "layer norm": Layer(lambda x: ops.normalize(x + 3, [-1], 1e-5), (5, 72)),
    "global pooling": Layer(lambda x: ops.mean(x, [1, 2]), (2, 7, 7, 20)),
    "arg-max": Layer(lambda x: ops.arg_extreme("max", x, 0), (90, 3), "int8"),
    "attention": Layer(_attention, (1, 2, 13, 16)),
    "table lookup": Layer(_lookup, (70,), "uint8"),
    "running sum": Layer(lambda x: ops.scan("add", ops.cast(x, I32), 1), (3, 70), "int8"),
    "sort": Layer(lambda x: ops.argsort(x, 1, descending=True), (2, 300)),
    "selection": Layer(lambda x: selection.true_positions(x > 1), (2001,)),
    "suppression": Layer(_suppress, (1, 300, 2)),
    "large float32 product": Layer(_product, (256, 512), is_timed=True),
    "large float32 convolution": Layer(lambda x: _conv(x, 64, 3), (1, 28, 28, 64), is_timed=True),
    "large int8 convolution": Layer(lambda x: _conv(x, 64, 3), (1, 28, 28, 64), "int8", True),
}
