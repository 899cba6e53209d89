"""Half arithmetic on NEON stays near the reference, and keeps away from what half cannot hold."""

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.graph import constant
from edgefuse.options import Options
from edgefuse.program import link
from edgefuse.target import NAMED
from tests.graphs import graph_of, load_function, noise, run_function
from tests.templates.cpu import cases
from tests.templates.cpu.processors import driver_for

ASKED = {"precision": "fp16", "fast_math": True}
PRODUCT = "fmuladd.v8f16"


def bounded(x):
    """An input may have any size, and would keep its layer in float32."""
    return ops.unary("tanh", x)


def load(function, arrays, folder, **options):
    driver = driver_for("cortex-a76", folder)
    return load_function(function, arrays, driver, threads=1, **ASKED, **options)


def check(model, function, arrays, tolerance=5e-3):
    """The default is ten times the rounding error of the largest result."""
    expected = run_function(function, arrays, "reference")
    for actual, wanted in zip(model.run(arrays).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * abs(wanted).max())


def codes(function, arrays, cpu="cortex-a76", options=ASKED):
    return compile_graph(graph_of(function, arrays), NAMED[cpu], Options(**options)).codes


def gated(x):
    y = cases.conv(x, 20, 1)
    y = y * ops.clip(y + 3, 0, 6) * (1 / 6)
    y = cases.conv(y, 20, 3, groups=20, padding="same")
    y = ops.where(y < 0, y * constant(noise(20)), y)
    return cases.conv(ops.pool("max", y, (2, 2)), 9, 1)


LAYERS = [
    (lambda x: cases.block(x, 150, 21) + x, cases.image(5, 9, 21)),
    (gated, cases.image(6, 7, 5)),
    (lambda x: cases.conv(x, 11, 3, stride=(2, 2), padding="same"), cases.image(3, 15, 21)),
    (lambda x: cases.conv(x, 9, 3, dilation=(2, 2), padding="same"), cases.image(3, 8, 51)),
    (lambda x: cases.conv(x, 40, 3, padding="same"), cases.image(8, 7, 40, batch=4)),
    (lambda x: cases.conv(x, 70, 3, padding="same"), cases.image(9, 8, 147, batch=2)),
    (lambda x: cases.line(x, 13, 5, dilation=(3,), padding="same"), noise(1, 20, 35)),
    (lambda x: ops.matmul(x, constant(noise(301, 19))), noise(1, 301)),
]


def test_layers_in_halves_are_near_the_reference(tmp_path):
    def function(*inputs):
        return [build(bounded(x)) for (build, _), x in zip(LAYERS, inputs, strict=True)]

    arrays = [x for _, x in LAYERS]
    model = load(function, arrays, tmp_path)
    check(model, function, arrays)
    assert [kernel.name for kernel in model.plan.kernels].count("winograd") == 2
    for code in codes(function, arrays):
        assert PRODUCT in code.source or not code.name.startswith(("conv", "matmul", "winograd"))


def test_a_long_sum_is_not_taken_in_halves_at_any_size(tmp_path):
    def function(x):  # In halves, 2048 + 1 is 2048.
        return [ops.matmul(bounded(x), constant(np.ones((5003, 9), np.float32)))]

    x = np.full((7, 5003), 100, np.float32)
    assert PRODUCT in link(codes(function, [x]))
    model = load(function, [x], tmp_path, declared=[("rows", 5003)])
    for rows in (1, 7):
        np.testing.assert_array_equal(model.run([x[:rows]])["y0"], np.full((rows, 9), 5003))


def test_what_may_pass_the_range_of_half_stays_float(tmp_path):
    def function(x):
        w, small = noise(24, 16), bounded(x)
        return [
            ops.matmul(x, constant(w * 0.01)),
            ops.matmul(ops.unary("exp", small * 14), constant(w * 0.01)),
            ops.matmul(ops.clip(x, -1, 1), constant(w * 1e5)),
        ]

    arrays = [noise(5, 24) * 1e6]
    assert PRODUCT not in link(codes(function, arrays))
    check(load(function, arrays, tmp_path), function, arrays)


@pytest.mark.parametrize(
    ("cpu", "options", "scale", "bias", "in_halves"),
    [
        ("cortex-a76", ASKED, 1, 1, True),
        ("cortex-a76", ASKED, 1e5, 1, False),
        ("cortex-a76", ASKED, 1e-6, 1, False),
        ("cortex-a76", ASKED, 1, 1e5, False),
        ("cortex-a76", {"precision": "fp16"}, 1, 1, False),
        ("cortex-a76", {"fast_math": True}, 1, 1, False),
        ("cortex-a72", ASKED, 1, 1, False),
        ("x86-64-v3", ASKED, 1, 1, False),
    ],
)
def test_halves_need_both_options_the_instructions_and_ordinary_constants(
    cpu, options, scale, bias, in_halves
):
    def function(x):
        return ops.matmul(bounded(x), constant(noise(8, 8) * scale)) + constant(noise(8) * bias)

    assert (PRODUCT in link(codes(function, [noise(2, 8)], cpu, options))) == in_halves


def test_a_tied_table_is_held_once(tmp_path):
    table = noise(700, 40)

    def function(tokens):
        x = bounded(ops.take(constant(table), tokens, 0))
        return [ops.matmul(x, ops.transpose(constant(table), (1, 0)))]

    arrays = [np.array([0, 699, 333], np.int32)]
    program = compile_graph(graph_of(function, arrays), NAMED["cortex-a76"], Options(**ASKED))
    held = {program.digests[n]: data.nbytes for n, data in program.constants.items()}
    assert sum(held.values()) < 0.6 * table.nbytes
    check(load(function, arrays, tmp_path), function, arrays)
