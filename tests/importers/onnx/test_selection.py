"""Operators whose outputs have a size that depends on the data, against ONNX Runtime."""

import numpy as np
import pytest

from edgefuse.compiler.schedule import HostCall
from tests.importers.onnx.builder import Graph, check, integers, normal, standard, traced


def masks(*shape):
    """With no true element, one, a few, half and all."""
    rng = np.random.default_rng(shape)
    one = np.zeros(shape, bool)
    one.flat[-1] = True
    return [one & False, one, *(rng.random(shape) < share for share in (0.01, 0.5, 2))]


def detections(images, classes, count, seed=0):
    """Crowded boxes on a coarse grid, so that scores tie and overlaps meet the threshold."""
    rng = np.random.default_rng([seed, count])
    corners = rng.integers(0, 12, (images, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-2, 7, (images, count, 2))], 2)
    scores = rng.integers(-20, 20, (images, classes, count)) / 16
    return boxes.astype(np.float32), scores.astype(np.float32)


def test_non_zero(backend):
    g = Graph()
    x = g.input(masks(3, 77, 101)[0])
    check(g.file(g.NonZero(x)), backend, *({x: mask} for mask in masks(3, 77, 101)))


def test_non_zero_of_any_shape(quick_backend):
    g = Graph()
    x = g.input(normal(2, 2), ["height", "width"])
    shapes = (5, 9), (40, 33), (1, 1), (0, 4), (7, 64)
    feeds = [{x: np.maximum(normal(*shape), 0)} for shape in shapes]
    check(g.file(g.NonZero(x)), quick_backend, *feeds)


@pytest.mark.parametrize(("axis", "length"), [(0, 5), (1, 70), (1, 40), (None, 350)])
def test_compress(quick_backend, axis, length):
    g = Graph()
    x, keep = g.input(normal(5, 70)), g.input(masks(length)[0])
    y = g.Compress(x, keep, **({} if axis is None else {"axis": axis}))
    check(g.file(y), quick_backend, *({**g.feeds, keep: mask} for mask in masks(length)[:4]))


@pytest.mark.parametrize("in_order", [0, 1])
def test_unique_elements(quick_backend, in_order):
    g = Graph()
    x = g.input(integers(np.int64, 2500, low=-300, high=300))
    source = g.file(*g.Unique(x, sorted=in_order, outputs=4))
    check(source, quick_backend, g.feeds, {x: np.full(2500, 7)})


@pytest.mark.parametrize(("axis", "in_order"), [(0, 1), (1, 0), (-1, 1)])
def test_unique_slices(quick_backend, axis, in_order):
    g = Graph()
    x = np.moveaxis(integers(np.int8, 40, 2, 2, low=-1, high=0), 0, axis).astype(np.float32)
    g.check(quick_backend, *g.Unique(g.input(x), axis=axis, sorted=in_order, outputs=4))


def test_unique_takes_all_nans_for_one_value(quick_backend):
    g = Graph()
    x = g.input(np.array([np.nan, 1, np.nan, -np.inf, 1], np.float32))
    g.check(quick_backend, *g.Unique(x, outputs=4), oracle=standard)


@pytest.mark.parametrize("centers", [0, 1])
def test_suppression_with_options_that_are_inputs(backend, centers):
    g = Graph()
    names = [g.input(x) for x in (*detections(2, 3, 333), [1], np.float32([0]), np.float32([0]))]
    kept = g.NonMaxSuppression(*names, center_point_box=centers)
    options = (40, 0.5, 0), (1 << 62, 0.25, -9), (1, 0, 1), (0, 0.5, 0), (-3, 0.5, 0), (9, 1, 2)
    feeds = []
    for seed, (most, overlap, least) in enumerate(options):
        numbers = np.array([most]), np.float32([overlap]), np.float32([least])
        feeds.append(dict(zip(names, (*detections(2, 3, 333, seed), *numbers), strict=True)))
    check(g.file(kept), backend, *feeds)


def test_suppression_of_any_number_of_boxes(quick_backend):
    g = Graph()
    boxes = g.input(detections(1, 1, 1)[0], ["images", "boxes", 4])
    scores = g.input(detections(1, 1, 1)[1], ["images", "classes", "boxes"])
    shapes = (2, 3, 50), (3, 2, 700), (4, 5, 31), (1, 1, 1)
    feeds = [dict(zip((boxes, scores), detections(*shape), strict=True)) for shape in shapes]
    check(g.file(g.NonMaxSuppression(boxes, scores, [35], [0.4])), quick_backend, *feeds)


def test_suppression_ranks_infinities_and_ties_both_zeros(quick_backend):
    g = Graph()
    boxes = np.float32([[[n, 0, n + 1, 1] for n in range(6)]])
    scores = g.input(np.float32([[[-np.inf, -0.0, 0.0, np.inf, -1e-40, -0.0]]]))
    g.check(quick_backend, g.NonMaxSuppression(boxes, scores, [9], [0.5]))


def test_filters_that_differ_only_in_their_counts_share_kernels(quick_backend):
    g = Graph()
    rows = g.input(normal(30, 2))
    keeps = [g.input(mask) for mask in (masks(30) * 4)]
    y = g.Concat(*(g.Neg(g.Compress(rows, keep, axis=0)) for keep in keeps), axis=0)
    model = check(g.file(y), quick_backend, g.feeds, {**g.feeds, keeps[-1]: masks(30)[1]})
    sources = [kernel.source for kernel in model.plan.kernels if "compact" in kernel.name]
    assert quick_backend == "reference" or len(sources) == 20 > 2 * len(set(sources))


def test_no_selection_is_a_host_step():
    g = Graph()
    boxes, scores = map(g.input, detections(1, 2, 9))
    kept = g.NonMaxSuppression(boxes, scores, [5], [0.5])
    results = (
        g.NonZero(kept),
        g.Unique(kept),
        g.Compress(boxes, g.Less(g.Reshape(scores, [-1]), 0.0)),
    )
    assert not any(isinstance(stage, HostCall) for stage in traced(g.file(*results), g.feeds))
