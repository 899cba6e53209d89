"""Detectors' post-processing."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.importers.expectations import exactly, shape_as
from edgefuse.importers.tflite.anchors import decode
from edgefuse.importers.tflite.quantization import real_value
from edgefuse.importers.tflite.registry import operator
from edgefuse.importers.tflite.tracer import Node
from edgefuse.operators import selection

_DETECTIONS_PER_CLASS = 100
"""The default of the option."""


@dataclass(frozen=True)
class _Settings:
    lowest_score: float
    most_overlap: float
    most_kept: int
    most_per_class: int
    classes_per_box: int


@dataclass(frozen=True)
class _Detections:
    """Vectors, best first. `boxes` holds positions among the anchors, and -1 for an unused row."""

    boxes: Value
    classes: Value
    scores: Value
    count: Value


def _real(node: Node, position: int, x: Value) -> Value:
    return ops.cast(x, F32) if x.dtype.is_float else real_value(x, node.input(position))


def _settings(node: Node) -> _Settings:
    most = node.integer("max_detections")
    per_class = node.integer("detections_per_class", _DETECTIONS_PER_CLASS)
    settings = _Settings(
        float(np.float32(node.number("nms_score_threshold", 0))),
        float(np.float32(node.number("nms_iou_threshold"))),
        most,
        min(per_class, most) if node.attributes.get("use_regular_nms") else most,
        node.integer("max_classes_per_detection"),
    )
    least_limit = min(settings.classes_per_box, settings.most_per_class)
    if not 0 < settings.most_overlap <= 1 or least_limit < 1:
        raise ModelError("its limits must be positive, and its threshold of overlap at most 1")
    return settings


def _survivors(boxes: Value, scores: Value, settings: _Settings) -> Value:
    """For `scores (classes, boxes)`, the boxes that each class keeps, in one vector."""
    eligible = selection.candidates(scores, scores >= settings.lowest_score)
    operands = [ops.expand_dims(x, [0]) for x in (boxes, eligible)]
    most_overlap = constant(settings.most_overlap, F32)
    kept = selection.suppress(operands[0], operands[1], most_overlap, settings.most_per_class)
    return ops.reshape(kept, [kept.size])


def _count(positions: Value) -> Value:
    return ops.reduce("add", ops.cast(positions >= 0, I32), keepdims=False)


def _by_class(node: Node, boxes: Value, scores: Value, settings: _Settings) -> _Detections:
    """Suppresses within each class, and then takes the best boxes of all classes."""
    by_class, per_class = _real(node, 1, ops.transpose(scores)), settings.most_per_class
    kept = _survivors(boxes, by_class, settings)
    found = ops.gather(by_class, kept.shape, [kept], lambda at, n: (at[0] // per_class, n[0]))
    found = ops.where(kept >= 0, found, -math.inf)
    best = ops.argsort(found, 0, descending=True, count=E.smaller(settings.most_kept, kept.size))
    kept, found = (ops.take(x, best, 0, negative="clamp") for x in (kept, found))
    return _Detections(kept, best // per_class, found, _count(kept))


def _by_box(node: Node, boxes: Value, scores: Value, settings: _Settings) -> _Detections:
    """Suppresses by each box's best score, and then ranks the classes of the boxes kept."""
    best = _real(node, 1, ops.transpose(ops.reduce("max", scores, [1])))
    kept = _survivors(boxes, best, settings)
    rows = _real(node, 1, ops.take(scores, kept, 0, negative="clamp"))
    ranks = min(settings.classes_per_box, int(scores.shape[1]))
    classes = ops.argsort(rows, 1, descending=True, count=ranks)
    found = ops.take_along(rows, classes, 1, negative="clamp")
    repeated = ops.broadcast_to(ops.expand_dims(kept, [1]), classes.shape)

    def flat(x: Value, fill: int) -> Value:
        return ops.reshape(ops.pad(x, [(0, 0), (0, settings.classes_per_box - ranks)], fill), [-1])

    return _Detections(flat(repeated, -1), flat(classes, 0), flat(found, 0), _count(kept))


