"""The GPU templates on the devices at hand, against the reference backend."""

from functools import partial

import numpy as np
import pytest

from edgefuse import operators as ops
from tests.backends import assert_matches
from tests.gpus import GPU_BACKENDS, driver_of
from tests.graphs import load_function, noise, run_function
from tests.templates.gpu import cases
from tests.templates.gpu.simulation import tiling

TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3}


@pytest.fixture(params=GPU_BACKENDS)
def gpu(request):
    """A backend that has a real GPU, or lavapipe. Simulated GPUs stand in for the others."""
    if driver_of(request.param).kind != "gpu" and request.param != "vulkan":
        pytest.skip(f"{request.param} has no GPU here")
    return request.param


def check(function, arrays, backend, precision="fp32", **options):
    results = run_function(function, arrays, backend, precision=precision, **options)
    for result, expected in zip(results, run_function(function, arrays, "reference"), strict=True):
        assert_matches(result, expected, TOLERANCE[precision])


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", cases.CASES)
def test_every_kind_of_tile(gpu, name, precision):
    for kind in [
        "best",
        *["direct", "sliced", "staged"] * (name not in cases.OTHERS),
        *["uneven"] * (name in cases.PRODUCTS),
    ]:
        with tiling(kind, seed=len(name)):
            check(*cases.CASES[name], gpu, precision)


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", cases.PRODUCTS)
def test_a_tile_reads_weights_that_are_packed_for_another(gpu, name, precision):
    for kind, packed_for in (
        ("direct", "sliced"),
        ("sliced", "staged"),
        ("staged", "sliced"),
        ("uneven", "direct"),
        ("staged", "uneven"),
    ):
        with tiling(kind, seed=len(name), packed_for=packed_for):
            check(*cases.CASES[name], gpu, precision)


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", cases.RESIZED)
def test_one_program_takes_every_size(gpu, name, precision):
    case = cases.RESIZED[name]
    inputs = [case.feeds(sizes) for sizes in (*case.small, *case.large)]
    load = partial(load_function, case.function, inputs[0], declared=case.shapes)
    answers = [*map(load("reference").run, inputs)]
    for kind in ["best", *["direct", "sliced", "staged"] * (name in cases.RESIZED_PRODUCTS)]:
        with tiling(kind, seed=len(name)):
            model = load(gpu, precision=precision)
            results = [*map(model.run, inputs)]  # The first run compiles.
        for result, expected in zip(results, answers, strict=True):
            assert_matches(result["y0"], expected["y0"], TOLERANCE[precision])


@pytest.mark.parametrize("length", [3, 10, 21, 64, 81])
def test_many_short_rows(gpu, length):
    def function(x):
        return ops.softmax(x), ops.normalize(x + 1, [-1], 1e-2)

    check(function, [noise(70_001, length)], gpu)


def test_fast_math_stays_near_float32(gpu):
    function, arrays = cases.CASES["residual"]
    (result,) = run_function(function, arrays, gpu, fast_math=True)
    assert_matches(result, *run_function(function, arrays, "reference"), 2e-3)


def through_half_storage(x):
    """`x` again, as the stored result of a kernel."""
    return ops.pool("max", x, [1])


def saturating(x):
    x = through_half_storage(x)
    return ops.gelu(x), ops.unary("tanh", x), ops.unary("sigmoid", x), ops.softplus(x)


HALF_FAULTS = {
    "norm near 300": (
        lambda x: ops.normalize(through_half_storage(x), [-1], 1e-5),
        [np.round(noise(1, 3, 768) * 8) + 300],
    ),
    "mean of many": (
        lambda x: ops.mean(through_half_storage(x)),
        [np.ones((1, 25_000, 4), np.float32)],
    ),
    "sum read again": (
        lambda x: through_half_storage(ops.reduce("add", x, [1]) / 1e5),
        [np.ones((2, 100_000, 2), np.float32)],
    ),
    "saturation": (
        lambda x: (*saturating(x), ops.softmax(through_half_storage(x))),
        [np.array([[[-1e4, -100, 100, 1e4]] * 2], np.float32)],
    ),
    "attention mask": cases.CASES["self-attention"],
    "border tiles": cases.CASES["residual"],
    "large inputs": (
        lambda x: ops.matmul(x, cases.weights(32, 16) * 1e-6),
        [noise(8, 32) * 1e6],
    ),
}


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("name", HALF_FAULTS)
def test_half_precision_does_not_overflow(backend, name):
    driver_of(backend)
    check(*HALF_FAULTS[name], backend, "fp16")
