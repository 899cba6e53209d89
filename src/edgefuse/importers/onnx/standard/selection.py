"""Operators whose outputs have a size that depends on the data."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, I64, DType
from edgefuse.errors import ModelError
from edgefuse.graph import Value, apply, constant
from edgefuse.importers.onnx.registry import one_of, operator
from edgefuse.operators import selection


@operator("NonZero")
def non_zero(x: Value) -> Value:
    return selection.coordinates(selection.true_positions(x), x.shape or (1,), 0)


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.ndim != 1:
        raise ModelError(f"the condition must be a vector, not of shape {condition.shape}")
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    length = E.smaller(condition.shape[0], x.shape[ops.axis_of(axis, x.ndim)])
    mask = ops.narrow(condition, 0, 0, length)
    return ops.take(x, selection.true_positions(mask), axis, negative="clamp")


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    rows = ops.move_axis(x, axis, 0)
    rows = ops.reshape(rows, (rows.shape[0], E.volume(rows.shape[1:])))
    found = selection.unique(rows, ascending=bool(sorted))
    numbers = [ops.cast(part, I64) for part in (found.first, found.inverse, found.counts)]
    return ops.take(x, found.first, axis, negative="clamp"), *numbers


def _around_centers(boxes: Value) -> Value:
    """From a center and two sides to a lower and an upper corner."""

    def pair(first: int) -> Value:
        return ops.gather(boxes, boxes.shape, [], lambda at, _: (*at[:2], first + at[2] % 2))

    return apply(
        lambda center, side, n: E.select(n < 2, center - side / 2, center + side / 2),
        *(pair(0), pair(2), ops.iota(boxes.shape, 2, I32)),
    )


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
    if scores.ndim != 3 or not E.shapes_agree(boxes.shape, (*scores.shape[::2], 4)):
        raise ModelError(f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}")

    def number(x: Value | None, dtype: DType) -> Value:
        return constant(0, dtype) if x is None else ops.reshape(ops.cast(x, dtype), ())

    boxes, scores, most = ops.cast(boxes, F32), ops.cast(scores, F32), number(most, I64)
    boxes = _around_centers(boxes) if center_point_box else selection.ordered_corners(boxes)
    if least is not None:
        scores = selection.candidates(scores, scores > number(least, F32))
    length = scores.shape[2]
    if most.is_constant:
        length = E.smaller(length, min(max(int(ops.data_of(most)), 0), int(I32.highest)))
    kept = selection.suppress(boxes, scores, number(overlap, F32), length, most=most)
    slots = selection.true_positions(kept >= 0)
    places = selection.coordinates(slots, kept.shape, 1)
    box = ops.take(ops.reshape(kept, [kept.size]), slots, 0, negative="clamp")
    box = ops.reshape(ops.cast(box, I64), (slots.shape[0], 1))
    return ops.where(ops.iota(places.shape, 1, I32) < 2, places, box)
