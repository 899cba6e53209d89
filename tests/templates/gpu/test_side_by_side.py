"""Elementwise kernels that share a launch."""

import numpy as np
import pytest

from edgefuse import operators as ops
from tests.gpus import GPU_BACKENDS, driver_of
from tests.graphs import load_function, noise

pytestmark = pytest.mark.parametrize("backend", GPU_BACKENDS)


def test_unrelated_shapes_share_a_launch_at_every_size(backend):
    def three(x, y, z):
        return x + 1, ops.transpose(y, (1, 0)), z * 2

    def feeds(rows, columns):
        return [noise(rows, 12), noise(5, columns, seed=1), noise(3, seed=2)]

    declared = [("rows", 12), (5, "columns"), (3,)]
    model = load_function(three, feeds(1, 1), driver_of(backend), declared=declared)
    for sizes in [(2, 3), (0, 200), (300, 0), (0, 0), (43, 26)]:
        x, y, z = feeds(*sizes)
        for result, expected in zip(
            model.run([x, y, z]).values(), (x + 1, y.T, z * 2), strict=True
        ):
            np.testing.assert_array_equal(result, expected, strict=True)
    assert len(model.plan.kernels) == 1


def test_a_kernel_that_reads_its_neighbour_waits_for_it(backend):
    def two(x):
        y = x + 1
        return y, ops.transpose(y, (1, 0)) * 2

    x = noise(70, 50)
    model = load_function(two, [x], driver_of(backend))
    np.testing.assert_array_equal(model.run([x])["y1"], (x + 1).T * 2)
    assert len(model.plan.kernels) == 2
