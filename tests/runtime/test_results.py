"""Large results of sizes that vary use memory again, and never while the caller can see it."""

import tracemalloc

import numpy as np
import pytest

from edgefuse import operators as ops
from tests.graphs import load_function, noise

ROWS, WIDTH = 200, 256


@pytest.fixture
def grow():
    def longer(x):
        return ops.concat([x + 1, ops.full((1, WIDTH), 0, x.dtype)], 0)

    model = load_function(longer, [noise(1, WIDTH)], "cpu", declared=[("rows", WIDTH)])
    return lambda x: model.run([x])["y0"]


def test_a_result_that_is_passed_back_alternates_between_two_blocks(grow):
    x, addresses = np.zeros((ROWS, WIDTH), np.float32), []
    for _ in range(8):
        x = grow(x)
        addresses.append(x.ctypes.data)
    assert addresses == addresses[:2] * 4
    np.testing.assert_array_equal(x[:, 0], [8] * ROWS + list(range(7, -1, -1)))


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y[3:].T[5], memoryview, np.from_dlpack])
def test_no_run_overwrites_what_the_caller_can_still_see(grow, keep):
    kept = [keep(grow(np.full((ROWS, WIDTH), n, np.float32))) for n in range(5)]
    assert [np.asarray(y).flat[0] for y in kept] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("rows", [1, ROWS])
def test_a_much_smaller_result_frees_the_block(grow, rows):
    large, small = noise(20 * ROWS, WIDTH), noise(rows, WIDTH)
    grow(small)
    tracemalloc.start()
    try:
        grow(large)
        grow(small)
        assert tracemalloc.get_traced_memory()[0] < large.nbytes / 4
    finally:
        tracemalloc.stop()
