"""Broadcasts, borders and ties, where index arithmetic goes wrong."""

import itertools

import numpy as np
import pytest

from tests.importers.onnx.builder import Graph, integers, normal


def test_broadcast_on_either_side_or_both(backend):
    g = Graph()
    channels, image = g.input(normal(1, 1, 1, 5)), g.input(normal(1, 3, 4, 5))
    rows, columns = g.input(normal(1, 3, 1, 1)), g.input(abs(normal(1, 1, 4, 5)) + 1)
    results = g.Sub(channels, image), g.Sub(image, channels), g.Div(rows, columns)
    g.check(backend, *results, g.Sub(2.0, image), g.Div(g.input(np.float32(3)), columns))


def test_negative_axes(backend):
    g = Graph()
    x = g.input(normal(2, 3, 4))
    g.check(
        backend,
        g.Concat(x, g.Neg(x), axis=-2),
        g.Softmax(x, axis=-3),
        g.ReduceSum(x, [-1, -3]),
        g.Gather(x, [-1, 0], axis=-2),
        g.Slice(x, [-1], [-5], [-1], [-2]),
        g.ArgMax(x, axis=-2),
    )


def test_pad_on_the_batch_and_channel_axes(backend):
    g = Graph()
    x = g.input(normal(1, 3, 4, 4))
    channels = g.Pad(x, [0, 2, 0, 0, 0, 3, 0, 0], 1.5)
    batch = g.Pad(x, [1, 0, 0, -1, 2, 0, 1, 0])
    g.check(backend, g.Conv(channels, normal(4, 8, 3, 3)), g.Conv(batch, normal(2, 3, 1, 1)))


def test_same_padding_with_a_stride_larger_than_the_kernel(backend):
    g = Graph()
    x, results = g.input(normal(1, 3, 7, 7)), []
    for size, side in ((1, "SAME_UPPER"), (2, "SAME_UPPER"), (2, "SAME_LOWER")):
        results.append(g.Conv(x, normal(4, 3, size, size), strides=[3, 3], auto_pad=side))
    g.check(backend, *results, g.MaxPool(x, kernel_shape=[2, 2], strides=[3, 3], auto_pad=side))


@pytest.mark.parametrize("channels", [1, 3, 5, 17])
def test_channel_counts_that_fill_no_vector_and_border_tiles(backend, channels):
    g = Graph()
    x, multiplier = g.input(normal(1, channels, 5, 7)), 2 + (channels > 3)
    dense = g.Conv(x, normal(channels, channels, 3, 3), normal(channels), pads=[1] * 4)
    depthwise = g.Conv(x, normal(channels * multiplier, 1, 3, 3), pads=[1] * 4, group=channels)
    g.check(backend, dense, depthwise)


@pytest.mark.parametrize("counted", [0, 1])
def test_average_pooling_with_ceil_mode(backend, counted):
    g = Graph()
    x, window = g.input(normal(1, 3, 6, 6)), {"kernel_shape": [3, 3], "strides": [2, 2]}
    results = [
        g.AveragePool(x, ceil_mode=1, count_include_pad=counted, pads=[pad] * 4, **window)
        for pad in (0, 1)
    ]
    operands = g.input(integers(np.uint8, 1, 3, 6, 6)), 0.1, np.uint8(3), 0.1137, np.uint8(3)
    rounded = g.microsoft(
        "QLinearAveragePool", *operands, ceil_mode=1, count_include_pad=counted, **window
    )
    g.check(backend, *results, rounded)


@pytest.mark.parametrize("size", [4, 20])
def test_nearest_resize_on_exact_ties(backend, size):
    transforms = (
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
        *("asymmetric", "tf_crop_and_resize"),
    )
    roundings = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    g = Graph()
    x = g.input(np.arange(size, dtype=np.float32))
    results = [
        g.Resize(x, [0.0, 1.0], None, [6], coordinate_transformation_mode=a, nearest_mode=b)
        for a, b in itertools.product(transforms, roundings)
    ]
    g.check(backend, g.Concat(*results, axis=0), tolerance=0)
