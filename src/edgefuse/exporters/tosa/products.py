"""A `Contract` as a matrix product or as one of TOSA's convolutions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I16, I32, I64
from edgefuse.exporters.tosa import steps as S
from edgefuse.exporters.tosa.elements import operation
from edgefuse.exporters.tosa.scope import Bounds, Scope, shape_of
from edgefuse.exporters.tosa.steps import Ref, Shape
from edgefuse.exporters.tosa.storage import fits, offset_of, stored_type
from edgefuse.expr import Expr
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P

_SUMS = {"INT8": "INT32", "INT16": "INT48"}


@dataclass(frozen=True)
class Factor:
    """One side of a product: `ref - zero`."""

    ref: Ref
    zero: int = 0

    @property
    def zero_point(self) -> Ref:
        return S.single(self.zero, self.ref.type)


def _centered(scope: Scope, x: Value, zero: int) -> Expr:
    return scope[x].cast(I32 if x.dtype.bits < 32 else x.dtype) - zero


def _in_int16(scope: Scope, x: Value, zero: int) -> Factor:
    return Factor(scope.whole(_centered(scope, x, zero), "INT16", x))


def factor(scope: Scope, x: Value, zero: int = 0) -> Factor:
    """`x - zero` in the narrowest type that can hold it. Only INT8 may have a zero point."""
    if not x.dtype.is_integer:
        return Factor(scope.stored(x))
    if x.dtype.bits <= 8:
        return Factor(scope.stored(x), zero - offset_of(x.dtype))
    centered = _centered(scope, x, zero)
    shift = max(centered.hi - 127, min(centered.lo + 128, 0))
    if centered.hi - centered.lo < 256 and -127 <= shift <= 128:
        return Factor(scope.whole(centered - shift, "INT8", x), -shift)
    if fits(centered, I16):
        return _in_int16(scope, x, zero)
    return Factor(scope.whole(centered, stored_type(centered), x))


def covered(x: Ref, window: P.Window, outputs: Shape) -> tuple[Ref, tuple[int, ...]]:
    """`x` less what no window reaches, and the padding. TOSA wants windows to end exactly."""
    shape, pads = list(x.shape), []
    for axis, count in enumerate(outputs):
        after = E.hint(window.after(axis, x.shape[1 + axis], count))
        shape[1 + axis] += min(after, 0)
        pads += [E.hint(window.before[axis]), max(after, 0)]
    return S.crop(x, [0] * len(shape), tuple(shape)), tuple(pads)


def as_planar(window: P.Window, outputs: Shape) -> tuple[P.Window, Shape, Shape]:
    """With at least two axes. The last result has the extents to put ahead of the input's."""
    ones = (1,) * max(2 - len(outputs), 0)
    wider = P.Window(
        ones + window.size,
        ones + window.stride,
        ones + window.dilation,
        (0,) * len(ones) + window.before,
    )
    return wider, ones + outputs, ones


def convolve(x: Factor, w: Factor, window: P.Window, outputs: Shape) -> Ref:
    """From the operands of a `Contract` to its result, whose spatial shape is `outputs`."""
    (batch, *spatial, groups, depth), filters = x.ref.shape, w.ref.shape[1]
    type, shape = _SUMS.get(x.ref.type, x.ref.type), (batch, *outputs, groups, filters)
    if len(outputs) > 3:
        return S.refused("a convolution over more than three axes", [x.ref, w.ref], type, shape)
    window, outputs, ones = as_planar(window, outputs)
    image = S.reshape(x.ref, (batch, *ones, *spatial, groups * depth))
    image, pads = covered(image, window, outputs)
    attributes: dict[str, Any] = {
        "pad": pads,
        "stride": window.stride,
        "dilation": window.dilation,
        "local_bound": False,
        "acc_type": type,
    }

    def one(operator: str, image: Ref, weights: Ref, channels: int) -> Ref:
        inputs = [image, weights, S.single(0, type), x.zero_point, w.zero_point]
        return S.step(operator, inputs, type, (batch, *outputs, channels), **attributes)

    weights = S.reshape(w.ref, (groups * filters, *window.size, depth))
    if depth == 1 and groups > 1 and len(outputs) == 2:
        weights = S.reshape(S.transpose(weights, (1, 2, 0, 3)), (*window.size, groups, filters))
        return S.reshape(one("DEPTHWISE_CONV2D", image, weights, groups * filters), shape)
    last = len(outputs) + 1
    parts = [
        one(
            f"CONV{len(outputs)}D",
            S.every(image, last, group * depth, depth),
            S.every(weights, 0, group * filters, filters),
            filters,
        )
        for group in range(groups)
    ]
    return S.reshape(S.concat(parts, last), shape)


