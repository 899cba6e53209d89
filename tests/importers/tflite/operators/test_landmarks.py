"""MediaPipe's crops around landmarks. LiteRT lacks them, so geometry gives the expected values."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import edgefuse as ef
from tests.backends import assert_matches
from tests.importers.tflite.builder import GraphBuilder
from tests.importers.tflite.cases import fed, several

WIDTH, HEIGHT = 8, 6
SIZE = {"output_width": WIDTH, "output_height": HEIGHT}
BOX = {
    **SIZE,
    "left_rotation_idx": 0,
    "right_rotation_idx": 1,
    "subset_idxs": [0, 1, 2, 3, 4],
    "scale_x": 1.5,
    "scale_y": 2.0,
}


def node(g, operator, inputs, options=None):
    custom = flexbuffers.Dumps(options) if options else None
    return several(g, operator, inputs, ["float32"], custom=custom)[0]


def run(g, backend):
    return list(ef.load(g.build(), backend).run(g.feeds).values())


def as_points(places, *depth):
    """Complex numbers as `(1, N, 2)`, or `(1, N, 3)` with a depth."""
    return np.stack([places.real, places.imag, *depth], -1)[None].astype(np.float32)


@pytest.mark.parametrize(("tilt", "target"), [(0.4, 0.0), (-2.5, 0.7)])
@pytest.mark.parametrize("dimensions", [2, 3])
def test_the_corners_of_a_crop_map_to_the_enlarged_box(backend, tilt, target, dimensions):
    def placed(upright):
        return upright * np.exp(1j * tilt) + (20 + 30j)

    # A box of 10 by 4, with two points inside that give the slope, and one left out of it.
    upright = np.array([0, np.exp(1j * target), -5 - 2j, 5 + 1j, 3 + 2j, 40 + 40j])
    corners = np.array([0, WIDTH, HEIGHT * 1j, WIDTH + HEIGHT * 1j])
    depth = [np.arange(4.0)][: dimensions - 2]
    g = GraphBuilder()
    landmarks = g.input(as_points(placed(upright), np.arange(6.0)))
    options = {**BOX, "target_rotation_radians": target}
    matrix = node(g, "Landmarks2TransformMatrix", [landmarks], options)
    node(g, "TransformLandmarks", [g.input(as_points(corners, *depth)), matrix])
    found, mapped = run(g, backend)
    np.testing.assert_array_equal(found[0, 2:], np.eye(4)[2:])
    enlarged = np.array([-7.5 - 4j, 7.5 - 4j, -7.5 + 4j, 7.5 + 4j])
    assert_matches(mapped, as_points(placed(enlarged), *depth))


@pytest.mark.parametrize(
    "rows", [[[1, 0, 0, 1], [0, 1, 0, 0]], [[1.31, -0.62, 9, 0.4], [0.43, 1.17, 9, -1.7]]]
)
def test_a_crop_interpolates_inside_the_image_and_is_zero_outside(backend, rows):
    def surface(x, y):  # Bilinear, so that interpolation is exact.
        return np.stack([x + 1, y + 1, x * y], -1)[None].astype(np.float32)

    matrix = np.concatenate([rows, np.eye(4)[2:]])
    g = GraphBuilder()
    image = g.input(surface(*np.meshgrid(np.arange(9), np.arange(6))))
    node(g, "TransformTensorBilinear", [image, fed(g, matrix[None], "float32")], SIZE)
    across, down = np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5)
    x, y = (a * across + b * down + shift - 0.5 for a, b, _, shift in rows)
    inside = (x >= 0) & (x <= 8) & (y >= 0) & (y <= 5)
    assert_matches(run(g, backend)[0], surface(x, y) * inside[..., None])


@pytest.mark.parametrize(
    ("operator", "shapes", "options", "cause"),
    [
        ("Landmarks2TransformMatrix", [(1, 4, 3)], BOX, "among its 4 landmarks"),
        ("Landmarks2TransformMatrix", [(1, 1, 1, 18)], BOX, r"shape \(1, N, 3\)"),
        ("Landmarks2TransformMatrix", [(1, 6, 3)], SIZE, "left_rotation_idx"),
        ("TransformLandmarks", [(1, 6, 2), (1, 3, 3)], None, "4 by 4"),
        ("TransformTensorBilinear", [(2, 4, 4, 1), (1, 4, 4)], SIZE, r"\(1, H, W, C\)"),
        ("TransformTensorBilinear", [(1, 4, 4, 1)] * 2, {**SIZE, "output_width": 0}, "empty"),
    ],
)
def test_a_node_that_does_not_fit_is_refused(operator, shapes, options, cause):
    g = GraphBuilder()
    node(g, operator, [g.input(g.random(shape)) for shape in shapes], options)
    with pytest.raises(ef.ModelError, match=cause):
        run(g, "reference")
