"""NEON's own forms of 8-bit arithmetic give the reference's bits, at the edges of their ranges."""

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.dtypes import I8, I16, I32, U8, U16
from edgefuse.graph import constant
from edgefuse.options import Options
from edgefuse.program import link
from edgefuse.target import NAMED
from tests.graphs import graph_of, load_function, noise, run_function
from tests.templates.cpu import cases
from tests.templates.cpu.processors import driver_for


def check(cpu, folder, function, arrays):
    model = load_function(function, arrays, driver_for(cpu, folder), threads=1)
    expected = run_function(function, arrays, "reference")
    for actual, wanted in zip(model.run(arrays).values(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def source(cpu, function, arrays):
    return link(compile_graph(graph_of(function, arrays), NAMED[cpu], Options()).codes)


@pytest.mark.parametrize("double", [False, True])
def test_saturating_narrows_clamp_as_the_reference_does(double, tmp_path):
    random = np.random.default_rng(0)
    multiplier = random.integers(1 << 30, (1 << 31) - 70_000, 23).astype(np.int32)
    multiplier[::2] = 1 << 30
    shift = random.integers(32 - double, 36, 23).astype(np.int32)
    edges = [sign * (n << bits) for sign in (1, -1) for n in (3, 4, 5) for bits in range(6, 29)]
    totals = np.array([*range(-1200, 1200), *edges, -(1 << 31), (1 << 31) - 1], np.int32)
    clamps = [
        (I8, -128, -128, 127), (I8, -128, -128, 90), (I8, 5, -128, 127), (I8, -20, -20, 127),
        (I8, 127, -100, 127), (U8, 0, 3, 255), (U8, 131, 0, 255), (U8, 255, 0, 200),
        (I16, 0, -32768, 32767), (I16, -7, -7, 300), (I16, 9, -32768, 32767), (U16, 0, 0, 65535),
    ]  # fmt: skip

    def function(x):
        scaled = ops.rescale(x, multiplier, shift, double=double)
        halved = ops.rescale(x, multiplier, np.int32(31), double=double)
        results = [ops.cast(ops.clip(scaled + zero, *limits), to) for to, zero, *limits in clamps]
        return [*results, ops.saturate(halved - 3, I8), ops.saturate(x + 100, I8)]

    arrays = [np.repeat(totals[:, None], 23, 1)]
    assert "sqxtun" in source("cortex-a76", function, arrays)
    check("cortex-a76", tmp_path, function, arrays)


@pytest.mark.parametrize("double", [False, True])
def test_the_last_of_a_shift_is_taken_in_16_bits_where_the_channels_allow(double, tmp_path):
    random = np.random.default_rng(0)
    multiplier = random.integers(1 << 30, 1 << 31, 13).astype(np.int32)
    multiplier[::2] = 1 << 30
    spans = [(32, 38), (32, 39), (35, 41), (35, 42), (48, 54), (49, 55)]
    shifts = [np.resize(np.arange(low, high + 1, dtype=np.int32), 13) for low, high in spans]
    steps = np.array([0, 1, 2, 3, 255, 257, 509, 510, 511, 512, 513, 1023])
    edges = [(sign * steps << n) + off for sign in (1, -1) for n in range(25) for off in (-1, 0, 1)]
    totals = np.clip(edges, -(1 << 31), (1 << 31) - 1).astype(np.int32)

    def function(x):
        scaled = [ops.rescale(x, multiplier, shift, double=double) for shift in shifts]
        return [ops.saturate(y + zero, I8) for y in scaled for zero in (-128, 127)]

    arrays = [np.repeat(totals.reshape(-1, 1), 13, 1)]
    assert "srshl.v8i16" in source("cortex-a53", function, arrays)
    check("cortex-a53", tmp_path, function, arrays)


def test_a_sum_of_two_bytes_is_exact_for_every_pair(tmp_path):
    random = np.random.default_rng(0)
    multipliers = random.integers(1 << 30, 1 << 31, (12, 2)).tolist()
    multipliers[0] = [1 << 30, 1 << 30]  # These give ties, which go away from zero.

    shifts = [51, 50, 50, 50, 50, 49, 49, 48, 47, 45, 52, 40]

    def function(x, y):
        def total(n, shift, first, second):
            a = ops.rescale(ops.cast(x, I32) - 9 * n << 20, 1 << 30, 31, double=True)
            b = ops.rescale(ops.cast(y, I32) - 131 << 20, first, 32 + n % 2, double=True)
            scaled = ops.rescale(a - b if n % 3 else a + b, second, shift, double=True)
            return ops.saturate(scaled + (-128 if n % 4 == 1 else 7), I8)

        return [total(n, shift, *multipliers[n]) for n, shift in enumerate(shifts)]

    x, y = np.meshgrid(np.arange(-128, 128, dtype=np.int8), np.arange(256, dtype=np.uint8))
    assert "sqrdmulh" not in source("cortex-a76", lambda *pair: function(*pair)[:5], [x, y])
    assert "sqrdmulh" in source("cortex-a76", lambda *pair: function(*pair)[-1], [x, y])
    check("cortex-a76", tmp_path, function, [x, y])


@pytest.mark.parametrize("lowest", [1, 2, 24])
def test_two_products_are_added_in_16_bits_only_where_they_fit(lowest, tmp_path):
    w = np.full((24, 9), -127, np.int8)
    w[: 2 * lowest : 2 if lowest < 24 else 1] = -128  # Terms 0 and 2 share a lane.

    def function(x):
        return [ops.matmul(x, constant(w))]

    arrays = [np.full((5, 24), -128, np.int8)]
    assert ("add <8 x i16>" in source("cortex-a53", function, arrays)) == (lowest == 1)
    check("cortex-a53", tmp_path, function, arrays)


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76"])
def test_depthwise_weights_may_need_several_bytes(cpu, tmp_path):
    def depthwise(x, size, w_zero, **options):
        w = noise(27, *size, 1, dtype=np.uint8) // 2
        w[8:11], w[20] = 255, 0
        return ops.conv(x, constant(w), groups=27, x_zero=9, w_zero=w_zero, **options)

    def function(x):
        return [
            depthwise(x, (3, 3), 0, padding="same"),
            depthwise(x, (2, 5), 128, stride=(1, 2)),
            depthwise(x, (9, 7), 255, padding="same"),
        ]

    x = cases.image(9, 11, 27, U8)
    x[:, :3] = 0  # As signed bytes, these are -128.
    check(cpu, tmp_path, function, [x])


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76"])
def test_a_chain_of_bytes_takes_any_size(cpu, tmp_path):
    def function(x):
        return [ops.pool("max", cases.quantized_block(x, 28, 12), (2, 2))]

    declared = [(1, "height", "width", 6)]
    model = load_function(
        function, [cases.image(1, 1, 6, I8)], driver_for(cpu, tmp_path), declared=declared
    )
    for size in (2, 3), (7, 19):
        x = cases.image(*size, 6, I8)
        np.testing.assert_array_equal(
            model.run([x])["y0"], run_function(function, [x], "reference")[0]
        )


@pytest.mark.parametrize("cpu", ["cortex-a53", "neoverse-v1"])
def test_whole_vectors_of_signed_bytes_are_read_where_they_are(cpu, tmp_path):
    def function(x):
        return [cases.quantized(x, 13, 1), cases.quantized_block(x, 24, 8)]

    arrays = [cases.image(3, 9, 32, I8)]
    assert "%rows" not in source(cpu, function, arrays)
    assert "%rows" in source(cpu, function, [cases.image(3, 9, 28, I8)])
    check(cpu, tmp_path, function, arrays)
