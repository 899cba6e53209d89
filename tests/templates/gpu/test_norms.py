"""Norms that are folded into the product after them, on a simulated GPU with tensor cores."""

from dataclasses import replace

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.graph import constant
from edgefuse.target import NAMED, gpus
from tests.backends import assert_matches
from tests.gpus import driver_of
from tests.graphs import load_function, noise, run_function
from tests.templates.gpu.cases import normed, weights
from tests.templates.gpu.simulation import simulating, tiling
from tests.templates.gpu.test_devices import through_half_storage

H100 = NAMED["h100"]
WITHOUT_TF32 = replace(H100, matrix_shapes=(gpus.MMA_FLOAT16,))


def kernels_after_checking(function, x, target=H100, precision="fp16"):
    driver_of("opencl")
    with simulating(target):
        model = load_function(function, [x], "opencl", precision=precision)
        (y,) = model.run([x]).values()
    assert_matches(y, *run_function(function, [x], "reference"), 5e-3)
    return [kernel.name for kernel in model.plan.kernels]


@pytest.mark.parametrize("kind", ["direct", "sliced", "staged"])
@pytest.mark.parametrize("target", [H100, WITHOUT_TF32], ids=["tf32", "fma"])
def test_an_input_beyond_half_is_not_rounded_to_one(target, kind):
    with tiling(kind, largest=8):
        names = kernels_after_checking(normed, (noise(19, 136) + 1) * 1e6, target)
    assert names == ["norm_matmul"]


def test_rows_with_a_large_mean_and_rows_of_one_number():
    x = np.round(noise(1, 9, 264) * 8) + 300
    x[0, 3], x[0, 4] = 0, 2
    names = kernels_after_checking(lambda x: normed(through_half_storage(x)), x)
    assert names[-1] == "norm_matmul"


def then_product(change):
    return lambda x: ops.matmul(change(x), weights(x.shape[-1], 16))


def norm(x):
    return ops.normalize(x, [-1], 1e-5)


def by_mean_square(x):
    return (x - ops.mean(x, [-1])) / ops.unary("sqrt", ops.mean(x * x, [-1]))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: ops.unary("tanh", norm(x)),
        lambda x: norm(x) * constant(noise(16, 1)),
        lambda x: norm(x) + constant(noise(16, 16)),
        lambda x: norm(x) + x,
        lambda x: (norm(x) + 1) * ops.mean(x, [-1]),
        lambda x: ops.transpose(norm(x)),
        lambda x: ops.normalize(x, [0], 1e-5),
        by_mean_square,
        ops.softmax,
    ],
)
def test_what_only_resembles_a_norm_keeps_its_kernel(change):
    assert kernels_after_checking(then_product(change), noise(16, 16)) == ["rows", "matmul"]


def test_float32_keeps_the_norm_apart():
    names = kernels_after_checking(then_product(norm), noise(16, 16), precision="fp32")
    assert names == ["rows", "matmul"]
