"""The tuned CPU templates give the reference's answers on every kind of processor."""

import re
from collections import Counter

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.compiler.tracing import trace_general
from edgefuse.dtypes import I8, U8
from edgefuse.graph import apply, constant
from edgefuse.native.jit import generate
from edgefuse.options import Options
from edgefuse.program import link
from edgefuse.target import NAMED
from tests.backends import assert_matches
from tests.graphs import FunctionFile, graph_of, load_function, noise, run_function
from tests.templates.cpu import cases
from tests.templates.cpu.processors import ARM, X86, driver_for


def check(model, function, arrays):
    expected = run_function(function, arrays, "reference")
    for actual, wanted in zip(model.run(arrays).values(), expected, strict=True):
        assert_matches(actual, wanted)


@pytest.mark.parametrize(
    ("cpu", "kind"),
    [(cpu, "FLOAT") for cpu in ("x86-64-v2", "x86-64-v3", "x86-64-v4", "cortex-a76")]
    + [(cpu, "INTEGER") for cpu in (*X86, *ARM)],
)
def test_templates_match_the_reference(cpu, kind, tmp_path):
    chosen = getattr(cases, kind)
    function, arrays = cases.together(chosen)
    model = load_function(function, arrays, driver_for(cpu, tmp_path), threads=1)
    check(model, function, arrays)
    assert Counter(k.name for k in model.plan.kernels) == Counter(name for name, _, _ in chosen)


@pytest.mark.parametrize("cpu", [*X86, *ARM])
def test_the_weights_of_a_dense_layer_stay_bytes(cpu):
    def function(x):
        return [cases.quantized(x, 256, 1, w_zero=90)]

    program = compile_graph(graph_of(function, [cases.image(1, 1, 512, U8)]), NAMED[cpu], Options())
    assert 512 * 256 <= sum(x.nbytes for x in program.constants.values()) < 1.1 * 512 * 256


def test_threads_divide_rows_and_columns():
    def function(x, y, z):
        heavy = cases.conv(z, 200, 3, stride=(2, 2), padding="same")
        return (
            cases.block(x, 96, 24),
            cases.quantized_block(y, 96, 24),
            cases.conv(z, 200, 3),
            heavy,
        )

    arrays = [cases.image(57, 30, 24), cases.image(57, 30, 24, I8), cases.image(14, 14, 96)]
    check(load_function(function, arrays, "cpu", threads=3), function, arrays)


def test_a_small_model_keeps_winograd():
    def function(x):
        return [cases.conv(cases.conv(x, 32, 3, padding="same"), 32, 3, padding="same")]

    graph = graph_of(function, [cases.image(16, 16, 32)])
    program = compile_graph(graph, NAMED["cortex-a76"], Options(threads=2))
    assert [group.name for group in program.groups] == ["winograd", "winograd"]


@pytest.mark.parametrize(
    ("taps", "dilation", "padding"),
    [(2, 5, [(5, 0)]), (3, 1, "valid"), (4, 2, "same"), (5, 1, [(9, 11)]), (14, 1, "same")],
)
def test_winograd_takes_a_line_of_any_window(taps, dilation, padding):
    def function(x):
        return [cases.line(x, 96, taps, dilation=(dilation,), padding=padding)]

    arrays = [noise(3, 211, 96)]
    model = load_function(function, arrays, "cpu", threads=2)
    check(model, function, arrays)
    assert [kernel.name for kernel in model.plan.kernels] == ["winograd"]


@pytest.fixture
def as_if_large(monkeypatch):
    """A small model has only a tenth to spare, as a large one does."""
    monkeypatch.setattr("edgefuse.fusion.group.LEAST_SLACK", 0)


def test_a_low_wide_depthwise_layer_takes_its_channels_in_parts(as_if_large):
    def function(x, y):
        return (
            cases.conv(x, 200, 5, groups=200, padding="same"),
            cases.quantized(y, 75, 5, groups=75),
        )

    arrays = [cases.image(3, 96, 200), cases.image(2, 300, 75, I8)]
    model = load_function(function, arrays, "cpu", threads=4)
    check(model, function, arrays)
    assert model.plan.arena_bytes < 2.2 * arrays[0].nbytes


