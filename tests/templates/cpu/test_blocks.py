"""Products with block-quantized weights, on every kind of processor and for any number of rows."""

import ml_dtypes  # noqa: F401 (it gives NumPy the name "bfloat16")
import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.graph import constant
from edgefuse.options import Options
from edgefuse.target import NAMED
from tests.backends import assert_matches
from tests.graphs import graph_of, load_function, noise, run_function
from tests.templates.cpu.processors import ARM, X86, driver_for


def weights(columns, depth, bits=4, block=32, zeros=None, scales=np.float32, seed=0):
    shape = columns, -(-depth // block)
    codes = noise(columns, shape[1] * block * bits // 8, dtype=np.uint8, seed=seed)
    points = {
        None: np.full(shape, 1 << (bits - 1), np.uint8),
        "codes": noise(*shape, dtype=np.uint8) >> (8 - bits),
        "floats": abs(noise(*shape)),
    }[zeros]
    factors = (noise(*shape, seed=seed) / depth).astype(scales).astype(np.float32)
    return ops.BlockWeights(constant(codes), constant(factors), constant(points), bits, block)


def product(x, columns, rounds=True, **form):
    return ops.block_matmul(x, weights(columns, x.shape[-1], **form), rounds_input=rounds)


def gated(x, columns, **form):
    gate, up = product(x, columns, **form), product(x, columns, seed=1, **form | {"zeros": None})
    return gate * ops.unary("sigmoid", gate) * up


def check(model, function, arrays):
    expected = run_function(function, arrays, "reference")
    for actual, wanted in zip(model.run(arrays).values(), expected, strict=True):
        assert_matches(actual, wanted)


@pytest.mark.parametrize("cpu", [*X86, *ARM])
def test_every_form_matches_the_reference(cpu, tmp_path):
    def function(x, row, small):
        return (
            gated(x, 37, zeros="codes", scales=np.float16),
            product(row, 33, bits=8, block=64, scales="bfloat16"),
            product(row, 5, bits=8, block=16, zeros="codes"),
            product(row, 16, bits=2, block=16),
            product(row, 16, bits=2, block=96, zeros="codes"),
            product(small, 9, rounds=False, block=128),
        )

    arrays = [noise(9, 90), noise(1, 192), noise(3, 128, dtype=np.int8)]
    arrays[0][1, :32], arrays[2][0] = 0, -128
    model = load_function(function, arrays, driver_for(cpu, tmp_path), threads=1)
    check(model, function, arrays)
    assert [kernel.name for kernel in model.plan.kernels] == ["block_matmul"] * 6


@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4", "cortex-a76"])
def test_float_forms_match_the_reference(cpu, tmp_path):
    def function(x, row):
        return (
            gated(x, 21, rounds=False, zeros="floats"),
            product(row, 33, rounds=False, bits=8, block=16, zeros="codes"),
            product(row, 8, rounds=False, bits=2, block=48),
        )

    arrays = [noise(19, 64), noise(1, 96)]
    check(load_function(function, arrays, driver_for(cpu, tmp_path), threads=1), function, arrays)


@pytest.mark.parametrize("cpu", ["x86-64-v3", "cortex-a53"])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_saturate(cpu, bits, tmp_path):
    def function(x):
        codes, ones = np.full((4, 8 * bits), 255, np.uint8), np.ones((4, 1), np.float32)
        parts = map(constant, (codes, ones, np.zeros((4, 1), np.uint8)))
        return ops.block_matmul(x, ops.BlockWeights(*parts, bits, 64))

    arrays = [np.full((1, 64), -128, np.int8)]
    (y,) = load_function(function, arrays, driver_for(cpu, tmp_path)).run(arrays).values()
    np.testing.assert_array_equal(y, np.full((1, 4), -128 * 64 * (2**bits - 1)))


@pytest.mark.parametrize("rounds", [False, True])
def test_one_program_serves_any_number_of_rows(rounds):
    def function(x):
        return [product(x, 520, rounds=rounds) + 1]

    model = load_function(function, [noise(1, 256)], "cpu", declared=[("rows", 256)], threads=3)
    for rows in (0, 1, 2, 5, 6, 7, 23, 73, 700):
        check(model, function, [noise(rows, 256)])
    (held,) = [x.nbytes for x in model.plan.tensors if x.role == "constant"]
    assert held < 0.7 * 520 * 256


def test_three_products_of_one_input_are_one():
    def function(x):
        q, k, v = (product(x, n, seed=n, zeros=z) for n, z in ((32, None), (8, "codes"), (9, None)))
        return [ops.concat([v, k * 2, q], 1)]

    arrays = [noise(3, 64)]
    model = load_function(function, arrays, "cpu")
    check(model, function, arrays)
    assert [kernel.name for kernel in model.plan.kernels].count("block_matmul") == 1


def test_a_block_that_is_not_finite_spoils_only_its_row():
    x = noise(3, 64)
    x[0, 3], x[1, 40], x[2, :32] = np.nan, np.inf, 1e-38
    (y,) = run_function(lambda x: product(x, 8), [x], "cpu")
    assert not np.isfinite(y[:2]).any()
    assert_matches(y[2:], run_function(lambda x: product(x, 8), [x[2:]], "reference")[0])


@pytest.mark.parametrize(("scales", "nbytes"), [("float32", 4), ("float16", 2), ("bfloat16", 2)])
def test_scales_take_the_fewest_bytes_that_are_exact(scales, nbytes):
    graph = graph_of(lambda x: product(x, 64, scales=scales), [noise(1, 128)])
    (held,) = compile_graph(graph, NAMED["cortex-a76"], Options()).constants.values()
    assert held.nbytes == 64 * 4 * (16 + nbytes)
