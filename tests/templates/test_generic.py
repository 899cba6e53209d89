"""The generic loops at sizes that random graphs do not reach, against NumPy."""

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.graph import constant
from tests.backends import assert_matches
from tests.graphs import groups_for, load_function, noise, run_function


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
@pytest.mark.parametrize("channels", [4, 17, 53])
def test_transposes_in_tiles(channels, dtype):
    model = load_function(lambda x: ops.channels_first(x + 1), [noise(1, dtype=dtype)], "cpu")
    for height, width in ((19, 37), (21, 33), (30, 48)):
        x = noise(2, height, width, channels, dtype=dtype)
        assert_matches(model.run([x])["y0"], (x + dtype(1)).transpose(0, 3, 1, 2))


def test_a_large_channels_first_output_is_turned_apart():
    w = noise(4, 40)

    def product(x):
        return ops.channels_first(ops.matmul(x, constant(w)))

    for side, kernels in ((8, 1), (32, 2)):
        x = noise(1, side, side, 4)
        assert len(groups_for(product, [x])) == kernels
        assert_matches(run_function(product, [x], "cpu")[0], (x @ w).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("shape", [(37, 3), (3, 197), (3, 4096), (3, 70_001)])
def test_short_and_long_rows(shape, kernel_backend):
    def statistics(x):
        return ops.softmax(x), ops.mean(x, [1]), ops.reduce("max", x, [1])

    x = noise(*shape) + 100
    exact = x.astype(np.float64)
    powers = np.exp(exact - exact.max(1, keepdims=True))
    expected = powers / powers.sum(1)[:, None], exact.mean(1)[:, None], exact.max(1)[:, None]
    for actual, wanted in zip(run_function(statistics, [x], kernel_backend), expected, strict=True):
        assert_matches(actual, wanted.astype(np.float32), 1e-5)