def _convolve_by_bytes(x: Factor, w: Ref, window: P.Window, outputs: Shape) -> Ref:
    """Convolutions take 8-bit weights. A zero point for each channel makes them wider."""
    wide = S.convert(w, "INT32")
    high = operation("shr", [wide, S.constant(8, "INT32")], "INT32")
    low = operation("xor", [wide, S.constant(128, "INT32")], "INT32")
    upper, lower = (
        S.convert(convolve(x, Factor(S.convert(part, "INT8"), zero), window, outputs), "INT32")
        for part, zero in ((high, 0), (low, -128))
    )
    scaled = operation("shl", [upper, S.constant(8, "INT32")], "INT32")
    return operation("add", [scaled, lower], "INT32")


def _matmul(x: Factor, w: Factor, type: str) -> Ref:
    a, b = S.transpose(x.ref, (1, 0, 2)), S.transpose(w.ref, (0, 2, 1))
    inputs, shape = [a, b, x.zero_point, w.zero_point], (*a.shape[:2], b.shape[2])
    product = S.step("MATMUL", inputs, _SUMS.get(a.type, a.type), shape)
    return S.transpose(S.convert(product, type) if shape[0] > 1 else product, (1, 0, 2))


def _bounds(scope: Scope, node: Node, op: P.Contract, weights: Factor) -> Bounds | None:
    """How far from zero a sum can get. Real weights keep most 48-bit sums within 32 bits."""
    (x, w), dtype = node.inputs, node.output.dtype
    if dtype.is_float:
        return None

    def reach(value: Value, zero: int) -> int:
        return int(max(abs(end - zero) for end in scope.bounds(value)))

    gain = reach(w, op.w_zero) * math.prod(shape_of(w)[2:])
    if weights.ref.data is not None and weights.ref.type in _SUMS:
        magnitudes = np.abs(weights.ref.data.astype(np.int32) - weights.zero)
        gain = int(magnitudes.sum(tuple(range(2, w.ndim)), I64.numpy).max())
    limit = reach(x, op.x_zero) * gain
    return (-limit, limit) if limit <= dtype.highest and dtype.kind == "int" else None


def contract(scope: Scope, node: Node, op: P.Contract) -> None:
    (left, right), y = node.inputs, node.output
    x, w = factor(scope, left, op.x_zero), factor(scope, right, op.w_zero)
    bounds, outputs = _bounds(scope, node, op, w), shape_of(y)[1:-2]
    type = stored_type(E.var("sum", y.dtype, bounds=bounds))
    is_layer = w.ref.data is not None and w.ref.shape[0] == 1 and w.ref.type != "INT16"
    if outputs and w.ref.type == "INT16" and type == "INT32":
        total = _convolve_by_bytes(x, w.ref, op.window, outputs)
    elif outputs or is_layer:  # Unlike MATMUL, a convolution can take a bias.
        total = convolve(x, w, op.window, outputs)
    else:
        if {x.ref.type, w.ref.type} == {"INT8", "INT16"}:
            x, w = _in_int16(scope, left, op.x_zero), _in_int16(scope, right, op.w_zero)
        total = _matmul(x, w, type)
    if y.dtype.is_integer and y.dtype.bits < 32:
        scope[y] = scope.elements.leaf(total, I32).cast(y.dtype)
    else:
        scope.bind(y, total, bounds)
