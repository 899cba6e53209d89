"""Decoding boxes without float64."""

import numpy as np

from edgefuse.importers.tflite.anchors import decode
from tests.graphs import noise, run_function

SCALES = (10.0, 10.0, 5.0, 5.0)


def test_boxes_are_rounded_as_in_float64(backend):
    encodings, anchors = noise(3000, 4) * 4, abs(noise(3000, 4, seed=1))
    encodings[:500] = np.rint(encodings[:500])  # Exact quotients, which lead to exact ties.
    encodings[-3:, 2:] = [[500, -600], [np.inf, -np.inf], [np.nan, 400]]
    with np.errstate(all="ignore"):
        steps = encodings / np.array(SCALES)
        centers = (steps[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
        halves = (0.5 * np.exp(steps[:, 2:]) * anchors[:, 2:]).astype(np.float32)
    (boxes,) = run_function(lambda x, y: decode(x, y, SCALES), [encodings, anchors], backend)
    np.testing.assert_array_equal(boxes, np.concatenate([centers - halves, centers + halves], 1))
