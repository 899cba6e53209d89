"""What only Mali's and Adreno's kernels do, run on the OpenCL device at hand."""

from dataclasses import replace

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.dtypes import I8, I16, I32, U8
from edgefuse.graph import constant
from edgefuse.program import link
from edgefuse.target import NAMED
from tests import gpus
from tests.backends import assert_matches
from tests.graphs import load_function, noise, run_function
from tests.templates.gpu import cases
from tests.templates.gpu.simulation import simulating, tiling, with_free_launches
from tests.templates.gpu.test_simulated import program_of

MALI, ADRENO = (with_free_launches(NAMED[name]) for name in ("mali-g610", "adreno-6xx"))
HALVES = {"precision": "fp16", "fast_math": True}


def check(target, function, arrays, tolerance=1e-4, **options):
    """Gives the source that ran."""
    gpus.driver_of("opencl")
    with simulating(target):
        results = run_function(function, arrays, "opencl", **options)
    for result, expected in zip(results, run_function(function, arrays, "reference"), strict=True):
        assert_matches(result, expected, tolerance)
    return link(program_of((function, arrays), target, **options).codes)


def around_steps(multipliers, shifts, reach):
    """For each channel, the sums on both sides of each step of the result, and the extremes."""
    steps = np.linspace(-reach, reach, 2 * min(reach, 300) + 1).round()[:, None, None] + 0.5
    sums = np.floor(steps * 2.0**shifts / multipliers) + np.arange(-2, 4)[:, None]
    powers = 2.0 ** np.arange(32)[:, None] + 0 * shifts
    rows = [sums.reshape(-1, len(shifts)), powers, -powers, 0 * powers]
    return np.clip(np.concatenate(rows), I32.lowest, I32.highest).astype(np.int32)


@pytest.mark.parametrize(
    ("dtype", "zero", "least", "most", "word"),
    [
        (I8, -128, 32, 44, "rint"),
        (U8, 77, 31, 44, "rint"),
        (I16, 0, 32, 36, "rint"),
        (I8, 5, 32, 62, "mul_hi"),
    ],
)
def test_requantizing_in_32_bits_is_exact(dtype, zero, least, most, word):
    shifts = np.linspace(least, most, 64).round().astype(np.int32)
    multipliers = np.random.default_rng(most).integers(1 << 30, 1 << 31, 64).astype(np.int32)
    multipliers[::5], multipliers[1::9], multipliers[-1] = 1 << 30, 3 << 29, I32.highest

    def function(x):
        kinds = (True, False) if least > 31 else (True,)
        scaled = [ops.rescale(x, multipliers, shifts, double=double) for double in kinds]
        return [ops.saturate(y + zero, dtype) for y in scaled] + scaled * (word == "mul_hi")

    source = check(MALI, function, [around_steps(multipliers, shifts, 1 << dtype.bits)])
    assert word in source
    assert "(long)" not in source


def test_a_quantized_sum_needs_no_long_product():
    def function(x):
        moved = ops.cast(x, I32) - 100 << 20
        scales = [(1_234_567_891, 31), (2_147_483_647, 33), (3 << 29, 45)]
        return [ops.rescale(moved, *scale, double=d) for scale in scales for d in (True, False)]

    source = check(MALI, function, [np.arange(-128, 128).astype(np.int8)])
    assert "mul_hi" not in source
    assert "(long)" not in source


def byte_layers(dtype, weights, w_zero):
    """A first layer, a dense one with a stride, and depthwise ones of two sizes."""
    options = {"dtype": weights, "x_zero": 9, "w_zero": w_zero}

    def function(image, x):
        return (
            cases.conv(image, 16, 3, stride=[2, 2], **options),
            cases.conv(x, 16, 3, stride=[2, 1], **options),
            cases.conv(x, 16, 3, groups=16, **options),
            cases.conv(x, 16, 5, groups=16, stride=[2, 2], **options),
        )

    return function, [noise(1, 41, 39, 3, dtype=dtype), noise(2, 9, 7, 16, dtype=dtype)]


@pytest.mark.parametrize(
    ("target", "dtype", "weights", "w_zero", "dots"),
    [
        (MALI, np.uint8, np.uint8, 0, {"u8u8", "s8s8"}),
        (ADRENO, np.int8, np.uint8, 201, {"u8s8"}),
    ],
)
def test_bytes_use_the_dots_that_the_gpu_has(target, dtype, weights, w_zero, dots):
    source = check(target, *byte_layers(dtype, weights, w_zero))
    assert {kind for kind in ("s8s8", "u8s8", "u8u8") if f"dot_{kind}" in source} == dots
    assert "// border" in source


def windows(x):
    return (
        cases.layer(x, 16, 3, dilation=[2, 1]),
        cases.layer(x, 40, 3, groups=40, dilation=[2, 2]),
        ops.pool("max", x, [3, 2], stride=[2, 1], padding=[(2, 1), (1, 1)]),
    )


def test_loops_step_their_pointers_and_no_load_is_tested():
    source = check(MALI, windows, [noise(2, 9, 7, 40)])
    convolution = source.partition("// conv")[2].partition("\n}")[0]
    assert "pointer0_0 +=" in convolution
    assert "? (" not in convolution


def test_a_border_is_not_worth_a_launch_for_a_small_layer():
    def names(size):
        case = lambda x: cases.layer(x, 64, 3), [noise(1, size, size, 64)]
        return [group.name for group in program_of(case, NAMED["mali-g610"]).groups]

    assert (names(4), names(56)) == (["conv"], ["border+conv"])


def test_one_program_with_borders_takes_every_size():
    gpus.driver_of("opencl")
    case = cases.Resized(lambda x: windows(x)[:2], [("batch", "h", "w", 40)], [])
    inputs = [case.feeds(sizes) for sizes in [(2, 9, 7), *cases.IMAGES]]
    reference = load_function(case.function, inputs[0], "reference", declared=case.shapes)
    with simulating(MALI):
        model = load_function(case.function, inputs[0], "opencl", declared=case.shapes)
        for arrays in inputs:
            for name, expected in reference.run(arrays).items():
                assert_matches(model.run(arrays)[name], expected, 1e-4)


@pytest.mark.parametrize(
    ("target", "kind"),
    [(MALI, "best"), (replace(NAMED["opencl-desktop"], has_half_arithmetic=True), "staged")],
)
def test_half_arithmetic_stays_near_float32(target, kind):
    with tiling(kind, largest=8):
        source = check(target, cases.separable, [noise(1, 7, 5, 8)], 1e-2, **HALVES)
    assert "half fma" in source


def test_a_long_sum_of_halves_neither_stalls_nor_overflows():
    def function(x):
        rounded = ops.unary("tanh", ops.matmul(x, constant(np.ones((4, 8192), np.float32))))
        return ops.matmul(rounded, constant(np.full((8192, 4), 16, np.float32)))

    with tiling("direct"):
        assert "half fma" in check(MALI, function, [np.full((4, 4), 9, np.float32)], 0, **HALVES)


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"fast_math": True}])
def test_half_arithmetic_needs_both_options(options):
    assert "fp16" not in link(program_of(cases.CASES["separable"], MALI, **options).codes)


@pytest.mark.parametrize("channels", [1, 6])
def test_single_bytes_are_read_before_a_stepped_pointer(channels):
    def function(x):
        return ops.pool("max", x, [3, 3], padding="same")

    source = check(MALI, function, [noise(2, 8, 5, channels, dtype=np.uint8)])
    assert f"[{-5 * channels}]" in source