@operator(
    "TFLite_Detection_PostProcess",
    types="float32 uint8 int8",
    note="rows past the count of detections are zero",
)
def detection_post_process(
    node: Node, encodings: Value, scores: Value, anchors: Value
) -> tuple[Value, ...]:
    count, columns = shape_as(anchors, "boxes 4")[0], int(shape_as(scores, "1 boxes classes")[-1])
    if (
        not E.shapes_agree(anchors.shape, (count, 4))
        or not E.shapes_agree(scores.shape, (1, count, columns))
        or not E.shapes_agree(encodings.shape[:-1], (1, count))
        or encodings.shape[-1] < 4  # Key points may follow the four numbers of a box.
    ):
        raise ModelError(f"encodings {encodings}, scores {scores} and anchors {anchors} do not fit")
    settings, classes = _settings(node), node.integer("num_classes")
    if not 0 < classes <= columns <= classes + 1:
        raise ModelError(f"its scores have {columns} columns for {classes} classes")
    scales = [node.number(f"{name}_scale") for name in "yxhw"]
    boxes = decode(_real(node, 0, ops.squeeze(encodings, [0])), _real(node, 2, anchors), scales)
    scores = ops.slice_axis(ops.squeeze(scores, [0]), 1, columns - classes, None)
    select = _by_class if node.attributes.get("use_regular_nms") else _by_box
    found = select(node, boxes, scores, settings)

    def output(x: Value) -> Value:
        used = ops.expand_dims(found.boxes >= 0, range(1, x.ndim))
        spare = settings.most_kept * settings.classes_per_box - x.shape[0]
        rows = ops.where(used, ops.cast(x, F32), 0)
        return ops.expand_dims(ops.pad(rows, [(0, spare), *[(0, 0)] * (x.ndim - 1)]), [0])

    corners = ops.take(boxes, found.boxes, 0, negative="clamp")
    total = ops.reshape(ops.cast(found.count, F32), [1])
    return output(corners), output(found.classes), output(found.scores), total


@operator("NON_MAX_SUPPRESSION_V5", types="float32")
def soft_suppression(
    node: Node, boxes: Value, scores: Value, limit: Value, *thresholds: Value
) -> tuple[Value, Value, Value]:
    """The positions chosen and their scores, both padded with zeros to `limit`, and their count."""
    if scores.ndim != 1 or not E.shapes_agree(boxes.shape, (scores.shape[0], 4)):
        raise ModelError(f"boxes {boxes} and scores {scores} do not fit")
    overlap, least, sigma = (ops.reshape(x, ()) for x in exactly(3, thresholds, "thresholds"))
    ops.check(sigma < 0, "sigma must not be negative")
    (length,) = exactly(1, ops.sizes_of(limit), "limits")
    boxes = selection.ordered_corners(boxes)
    if sigma.is_constant and not ops.data_of(sigma):
        eligible = ops.expand_dims(selection.candidates(scores, scores > least), [0, 1])
        boxes = ops.expand_dims(boxes, [0])
        kept = selection.suppress(boxes, eligible, overlap, length, inclusive=True)
        kept = ops.reshape(kept, [length])
        found = ops.where(kept >= 0, ops.take(scores, kept, 0, negative="clamp"), 0)
    else:
        kept, found = selection.suppress_softly(boxes, scores, overlap, least, sigma, length)
    return ops.maximum(kept, 0), found, _count(kept)


@operator("NON_MAX_SUPPRESSION_V4", types="float32")
def hard_suppression(
    node: Node, boxes: Value, scores: Value, limit: Value, overlap: Value, score: Value
) -> tuple[Value, Value]:
    kept, _, count = soft_suppression(node, boxes, scores, limit, overlap, score, constant(0, F32))
    return kept, count
