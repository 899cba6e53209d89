"""MediaPipe's custom operators that crop a feature map around landmarks, and map points back.

A crop is a matrix `(1, 4, 4)` that takes `(x, y, 0, 1)` in the crop to a place in the whole.
"""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.errors import ModelError
from edgefuse.graph import Value, constant
from edgefuse.importers.tflite.registry import FLOAT, operator
from edgefuse.importers.tflite.tracer import Node

_NOTE = "MediaPipe, version 2"


def _crop_size(node: Node) -> tuple[int, int]:
    width, height = (node.integer(f"output_{side}") for side in ("width", "height"))
    if min(width, height) < 1:
        raise ModelError(f"its crop of {width} by {height} is empty")
    return width, height


def _coordinates(points: Value, counts: tuple[int, ...]) -> list[Value]:
    """One vector for each coordinate of `points (1, N, count)`."""
    if points.ndim != 3 or not E.agree(points.shape[0], 1) or points.shape[2] not in counts:
        wanted = " or ".join(f"(1, N, {count})" for count in counts)
        raise ModelError(f"its landmarks {points} must have the shape {wanted}")
    return ops.unstack(ops.squeeze(points, [0]), 1)


def _mapped(matrix: Value, x: Value, y: Value) -> list[Value]:
    if not E.agree(matrix.size, 16):
        raise ModelError(f"its matrix {matrix} must be 4 by 4")
    entries = ops.unstack(ops.reshape(matrix, (16,)), 0)
    return [entries[row] * x + entries[row + 1] * y + entries[row + 3] for row in (0, 4)]


@operator("Landmarks2TransformMatrix", types=FLOAT, note=_NOTE)
def crop_around(node: Node, points: Value) -> Value:
    """The box around some landmarks, turned so that a line between two has a given slope."""
    width, height = _crop_size(node)
    x, y, _ = _coordinates(points, (3,))
    ends = [node.integer(f"{side}_rotation_idx") for side in ("left", "right")]
    subset = node.integers("subset_idxs")
    if not subset or not all(0 <= n < int(x.size) for n in ends + subset):
        raise ModelError(f"its options must choose among its {x.size} landmarks")

    def chosen(values: Value, places: list[int] | int) -> Value:
        return ops.take(values, constant(np.array(places, np.int32)), 0)

    rise, run = (chosen(values, ends[1]) - chosen(values, ends[0]) for values in (y, x))
    tilt = ops.binary("atan2", rise, run) - node.number("target_rotation_radians", 0)
    cos, sin = ops.unary("cos", tilt), ops.unary("sin", tilt)
    x, y = chosen(x, subset), chosen(y, subset)

    # Along each of the box's own axes: where the crop starts, and how far one of its pixels goes.
    starts, steps = [], []
    for along, name, pixels in ((cos * x + sin * y, "x", width), (cos * y - sin * x, "y", height)):
        low, high = (ops.reduce(kind, along, keepdims=False) for kind in ("min", "max"))
        side = (high - low) * node.number(f"scale_{name}")
        starts.append((low + high - side) * 0.5)
        steps.append(side / pixels)
    row, column = (ops.iota((1, 4, 4), axis, I32) for axis in (1, 2))
    matrix = ops.cast(ops.equal(row, column), F32)
    for n, (a, b) in enumerate([(cos, -sin), (sin, cos)]):
        entries = {0: a * steps[0], 1: b * steps[1], 3: a * starts[0] + b * starts[1]}
        for place, entry in entries.items():
            matrix = ops.where(ops.equal(row * 4 + column, n * 4 + place), entry, matrix)
    return matrix


@operator("TransformLandmarks", types=FLOAT, note=_NOTE)
def transform_landmarks(node: Node, points: Value, matrix: Value) -> Value:
    x, y, *depth = _coordinates(points, (2, 3))
    return ops.expand_dims(ops.stack([*_mapped(matrix, x, y), *depth], 1), [0])


@operator("TransformTensorBilinear", types=FLOAT, note=_NOTE)
def crop(node: Node, image: Value, matrix: Value) -> Value:
    """Samples at the centres of the crop's pixels. Past the image's outer centres it is zero."""
    if image.ndim != 4 or not E.agree(image.shape[0], 1):
        raise ModelError(f"its image {image} must have the shape (1, H, W, C)")
    width, height = _crop_size(node)
    centres = (ops.iota((1, height, width, 1), axis, F32) + 0.5 for axis in (2, 1))
    x, y = (place - 0.5 for place in _mapped(matrix, *centres))
    last_row, last_column = (ops.full((), size - 1, F32) for size in image.shape[1:3])
    inside = (x >= 0) & (x <= last_column) & (y >= 0) & (y <= last_row)
    x, y = ops.where(inside, x, 0), ops.where(inside, y, 0)
    left, top = ops.unary("floor", x), ops.unary("floor", y)

    def corner(down: int, right: int) -> Value:
        return ops.gather(
            image,
            (1, height, width, image.shape[3]),
            [ops.cast(top, I32), ops.cast(left, I32)],
            lambda at, n: (at[0], n[0] + down, n[1] + right, at[3]),
        )

    def blend(first: Value, second: Value, share: Value) -> Value:
        return first * (1 - share) + second * share

    upper, lower = (blend(corner(down, 0), corner(down, 1), x - left) for down in (0, 1))
    return ops.where(inside, blend(upper, lower, y - top), 0)
