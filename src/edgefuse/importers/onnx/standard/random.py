"""Random numbers: a hash of the element's position, the seed, and how many draws came before.

That count is a variable, so each run differs and `Model.reset` starts the same series again.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, U32, DType
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.onnx.registry import Ints, operator
from edgefuse.importers.onnx.tensors import element_type


def _mix(x: Expr) -> Expr:
    """The finalizer of MurmurHash3."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _unit(shape: Sequence[Dim], seed: float) -> Value:
    """float32 numbers, spread evenly between 0 and 1, and never equal to either."""
    draws = ops.variable("onnx.draws", np.zeros((), np.uint32))
    draws.value += 1
    (salt,) = struct.unpack("<I", struct.pack("<f", seed))

    def number(position: Expr, draw: Expr) -> Expr:
        key = _mix(_mix(draw) ^ salt)
        return ((_mix(_mix(position + key) ^ draw) >> 9).cast(F32) + 0.5) * 2.0**-23

    positions = ops.generate(shape, lambda *at: E.flatten(at, E.exprs(shape)).cast(U32))
    return apply(number, positions, draws.value)


def _type(code: int | None, like: Value) -> DType:
    return like.dtype if code is None else element_type(code)


def _uniform(shape: Sequence[Dim], dtype: DType, low: float, high: float, seed: float) -> Value:
    return ops.cast(_unit(shape, seed) * (high - low) + low, dtype)


def _normal(shape: Sequence[Dim], dtype: DType, mean: float, scale: float, seed: float) -> Value:
    """By the Box-Muller transform."""
    radius = ops.unary("sqrt", ops.unary("log", _unit(shape, seed)) * -2)
    angle = (_unit(shape, seed) - 0.5) * (2 * math.pi)
    return ops.cast(radius * ops.unary("cos", angle) * scale + mean, dtype)


@operator("RandomUniform")
def uniform(
    *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Value:
    return _uniform(shape, element_type(dtype), low, high, seed)


@operator("RandomUniformLike")
def uniform_like(
    x: Value, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Value:
    return _uniform(x.shape, _type(dtype, x), low, high, seed)


@operator("RandomNormal")
def normal(
    *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Value:
    return _normal(shape, element_type(dtype), mean, scale, seed)


@operator("RandomNormalLike")
def normal_like(
    x: Value, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Value:
    return _normal(x.shape, _type(dtype, x), mean, scale, seed)


@operator("Bernoulli")
def bernoulli(p: Value, *, dtype: int | None = None, seed: float = 0.0) -> Value:
    return ops.cast(_unit(p.shape, seed) < ops.cast(p, F32), _type(dtype, p))


@operator("Multinomial")
def multinomial(logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0) -> Value:
    if logits.ndim != 2:
        raise ModelError(f"it takes a matrix, not shape {logits.shape}")
    edges = ops.expand_dims(ops.scan("add", ops.softmax(ops.cast(logits, F32)), 1), [1])
    points = _unit((logits.shape[0], sample_size, 1), seed) * ops.slice_axis(edges, 2, -1, None)
    passed = ops.reduce("add", ops.cast(edges < points, I32), [2], keepdims=False)
    return ops.cast(passed, element_type(dtype))
