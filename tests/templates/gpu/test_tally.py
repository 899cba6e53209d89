"""Global pools that run in the kernel of the depthwise layer before them, on simulated GPUs."""

import pytest

from edgefuse import operators as ops
from edgefuse.target import NAMED
from tests.backends import assert_matches
from tests.gpus import driver_of
from tests.graphs import load_function, noise, run_function
from tests.templates.gpu import cases
from tests.templates.gpu.simulation import simulating


def kernels_after_checking(function, arrays, target="h100", **options):
    driver_of("opencl")
    with simulating(NAMED[target]):
        model = load_function(function, arrays, "opencl", **options)
        (y,) = model.run(arrays).values()
    tolerance = 5e-3 if "precision" in options else 1e-4
    assert_matches(y, *run_function(function, arrays, "reference"), tolerance)
    return [kernel.name for kernel in model.plan.kernels]


@pytest.mark.parametrize("target", ["h100", "mali-g610"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("excited", ["depthwise_rows", "conv", "map"]),
        ("excited with a stride", ["depthwise_rows", "conv", "map"]),
        ("pooled bytes", ["depthwise_rows"]),
        ("peak and sum", ["pool_rows"]),
    ],
)
def test_a_pool_needs_no_launch(name, expected, target):
    assert kernels_after_checking(*cases.CASES[name], target) == expected


def test_halves_and_a_batch_that_varies():
    x, options = noise(3, 7, 7, 24), {"precision": "fp16", "declared": [("n", 7, 7, 24)]}
    assert "depthwise_rows" in kernels_after_checking(cases.excited, [x], **options)


def then(reduction):
    return lambda x: reduction(cases.layer(x, 8, 3, groups=8))


@pytest.mark.parametrize(
    "reduction",
    [
        lambda y: ops.mean(y, [1]),
        lambda y: ops.mean(y, [0, 1, 2]),
        lambda y: ops.mean(y, [1, 3]),
        lambda y: ops.mean(ops.reshape(y, (2, 8, 64)), [2]),
        lambda y: ops.mean(ops.narrow(y, 1, 1, 6), [1, 2]),
        lambda y: ops.normalize(y, [1, 2], 1e-5),
    ],
)
def test_other_reductions_keep_their_kernel(reduction):
    assert kernels_after_checking(then(reduction), [noise(2, 8, 8, 8)]) == ["depthwise", "rows"]


def test_a_large_image_keeps_the_whole_device():
    assert kernels_after_checking(cases.excited, [noise(1, 64, 64, 8)])[0] == "depthwise"
