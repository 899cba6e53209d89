"""Activations. They are written so that no finite input, however large, gives a NaN."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, F32, I32
from edgefuse.graph import Value, apply
from edgefuse.importers.onnx.registry import choose, operator
from edgefuse.importers.onnx.standard.movement import flatten

operator("Relu")(ops.relu)
operator("Softplus")(ops.softplus)
operator("HardSwish")(ops.hard_swish)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.leaky_relu(x, slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return apply(lambda a: E.select(a > alpha, a, 0), x)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.elu(x, alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return ops.elu(x, alpha) * gamma


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return apply(lambda a: E.maximum(a, 0) + E.minimum(E.unary("expm1", a / alpha) * alpha, 0), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.hard_sigmoid(x, alpha, beta)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return apply(lambda a: a / (abs(a) + 1), x)


@operator("Mish")
def mish(x: Value) -> Value:
    return x * ops.unary("tanh", ops.softplus(x))


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return apply(lambda a: a * E.unary("sigmoid", a * alpha), x)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(
        x, approximate=choose("approximate", approximate, {"none": False, "tanh": True})
    )


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if x.dtype.is_float else ops.cast(x, F32)
    shrunk = apply(lambda a: E.select(a < -lambd, a + bias, E.select(a > lambd, a - bias, 0)), real)
    return ops.cast(shrunk, x.dtype)


def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return ops.unary("tanh", x * beta) * alpha


BY_NAME: dict[str, Callable[..., Value]] = {
    "relu": ops.relu,
    "tanh": partial(ops.unary, "tanh"),
    "sigmoid": partial(ops.unary, "sigmoid"),
    "affine": affine,
    "leakyrelu": leaky_relu,
    "thresholdedrelu": thresholded_relu,
    "scaledtanh": scaled_tanh,
    "hardsigmoid": hard_sigmoid,
    "elu": elu,
    "softsign": softsign,
    "softplus": ops.softplus,
    "selu": selu,
    "hardswish": ops.hard_swish,
}
"""Those that another operator can name in an attribute."""


def parameters_of(activation: Callable[..., Value]) -> list[str]:
    return list(inspect.signature(activation).parameters)[1:]


def _hardmax(x: Value, axis: int) -> Value:
    first = ops.arg_extreme("max", x, axis, dtype=I32)
    return ops.cast(ops.equal(first, ops.iota(x.shape, axis, I32)), x.dtype)


def flattened(function: Callable[[Value, int], Value], x: Value, axis: int) -> Value:
    """`function` over all the axes from `axis` on, as opsets before 13 have it."""
    if ops.axis_of(axis, x.ndim) == x.ndim - 1:
        return function(x, -1)
    return ops.reshape(function(flatten(x, axis=axis), 1), x.shape)


def _register_over_axis(name: str, function: Callable[[Value, int], Value]) -> None:
    @operator(name)
    def over_trailing_axes(x: Value, *, axis: int = 1) -> Value:
        return flattened(function, x, axis)

    @operator(name, since=13)
    def over_one_axis(x: Value, *, axis: int = -1) -> Value:
        return function(x, axis)


_register_over_axis("Softmax", ops.softmax)
_register_over_axis("LogSoftmax", ops.log_softmax)
_register_over_axis("Hardmax", _hardmax)


@operator("Dropout")
def dropout_by_attribute(x: Value, *, ratio: float = 0.5, opset: int) -> tuple[Value, Value]:
    return x, ops.full(x.shape, 1, BOOL if opset >= 10 else x.dtype)


@operator("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None, training_mode: Value | None, *, seed: int = 0
) -> tuple[Value, Value]:
    if training_mode is not None:
        drops = training_mode if ratio is None else training_mode & (ratio > 0)
        ops.check(drops, "dropout in training mode is not supported")
    return x, ops.full(x.shape, 1, BOOL)
