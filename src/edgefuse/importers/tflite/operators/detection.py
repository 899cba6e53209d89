"""Detectors' post-processing. Its work depends on the data, so each operator is one host step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, Array
from edgefuse.errors import InputError, ModelError
from edgefuse.graph import Value
from edgefuse.importers.expectations import exactly, shape_as
from edgefuse.importers.tflite.quantization import real_value
from edgefuse.importers.tflite.registry import operator
from edgefuse.importers.tflite.suppression import Suppression, soft_select
from edgefuse.importers.tflite.tracer import Node

_DETECTIONS_PER_CLASS = 100
"""The default of the option."""


@dataclass(frozen=True)
class _Detector:
    """Decodes and selects boxes. Only those that suppression looks at are ever decoded."""

    suppression: Suppression
    scales: Array
    """What the four numbers of an encoding were multiplied by."""
    classes_per_box: int
    background: int
    """How many columns of the scores come before the first class."""
    score_scale: np.float32
    score_zero: int

    @property
    def rows(self) -> int:
        return self.suppression.most_kept * self.classes_per_box

    def by_class(self, encodings: Array, anchors: Array, scores: Array) -> list[Array]:
        """Suppresses within each class, given `scores (classes, boxes)`."""
        kept, boxes = self._select(encodings, anchors, scores)
        return self._outputs(len(kept), boxes, kept // len(anchors), scores.ravel()[kept])

    def by_box(self, encodings: Array, anchors: Array, best: Array, raw: Array) -> list[Array]:
        """Suppresses by each box's `best` score, and then ranks the classes of those left."""
        kept, boxes = self._select(encodings, anchors, best)
        scores = raw[0, kept, self.background :].astype(np.float32)
        classes = np.argsort(-scores, axis=1, kind="stable")[:, : self.classes_per_box]
        chosen = (
            scores[np.arange(len(kept))[:, None], classes] - self.score_zero
        ) * self.score_scale
        spare = self.classes_per_box - classes.shape[1]
        ranked = [np.repeat(boxes[:, None], classes.shape[1], 1), classes, chosen]
        if spare:
            ranked = [np.insert(x, [classes.shape[1]] * spare, 0, axis=1) for x in ranked]
        return self._outputs(len(kept), *ranked)

    def _select(self, encodings: Array, anchors: Array, scores: Array) -> tuple[Array, Array]:
        def decode(places: Array) -> Array:
            # In float64, as LiteRT does it: a last bit can decide whether two boxes overlap.
            steps, near = encodings[places] / self.scales, anchors[places]
            centers = (steps[:, :2] * near[:, 2:] + near[:, :2]).astype(np.float32)
            halves = (0.5 * np.exp(steps[:, 2:]) * near[:, 2:]).astype(np.float32)
            return np.concatenate([centers - halves, centers + halves], 1)

        with np.errstate(all="ignore"):
            return self.suppression.select(scores, decode)

    def _outputs(self, count: int, boxes: Array, classes: Array, scores: Array) -> list[Array]:
        padded = []
        for found, shape in ((boxes, (4,)), (classes, ()), (scores, ())):
            padded.append(np.zeros((1, self.rows, *shape), np.float32))
            padded[-1].ravel()[: found.size] = found.ravel()
        return [*padded, np.array([count], np.float32)]


def _real(node: Node, position: int, x: Value) -> Value:
    return ops.cast(x, F32) if x.dtype.is_float else real_value(x, node.input(position))


def _detector(node: Node, columns: int) -> _Detector:
    tensor = node.input(1)
    most = node.integer("max_detections")
    per_class = node.integer("detections_per_class", _DETECTIONS_PER_CLASS)
    suppression = Suppression(
        float(np.float32(node.number("nms_score_threshold", 0))),
        float(np.float32(node.number("nms_iou_threshold"))),
        most,
        per_class if node.attributes.get("use_regular_nms") else most,
    )
    scales = np.array([node.number(f"{name}_scale") for name in "yxhw"], np.float32)
    classes, per_box = node.integer("num_classes"), node.integer("max_classes_per_detection")
    if not 0 < classes <= columns <= classes + 1:
        raise ModelError(f"its scores have {columns} columns for {classes} classes")
    if not 0 < suppression.most_overlap <= 1 or min(per_box, suppression.most_per_class) < 1:
        raise ModelError("its limits must be positive, and its threshold of overlap at most 1")
    scale, zero = (tensor.scale, tensor.zero_point) if tensor.is_quantized else (np.float32(1), 0)
    return _Detector(
        suppression, scales.astype(np.float64), per_box, columns - classes, scale, zero
    )


