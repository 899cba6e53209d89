"""Convolutions and products with what follows them, and the spellings of GELU."""

from __future__ import annotations

from typing import Any

from edgefuse import operators as ops
from edgefuse.graph import Value
from edgefuse.importers.expectations import exactly
from edgefuse.importers.onnx.registry import MICROSOFT, Floats, choose, operator
from edgefuse.importers.onnx.standard import activations
from edgefuse.importers.onnx.standard.convolution import conv, convolve
from edgefuse.importers.onnx.standard.matrices import gemm


def _activated(x: Value, name: str | None, parameters: Floats) -> Value:
    if name is None:
        return x
    if name == "Clip":
        return ops.clip(x, *exactly(2, parameters, "limits of Clip"))
    function = choose("activation", name.lower(), activations.BY_NAME)
    return function(x, **dict(zip(activations.parameters_of(function), parameters, strict=False)))


@operator("FusedConv", domain=MICROSOFT, attributes_of=convolve)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    activation: str | None = None,
    activation_params: Floats = (),
    **window: Any,
) -> Value:
    y = conv(x, w, bias, **window)
    return _activated(y if residual is None else y + residual, activation, activation_params)


@operator("FusedGemm", domain=MICROSOFT, attributes_of=gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None,
    *,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Value:
    y = gemm(a, b, c, **options)
    if activation is None:
        return y
    stated = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    function = choose("activation", activation.lower(), activations.BY_NAME)
    names = [name for name in activations.parameters_of(function) if stated[name] is not None]
    return function(y, **{name: stated[name] for name in names})


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, flipped: int) -> Value:
        x = ops.move_axis(x, 0, -2) if rows_first else x
        return ops.move_axis(x, -1, -2) if flipped and x.ndim > 1 else x

    left, right = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    return ops.cast(ops.matmul(left, right, dtype=a.dtype.wide) * alpha, a.dtype)


@operator("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(x: Value, bias: Value | None) -> Value:
    return ops.gelu(x if bias is None else x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None) -> Value:
    return ops.gelu(x if bias is None else x + bias, approximate=True)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)
