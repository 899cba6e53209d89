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


def continued(past, new, start):
    return ops.continue_tokens(past, new, start, past.shape[2] + new.shape[2])


@pytest.mark.parametrize("size", [3, 32, 37])
def test_a_cache_is_the_past_then_the_new_tokens_then_zeros(size):
    def arrays(cached, tokens):
        start = np.int32([cached, cached // 2]).reshape(2, 1, 1, 1)
        return [noise(2, 3, cached, size), noise(2, 3, tokens, size, seed=1), start]

    declared = [(2, 3, "past", size), (2, 3, "new", size), (2, 1, 1, 1)]
    model = load_function(continued, arrays(1, 1), "cpu", declared=declared)
    for cached, tokens in ((0, 5), (9, 1), (300, 40)):
        past, new, start = arrays(cached, tokens)
        expected = np.zeros((2, 3, cached + tokens, size), np.float32)
        for n, first in enumerate(start.ravel()):
            expected[n, :, : first + tokens] = np.concatenate([past[n, :, :first], new[n]], 1)
        np.testing.assert_array_equal(model.run([past, new, start])["y0"], expected)


@pytest.mark.parametrize("fill", [0.0, -0.0, 2.0])
def test_padding_keeps_the_bits_of_its_value(fill):
    x = noise(3, 32)
    (y,) = run_function(lambda x: ops.pad(x, [(1, 2), (0, 0)], fill), [x], "cpu")
    assert y.tobytes() == np.pad(x, [(1, 2), (0, 0)], constant_values=fill).tobytes()
