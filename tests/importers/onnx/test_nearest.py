"""Nearest `Resize`, where the last bit of a coordinate picks the pixel."""

import itertools

import numpy as np
import pytest

from tests.importers.onnx.builder import Graph, check, session
from tests.importers.onnx.test_shapes import assert_stays_symbolic

TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_crop_and_resize"),
)
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
SCALES = 0.3, 1 / 3, 0.6, 0.7, 0.75, 1.2, 1.4, 1.5, 3.0, 10 / 3
WIDTHS = 7, 10, 30, 90, 225


def pixels(width):
    return np.arange(width, dtype=np.float32)


def resized(g, x, transform, rounding, scale=None, size=None):
    extent = ([scale],) if size is None else (np.zeros(0, np.float32), [size])
    modes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    return g.Resize(x, [0.1, 1.0], *extent, extrapolation_value=-1.0, **modes)


def test_a_scale_that_float32_rounds_up(backend):
    g = Graph()
    y = resized(g, g.input(pixels(30)), "asymmetric", "floor", 0.6)
    assert session(g.file(y)).run(None, g.feeds)[0][[9, 15]].tolist() == [14, 24]
    g.check(backend, y, tolerance=0)


@pytest.mark.parametrize(
    ("opset", "transform"), [*((19, name) for name in TRANSFORMS), (11, "tf_half_pixel_for_nn")]
)
def test_every_mode_by_scales_and_by_sizes(opset, transform):
    g, results = Graph(opset), []
    for width in WIDTHS:
        x = g.input(pixels(width))
        for scale, rounding in itertools.product(SCALES, ROUNDINGS):
            results.append(resized(g, x, transform, rounding, scale))
            results.append(resized(g, x, transform, rounding, size=int(width * scale)))
    g.check("reference", *results, tolerance=0)


@pytest.mark.parametrize(("opset", "name"), [(9, "Upsample"), (10, "Resize")])
def test_the_versions_without_modes(opset, name):
    g = Graph(opset)
    scales = [scale for scale in SCALES if scale > 1 or name == "Resize"]
    inputs = [g.input(pixels(width)) for width in WIDTHS]
    results = [g.node(name, x, [scale]) for x, scale in itertools.product(inputs, scales)]
    g.check("reference", *results, tolerance=0)


def test_coordinates_of_a_dynamic_axis(backend):
    g = Graph()
    x = g.input(pixels(30), ["width"])
    modes = zip(TRANSFORMS, itertools.cycle(ROUNDINGS[::-1]), strict=False)
    results = [resized(g, x, *mode, size=18) for mode in modes]
    source = g.file(*results, resized(g, x, "asymmetric", "floor", 0.6))
    feeds = [{x: pixels(width)} for width in (20, 25, 30, 60, 90, 210)]
    check(source, backend, *feeds, tolerance=0)
    if backend == "cpu":
        assert_stays_symbolic(source, feeds[:2], feeds[2:])


def test_the_edge_of_an_interpolated_crop(quick_backend):
    g = Graph()
    crop = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    x = g.input(pixels(30)[None] + 100)
    results = [g.Resize(x, [0, 0.1, 1, 1.0], None, [1, size], **crop) for size in range(8, 14)]
    g.check(quick_backend, *results)