@operator(
    "TFLite_Detection_PostProcess",
    types="float32 uint8 int8",
    note="a host step; rows past the count of detections are zero",
)
def detection_post_process(
    node: Node, encodings: Value, scores: Value, anchors: Value
) -> tuple[Value, ...]:
    count, columns = shape_as(anchors, "boxes 4")[0], int(shape_as(scores, "1 boxes classes")[-1])
    if (
        anchors.shape != (count, 4)
        or scores.shape != (1, count, columns)
        or encodings.shape[:-1] != (1, count)
    ):
        raise ModelError(f"encodings {encodings}, scores {scores} and anchors {anchors} do not fit")
    detector = _detector(node, columns)
    # Key points may follow the four numbers of a box.
    steps = ops.reshape(ops.slice_axis(encodings, 2, 0, 4), (count, 4))
    boxes = _real(node, 0, steps), _real(node, 2, anchors)
    classes = ops.slice_axis(ops.squeeze(scores, [0]), 1, detector.background, None)
    rows = detector.rows
    outputs = [(shape, F32) for shape in ((1, rows, 4), (1, rows), (1, rows), (1,))]
    name = node.operation.operator
    if node.attributes.get("use_regular_nms"):
        by_class = _real(node, 1, ops.transpose(classes))
        return ops.host(name, detector.by_class, [*boxes, by_class], outputs)
    best = _real(node, 1, ops.transpose(ops.reduce("max", classes, [1])))
    return ops.host(name, detector.by_box, [*boxes, best, scores], outputs)


def _suppress(
    node: Node, boxes: Value, scores: Value, limit: Value, thresholds: Sequence[Value]
) -> tuple[Value, ...]:
    """The positions chosen and their scores, both padded with zeros to `limit`, and their count."""
    if scores.ndim != 1 or boxes.shape != (scores.shape[0], 4):
        raise ModelError(f"boxes {boxes} and scores {scores} do not fit")
    (size,) = exactly(1, ops.sizes_of(limit), "limits")

    def choose(corners: Array, values: Array, most: Array, *rest: Array) -> list[Array]:
        count, (overlap, score, sigma) = most.item(), (x.item() for x in rest)
        if sigma < 0:
            raise InputError(f'node "{node.operation.name}": sigma must not be negative')
        with np.errstate(all="ignore"):
            places, kept = soft_select(corners, values, count, overlap, score, sigma)
        padded = [np.zeros(count, np.int32), np.zeros(count, np.float32)]
        padded[0][: len(places)], padded[1][: len(places)] = places, kept
        return [*padded, np.array(len(places), np.int32)]

    inputs = [boxes, scores, limit, *(ops.reshape(x, ()) for x in thresholds)]
    outputs = [((size,), I32), ((size,), F32), ((), I32)]
    return ops.host(node.operation.operator, choose, inputs, outputs)


@operator("NON_MAX_SUPPRESSION_V4", types="float32", note="a host step")
def hard_suppression(
    node: Node, boxes: Value, scores: Value, limit: Value, overlap: Value, score: Value
) -> tuple[Value, Value]:
    places, _, count = _suppress(node, boxes, scores, limit, (overlap, score, ops.full((), 0, F32)))
    return places, count


@operator("NON_MAX_SUPPRESSION_V5", types="float32", note="a host step")
def soft_suppression(
    node: Node, boxes: Value, scores: Value, limit: Value, *thresholds: Value
) -> tuple[Value, ...]:
    overlap, score, sigma = exactly(3, thresholds, "thresholds")
    return _suppress(node, boxes, scores, limit, (overlap, score, sigma))
