"""Reductions, pooling and running totals."""

from __future__ import annotations

import math

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I32
from edgefuse.exporters.tosa import steps as S
from edgefuse.exporters.tosa.elements import WIDE, operation
from edgefuse.exporters.tosa.products import Factor, as_planar, convolve, covered, factor
from edgefuse.exporters.tosa.scope import Scope, shape_of
from edgefuse.exporters.tosa.steps import Ref, Shape
from edgefuse.exporters.tosa.storage import fits, working_type
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.importers.tosa.records import DTYPES

_REDUCERS = {"add": "SUM", "mul": "PRODUCT", "min": "MIN", "max": "MAX"}
_LOGICAL_REDUCERS = {"add": "ANY", "mul": "ALL", "min": "ALL", "max": "ANY"}


def _widened(scope: Scope, x: Value) -> Ref:
    return scope.whole(scope[x], working_type(scope[x]), x)


def _identity(kind: str, x: Ref) -> float:
    """It is never seen if TOSA lacks the type."""
    return float(E.identity(kind, DTYPES[x.type]).value) if x.type in DTYPES else 0


def _bind(scope: Scope, node: Node, kind: str, result: Ref, count: int) -> None:
    """`result` combines up to `count` elements of the input, in the type that they compute in."""
    x, y = scope[node.inputs[0]], node.output
    if not y.dtype.is_integer:
        scope.bind(y, result)
        return
    bounds = {
        "add": (min(x.lo * count, 0), max(x.hi * count, 0)),
        "mul": (y.dtype.lowest, y.dtype.highest) if x.lo < 0 or x.hi > 1 else (0, 1),
    }.get(kind, (x.lo, x.hi))
    exact = fits(E.var("total", I32, bounds=bounds))
    if not exact and (y.dtype.bits > 32 or (y.dtype.kind == "uint" and kind in ("min", "max"))):
        scope.bind(y, S.refused(WIDE, [result], working_type(E.var("y", y.dtype)), result.shape))
    else:
        known = exact and (kind != "mul" or bounds == (0, 1))
        scope[y] = scope.elements.leaf(result, I32, bounds if known else None).cast(y.dtype)


def _running(kind: str, x: Ref, axis: int) -> Ref:
    """Each round doubles how many elements every total covers."""
    extent = x.shape[axis]
    for distance in (1 << n for n in range((extent - 1).bit_length())):
        earlier = S.every(x, axis, 0, extent - distance)
        moved = S.pad_axis(earlier, axis, distance, extent, _identity(kind, x))
        x = operation(kind, [moved, x], x.type)
    return x


def scan(scope: Scope, node: Node, op: P.Scan) -> None:
    x = _widened(scope, node.inputs[0])
    _bind(scope, node, op.kind, _running(op.kind, x, op.axis), x.shape[op.axis])


def reduce(scope: Scope, node: Node, op: P.Reduce) -> None:
    (source,) = node.inputs
    picks = op.kind in ("min", "max") and source.dtype.bits <= 16
    x = scope.stored(source) if picks else _widened(scope, source)
    count = math.prod(x.shape[axis] for axis in op.axes)
    for axis in (axis for axis in op.axes if x.shape[axis] > 1):
        name = (_LOGICAL_REDUCERS if x.type == "BOOL" else _REDUCERS)[op.kind]
        if name == "PRODUCT" and source.dtype.is_integer:
            x = S.every(_running("mul", x, axis), axis, x.shape[axis] - 1, 1)
            continue
        extra = {"nan_mode": "PROPAGATE"} if name in ("MIN", "MAX") else {}
        shape = S.with_extent(x.shape, axis, 1)
        x = S.step(f"REDUCE_{name}", [x], x.type, shape, axis=axis, **extra)
    if picks:
        scope.bind(node.output, x, scope.bounds(source))
    else:
        _bind(scope, node, op.kind, x, count)


def _max_pool(x: Ref, window: P.Window, shape: Shape) -> Ref | None:
    planar, outputs, ones = as_planar(window, shape[1:-1])
    image, pads = covered(S.reshape(x, (shape[0], *ones, *x.shape[1:])), planar, outputs)
    if (
        planar.dilation != (1, 1)
        or x.type not in ("INT8", "INT16", "FP32")
        or any(pad >= planar.size[n // 2] for n, pad in enumerate(pads))
    ):
        return None
    options = {"kernel": planar.size, "stride": planar.stride, "pad": pads, "nan_mode": "PROPAGATE"}
    pooled = S.step("MAX_POOL2D", [image], x.type, (shape[0], *outputs, shape[-1]), **options)
    return S.reshape(pooled, shape)


def _window_sums(x: Factor, window: P.Window, shape: Shape) -> Ref | None:
    """A depthwise convolution with ones: AVG_POOL2D would divide, and round its own way."""
    if len(window.size) > 2 or x.ref.type not in ("INT8", "INT16", "FP32"):
        return None
    ones = np.ones((shape[-1], 1, *window.size, 1), np.int8)
    weights = Factor(S.constant(ones, "FP32" if x.ref.type == "FP32" else "INT8"))
    grouped = Factor(S.reshape(x.ref, (*x.ref.shape, 1)), x.zero)
    return S.reshape(convolve(grouped, weights, window, shape[1:-1]), shape)


def _tap_by_tap(kind: str, x: Ref, window: P.Window, shape: Shape) -> Ref:
    for n, stride in enumerate(window.stride):
        axis, before = n + 1, E.hint(window.before[n])
        after = max(E.hint(window.after(n, x.shape[axis], shape[axis])), 0)
        padded = S.pad_axis(x, axis, before, before + x.shape[axis] + after, _identity(kind, x))
        x = S.every(padded, axis, 0, shape[axis], stride)
        for start in range(window.dilation[n], window.span(n), window.dilation[n]):
            x = operation(kind, [x, S.every(padded, axis, start, shape[axis], stride)], x.type)
    return x


def pool(scope: Scope, node: Node, op: P.Pool) -> None:
    (x,), shape = node.inputs, shape_of(node.output)
    if op.kind == "max" and (pooled := _max_pool(scope.stored(x), op.window, shape)):
        scope.bind(node.output, pooled, scope.bounds(x))
        return
    result = _window_sums(factor(scope, x), op.window, shape) if op.kind == "add" else None
    result = result or _tap_by_tap(op.kind, _widened(scope, x), op.window, shape)
    _bind(scope, node, op.kind, result, math.prod(op.window.size))
