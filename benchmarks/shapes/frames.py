"""The video frames that the seeded detectors are calibrated on, and then run on."""

import numpy as np

FRAMES = 16
YOLO, SSDLITE = (1, 3, 640, 640), (1, 3, 320, 320)


def frame(number, shape):
    return np.random.default_rng(number % FRAMES).random(shape, np.float32)
