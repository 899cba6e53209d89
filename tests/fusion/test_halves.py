"""With half storage, what is beyond half's range on the way to an ordinary result stays float32."""

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.graph import constant
from edgefuse.operators import selection
from tests.backends import assert_matches
from tests.graphs import noise, run_function

X = noise(4, 96)


def masked_softmax(x):
    scores = ops.matmul(x, constant(noise(96, 8) / 10))
    return ops.softmax(
        scores + np.float32([0, -1e9, -1e9, -1e9])[:, None] * ops.cast(scores < 99, F32)
    )


def product(x, seed=0):
    return ops.matmul(x, constant(noise(96, 96, seed=seed) / 10))


def square(x, seed):
    y = product(x, seed) * 300
    return y * y


CASES = {
    "layer norm": lambda x: ops.normalize(x * 300, [1], 1e-5),
    "rms norm": lambda x: ops.normalize(x + 300, [1], 1e-5, center=False),
    "mean of ones": lambda x: ops.mean(ops.broadcast_to(x * 0 + 1, (300, 4, 96))) * x,
    "mask": masked_softmax,
    "sum of squares": lambda x: ops.unary("sqrt", square(x, 0) + square(x, 1)),
    "quotient": lambda x: 576 / (ops.relu(product(x) * 0) + 1e-8) * 1e-10,
    "accumulator": lambda x: ops.cast(ops.cast(x < 0, I32) * 1_000_000, F32) * 1e-6,
}


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", CASES)
def test_nothing_overflows(name, fuse):
    (actual,) = run_function(CASES[name], [X], "cpu", precision="fp16", fuse=fuse)
    assert_matches(actual, run_function(CASES[name], [X], "reference")[0], 2e-3)


@pytest.mark.parametrize(
    ("fill", "fuse"), [(-1e9, True), (np.finfo(np.float32).min, False), (-np.inf, True)]
)
def test_a_mask_that_is_an_input(backend, fill, fuse):
    def attention(x, mask):
        scores = ops.matmul(x, ops.transpose(x)) / 100 + ops.scan("min", mask, 1) * 0.5
        return ops.matmul(ops.softmax(scores), x)

    mask = np.triu(np.full((4, 4), fill, np.float32), 1)
    mask[2] = fill
    (actual,) = run_function(attention, [X, mask], backend, precision="fp16", fuse=fuse)
    (expected,) = run_function(attention, [X, mask], "reference")
    assert np.isfinite(expected).all() == np.isfinite(fill)
    assert_matches(actual, expected, 2e-3)


ORDINARY = {
    "product": product,
    "bounded function": lambda x: ops.unary("tanh", x),
    "norm": lambda x: ops.normalize(x + product(x), [1], 1e-5),
    "softmax": ops.softmax,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_a_tensor_of_ordinary_size_is_rounded_to_half(name):
    def between(x):
        return ops.scan("max", ops.scan("max", ORDINARY[name](x), 0), 1)

    (actual,) = run_function(between, [X], "cpu", precision="fp16")
    np.testing.assert_array_equal(actual, actual.astype(np.float16))
    assert_matches(actual, run_function(between, [X], "reference")[0], 2e-3)


def test_boxes_reach_suppression_unrounded():
    def kept(x):
        corners = ops.reshape(x, (1, -1, 2)) + 20_000
        boxes, scores = ops.concat([corners, corners + 1], 2), ops.reshape(x, (1, 2, -1))
        return selection.suppress(boxes, scores, constant(0.3, F32), 50)

    (actual,) = run_function(kept, [X], "cpu", precision="fp16", fuse=False)
    assert_matches(actual, run_function(kept, [X], "reference")[0])
