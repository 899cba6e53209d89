"""The quantized operators that the standard lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from edgefuse import operators as ops
from edgefuse.dtypes import F32
from edgefuse.graph import Value
from edgefuse.importers.expectations import paired
from edgefuse.importers.onnx.registry import MICROSOFT, Ints, operator
from edgefuse.importers.onnx.standard import activations, integers, pooling, recurrent
from edgefuse.importers.onnx.standard.integers import Grid, Quantized, grid, quantized
from edgefuse.importers.onnx.standard.matrices import gemm_operands


def _register_binary(name: str, combine: Callable[[Quantized, Quantized, Grid], Value]) -> None:
    @operator(name, domain=MICROSOFT)
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None,
    ) -> Value:
        operands = quantized(a, a_scale, a_zero), quantized(b, b_scale, b_zero)
        return combine(*operands, grid(y_scale, y_zero, a))


def _register_unary(
    name: str,
    function: Callable[..., Value],
    attributes_of: Callable[..., Any] | tuple[Callable[..., Any], ...] = (),
) -> None:
    """An operator that dequantizes, applies `function` with its attributes, and quantizes."""

    @operator(name, domain=MICROSOFT, attributes_of=attributes_of or function)
    def unary(
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None,
        **attributes: Any,
    ) -> Value:
        real = function(quantized(x, x_scale, x_zero).real(), **attributes)
        return grid(y_scale, y_zero, x).of_reals(real)


def _mean(x: Value, *, axes: Ints = (), keepdims: int = 1) -> Value:
    return ops.mean(x, axes or None, keepdims=bool(keepdims))


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    return ops.softmax(x, axis) if opset >= 13 else activations.flattened(ops.softmax, x, axis)


def _average_pool(
    x: Value, *, channels_last: int = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    image = ops.channels_first(x) if channels_last else x
    if count_include_pad:  # Unlike the float operator, this one counts what `ceil_mode` adds.
        windows = pooling.windows_of(image, **window)
        y = windows.average(image, math.prod(windows.window.size))
    else:
        y = pooling.average_pool(image, **window)
    return ops.channels_last(y) if channels_last else y


_register_binary("QLinearAdd", integers.add)
_register_binary("QLinearMul", integers.multiply)
_register_unary("QLinearSigmoid", partial(ops.unary, "sigmoid"))
_register_unary("QLinearLeakyRelu", activations.leaky_relu)
_register_unary("QLinearReduceMean", _mean)
_register_unary("QLinearSoftmax", _softmax)
_register_unary("QLinearAveragePool", _average_pool, (_average_pool, pooling.windows_of))


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    channels_last: int = 0,
) -> Value:
    image = quantized(ops.channels_first(x) if channels_last else x, x_scale, x_zero)
    y = integers.spatial_mean(image, grid(y_scale, y_zero, x))
    return ops.channels_last(y) if channels_last else y


@operator("NhwcMaxPool", domain=MICROSOFT, attributes_of=pooling.windows_of)
def channels_last_max_pool(x: Value, **window: Any) -> Value:
    return ops.channels_last(pooling.max_pool(ops.channels_first(x), outputs=1, **window)[0])


@operator("QLinearConcat", domain=MICROSOFT)
def concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    result = grid(y_scale, y_zero, y_zero)
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return ops.concat([result.of(quantized(*part)) for part in parts], axis)


@operator("QLinearWhere", domain=MICROSOFT)
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    operands = quantized(a, a_scale, a_zero), quantized(b, b_scale, b_zero)
    return ops.where(condition, *map(grid(y_scale, y_zero, a).of, operands))


@operator("QGemm", domain=MICROSOFT)
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None,
    y_scale: Value | None,
    y_zero: Value | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = gemm_operands(a, b, transA, transB)
    left, right = quantized(a, a_scale, a_zero), quantized(b, b_scale, b_zero, -1)
    sums, scale = integers.matmul_sums(left, right), left.scale * alpha * right.scale
    if c is not None:
        sums += ops.broadcast_to(c, sums.shape)
    if y_scale is None:
        return ops.cast(sums, F32) * scale
    return grid(y_scale, y_zero, a).of_sums(sums, scale)


def real_product(a: Quantized, b: Quantized, bias: Value | None) -> Value:
    y = ops.cast(integers.matmul_sums(a, b), F32) * (a.scale * b.scale)
    return y if bias is None else y + ops.cast(bias, F32)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    bias: Value | None,
) -> Value:
    operands = quantized(a, a_scale, a_zero, -2), quantized(b, b_scale, b_zero, -1)
    return ops.cast(real_product(*operands, bias), a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None, bias: Value | None
) -> Value:
    return real_product(integers.quantize_by_range(a), quantized(b, b_scale, b_zero, -1), bias)


def _quantized_weights(w: Value, scale: Value, zero: Value) -> recurrent.GateMatrices:
    def multiply(x: Value, direction: int, rows: slice) -> Value:
        parts = (ops.unstack(part, 0) for part in (w, scale, zero))
        matrix, *parameters = paired("its weights, scales and zero points", *parts)[direction]
        y = dynamic_matmul(x, matrix, parameters[0], parameters[1], None)
        return ops.slice_axis(y, -1, rows.start, rows.stop)

    return recurrent.GateMatrices(ops.move_axis(w, -1, 1).shape, multiply)


@operator("DynamicQuantizeLSTM", domain=MICROSOFT, attributes_of=recurrent.layer)
def dynamic_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    first: Value | None,
    first_memory: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    kind = recurrent.lstm_kind(peepholes, input_forget)
    matrices = _quantized_weights(w, w_scale, w_zero), _quantized_weights(r, r_scale, r_zero)
    return recurrent.layer(kind, x, *matrices, bias, lengths, [first, first_memory], **attributes)