def test_a_chain_is_cut_where_its_rings_would_enlarge_the_arena(as_if_large):
    def function(x):
        for _ in range(6):  # Enough for a chain whose input and output are both in the arena.
            x = cases.conv(cases.conv(x, 64, 3, groups=64, padding="same"), 64, 1)
        return (x,)

    arrays = [cases.image(25, 5, 64)]
    model = load_function(function, arrays, "cpu", threads=1)
    check(model, function, arrays)
    assert model.plan.arena_bytes <= 1.1 * 2 * arrays[0].nbytes


def test_an_output_takes_no_room_from_a_chain(as_if_large):
    def function(x):
        return (cases.conv(cases.conv(x, 32, 3, groups=32, padding="same"), 128, 1),)

    arrays = [cases.image(5, 20, 32)]
    model = load_function(function, arrays, "cpu", threads=2)
    check(model, function, arrays)
    assert [kernel.name for kernel in model.plan.kernels] == ["depthwise_conv"]


def test_scratch_is_for_the_threads_that_have_work():
    def function(x):
        return (cases.conv(x, 16, 5, padding="same"),)

    arrays = [cases.image(16, 16, 8)]
    some, many = (load_function(function, arrays, "cpu", threads=n) for n in (32, 64))
    for model in (some, many):
        check(model, function, arrays)
    assert 0 < many.plan.arena_bytes == some.plan.arena_bytes


@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4-vnni", "cortex-a76"])
def test_rescale_is_exact_at_ties_and_extremes(cpu, tmp_path):
    random = np.random.default_rng(0)
    shift = random.integers(32, 63, 64).astype(np.int32)
    shift[:32] = random.integers(32, 38, 32)
    multiplier = random.integers(0, 1 << 31, 64).astype(np.int32)
    multiplier[::2], multiplier[1] = 1 << 30, (1 << 31) - 1
    totals = [
        *range(-300, 300),
        -(1 << 31),
        (1 << 31) - 1,
        *random.integers(-(1 << 31), 1 << 31, 200),
    ]
    arrays = [np.repeat(np.array(totals, np.int32)[:, None], 64, 1)]

    def function(x):
        scaled = [ops.rescale(x, multiplier, shift, double=double) for double in (False, True)]
        clamped = [ops.clip(y - 128, -128, 127) + 128 for y in scaled]
        halved = apply(
            lambda a: E.rescale((a.cast(I8).cast(a.dtype) + 3) << 20, 1 << 30, 31, double=True), x
        )
        return [*scaled, *clamped, halved]

    check(
        load_function(function, arrays, driver_for(cpu, tmp_path), threads=1),
        function,
        arrays,
    )


@pytest.mark.parametrize(
    ("cpu", "dtype", "instruction"),
    [
        ("cortex-a76", np.float32, "fmla"),
        ("cortex-a53", np.int8, "sadalp"),
        ("cortex-a76", np.int8, "sdot"),
        ("neoverse-v1", np.int8, "smmla"),
        ("x86-64-v3", np.float32, "vfmadd"),
        ("x86-64-v3", np.int8, "vpmaddwd"),
        ("x86-64-v4-vnni", np.float32, "vfmadd"),
        ("x86-64-v4-vnni", np.int8, "vpdpbusd"),
    ],
)
@pytest.mark.parametrize("shape", [(1, 24, 57, 64), ("batch", "height", "width", 64)])
def test_inner_loops_do_not_spill(cpu, dtype, instruction, shape):
    def function(x):
        w = constant(noise(192, 3, 3, 64, dtype=dtype))
        return ops.conv(x, w, stride=(2, 2)), ops.matmul(x, constant(noise(64, 96, dtype=dtype)))

    target = NAMED[cpu]
    file = FunctionFile(function, [noise(1, dtype=dtype)], [shape])
    program = compile_graph(trace_general(file).stages[0].work, target, Options())
    assembly = generate(link(program.codes), target, assembly=True).decode()
    blocks = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", assembly, re.MULTILINE | re.DOTALL)
    loops = [body for _, body in blocks if body.count(instruction) >= 8]
    assert len(loops) >= 2
    for body in loops:
        assert not re.search(r"\[sp|\(%rsp\)", body), body
