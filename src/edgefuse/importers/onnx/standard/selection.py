"""Operators whose outputs have a size that depends on the data. Only finding it is a host step."""

from __future__ import annotations

from functools import partial

import numpy as np

from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, F32, I64, Array, DType
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.importers.onnx.registry import one_of, operator


def _coordinates(mask: Array) -> list[Array]:
    return [np.array(np.nonzero(mask), np.int64)]


@operator("NonZero")
def non_zero(x: Value) -> Value:
    mask = ops.reshape(ops.cast(x, BOOL), x.shape or (1,))
    return ops.host("NonZero", _coordinates, [mask], [((mask.ndim, None), I64)])[0]


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.ndim != 1:
        raise ModelError(f"the condition must be a vector, not of shape {condition.shape}")
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    condition = ops.slice_axis(condition, 0, 0, x.shape[ops.axis_of(axis, x.ndim)])
    return ops.take(x, ops.squeeze(non_zero(condition), [0]), axis, negative="clamp")


def _occurrences(rows: Array, *, in_order: bool) -> list[Array]:
    """Where each distinct row is first, which of them each row is, and how many are like each."""
    axis = None if rows.ndim == 1 else 0
    _, first, inverse, counts = np.unique(rows, True, True, True, axis=axis)
    inverse = inverse.ravel()
    if not in_order:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return [part.astype(np.int64) for part in (first, inverse, counts)]


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    rows = ops.move_axis(ops.widened(x), axis, 0)
    outputs = [((None,), I64), (rows.shape[:1], I64), ((None,), I64)]
    found = ops.host("Unique", partial(_occurrences, in_order=bool(sorted)), [rows], outputs)
    return ops.take(x, found[0], axis, negative="clamp"), *found


def _survivors(low: Array, high: Array, most: int, threshold: Array) -> list[int]:
    """Of boxes in order of score, those that no kept box overlaps by more than `threshold`."""
    areas = np.prod(high - low, axis=1)
    kept: list[int] = []
    left = np.arange(len(low))
    while left.size and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
        shared = np.prod(np.maximum(sides, 0), axis=1)
        left = left[~(shared / (areas[best] + areas[left] - shared) > threshold)]
    return kept


def _suppress(
    low: Array, high: Array, scores: Array, most: Array, overlap: Array, least: Array
) -> list[Array]:
    rows = []
    eligible = scores > least
    with np.errstate(all="ignore"):
        for image, label in np.argwhere(eligible.any(axis=2)):
            order = np.flatnonzero(eligible[image, label])
            order = order[np.argsort(-scores[image, label, order], kind="stable")]
            kept = _survivors(low[image, order], high[image, order], int(most), overlap)
            rows += [(image, label, box) for box in order[kept]]
    return [np.array(rows, np.int64).reshape(-1, 3)]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None,
    overlap: Value | None,
    least: Value | None,
    *,
    center_point_box: int = 0,
) -> Value:
    one_of("center_point_box", center_point_box, 0, 1)
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ModelError(f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}")

    def number(x: Value | None, default: float, dtype: DType) -> Value:
        return constant(default, dtype) if x is None else ops.reshape(ops.cast(x, dtype), ())

    a, b = ops.split(ops.cast(boxes, F32), [2, 2], 2)
    low, high = (
        (a - b / 2, a + b / 2) if center_point_box else (ops.minimum(a, b), ops.maximum(a, b))
    )
    options = number(most, 0, I64), number(overlap, 0, F32), number(least, -np.inf, F32)
    inputs = [low, high, ops.cast(scores, F32), *options]
    return ops.host("NonMaxSuppression", _suppress, inputs, [((None, 3), I64)])[0]
