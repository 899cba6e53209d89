"""With half storage, what is beyond half's range on the way to an ordinary result stays float32."""

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.graph import constant
from tests.backends import assert_matches
from tests.graphs import noise, run_function

X = noise(4, 96)


def masked_softmax(x):
    scores = ops.matmul(x, constant(noise(96, 8) / 10))
    return ops.softmax(
        scores + np.float32([0, -1e9, -1e9, -1e9])[:, None] * ops.cast(scores < 99, F32)
    )


CASES = {
    "layer norm": lambda x: ops.normalize(x * 300, [1], 1e-5),
    "rms norm": lambda x: ops.normalize(x + 300, [1], 1e-5, center=False),
    "mean of ones": lambda x: ops.mean(ops.broadcast_to(x * 0 + 1, (300, 4, 96))) * x,
    "mask": masked_softmax,
    "accumulator": lambda x: ops.cast(ops.cast(x < 0, I32) * 1_000_000, F32) * 1e-6,
}


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", CASES)
def test_nothing_overflows(name, fuse):
    (actual,) = run_function(CASES[name], [X], "cpu", precision="fp16", fuse=fuse)
    assert_matches(actual, run_function(CASES[name], [X], "reference")[0], 2e-3)


def test_an_intermediate_tensor_is_rounded_to_half():
    def between(x):
        return ops.scan("max", ops.scan("max", x, 0), 1)

    (actual,) = run_function(between, [X], "cpu", precision="fp16")
    (exact,) = run_function(between, [X], "reference")
    np.testing.assert_array_equal(actual, exact.astype(np.float16))
