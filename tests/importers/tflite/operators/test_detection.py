"""Detectors' post-processing."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import edgefuse as ef
from tests.importers.tflite.builder import GraphBuilder
from tests.importers.tflite.cases import fed, fresh_feeds, several
from tests.importers.tflite.oracle import LiteRT, assert_all_match, assert_equals_litert

BOXES, CLASSES = 300, 4
SETTINGS = {
    "max_detections": 10,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.4,
    "num_classes": CLASSES,
    "y_scale": 10.0,
    "x_scale": 10.0,
    "h_scale": 5.0,
    "w_scale": 5.0,
}


def detector(dtype, background=1, width=4, **settings):
    g = GraphBuilder()
    anchors = np.concatenate(
        [g.random((BOXES, 2), low=0, high=1), g.random((BOXES, 2), low=0.2, high=0.6)], 1
    )
    shapes = (1, BOXES, width), (1, BOXES, CLASSES + background)
    if dtype == "uint8":  # With so few levels, many scores tie.
        inputs = [
            g.input(g.random(shapes[0], dtype), scale=0.02, zero_point=120),
            g.input(g.random(shapes[1], dtype), scale=1 / 256),
            g.constant((anchors * 255).astype(dtype), scale=1 / 255),
        ]
    else:
        scores = g.random(shapes[1], low=0, high=1)
        inputs = [g.input(g.random(shapes[0])), g.input(scores), g.constant(anchors)]
    custom = flexbuffers.Dumps({**SETTINGS, **settings})
    several(g, "TFLite_Detection_PostProcess", inputs, ["float32"] * 4, custom=custom)
    return g


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"background": 0, "max_detections": 120, "nms_iou_threshold": 0.2},
        {"nms_score_threshold": 0.99, "max_detections": 40},
        {"nms_score_threshold": 2.0},
        {"max_classes_per_detection": 3},
        {"use_regular_nms": True, "max_detections": 70},
        {"use_regular_nms": True, "detections_per_class": 2, "background": 0},
    ],
    ids=str,
)
def test_post_processing(quick_backend, dtype, settings):
    g = detector(dtype, **settings)
    oracle, model = LiteRT(g.build()), ef.load(g.build(), quick_backend, cache=False)
    for feeds in fresh_feeds(g, 3):
        expected = oracle.run(feeds)
        *rows, count = expected.values()
        for found in rows:  # LiteRT leaves the rows past the count as they happen to be.
            found[:, int(count[0]) * settings.get("max_classes_per_detection", 1) :] = 0
        assert_all_match(model.run(feeds), expected)


def test_both_kinds_of_suppression_on_every_backend(backend):
    assert_equals_litert(detector("uint8"), backend)
    assert_equals_litert(detector("float32", width=8, use_regular_nms=True), backend)


def test_scores_for_too_few_classes_are_refused():
    g = detector("float32", num_classes=9)
    with pytest.raises(ef.ModelError, match="5 columns for 9 classes"):
        ef.load(g.build(), "reference").run(g.feeds)


def test_non_max_suppression(backend):
    g = GraphBuilder()
    boxes, scores = g.input(g.random((60, 4))), g.input(g.random((60,), low=0, high=1))
    for most, overlap, score, sigma in ((8, 0.3, 0.1, 0), (50, 0.2, 0.6, 0), (30, 0.7, 0.2, 0.5)):
        inputs = [
            boxes,
            scores,
            g.constant(most),
            *(fed(g, x, "float32") for x in (overlap, score)),
        ]
        several(g, "NON_MAX_SUPPRESSION_V4", inputs, ["int32", "int32"])
        inputs.append(g.constant(sigma, "float32"))
        several(g, "NON_MAX_SUPPRESSION_V5", inputs, ["int32", "float32", "int32"])
    assert_equals_litert(g, backend, runs=fresh_feeds(g, 3))
