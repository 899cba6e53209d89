"""One program suits every size: in its answers, its threads and its scratch."""

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.compiler.sizes import extents_by_key, sizes_at
from edgefuse.compiler.tracing import trace_general
from edgefuse.graph import constant
from edgefuse.options import Options
from edgefuse.runtime.discovery import drivers
from edgefuse.target import NAMED
from tests.backends import BACKENDS, assert_matches, require
from tests.graphs import FunctionFile, load_function, noise, run_function
from tests.isolation import GuardedDriver, IsolatedModel
from tests.templates.cpu import cases
from tests.templates.cpu.processors import driver_for

F32, I8, U8 = np.float32, np.int8, np.uint8


def attend(q, k):
    return cases.attend(q, k, k, 0.5)


def scores(q, k):
    return ops.matmul(q, ops.transpose(k, (0, 2, 1)))


# Each has its function, its inputs' type, and their shapes with the varying axes `m` and `n`.
CASES = {
    "product": (lambda x: ops.matmul(x, constant(noise(70, 101))), F32, [("m", "n", 70)]),
    "short product": (lambda x: ops.matmul(x, constant(noise(7, 40))), F32, [("m", "n", 7)]),
    "integer product": (lambda x: cases.quantized(x, 35, 1, w_zero=220), U8, [("m", 1, 1, 333)]),
    "quantized rows": (cases.dequantized_matmul, F32, [("n", 333)]),
    "quantized columns": (cases.dequantized_columns, F32, [("n", 333)]),
    "quantized blocks": (cases.dequantized_blocks, F32, [("n", 352)]),
    "any depth": (ops.matmul, F32, [(2, "m", "n"), (2, "n", 50)]),
    "scores": (scores, F32, [(3, "m", 40), (3, "n", 40)]),
    "attention": (attend, F32, [(3, "m", 64), (3, "n", 64)]),
    "line": (lambda x: cases.line(x, 33, 5, dilation=(3,), padding="same"), F32, [("m", "n", 15)]),
    "strided line": (
        lambda x: cases.line(x, 20, 3, stride=(2,), padding="same"),
        F32,
        [("m", "n", 256)],
    ),
    "windows": (lambda x: cases.conv(x, 6, 3, groups=2, padding="same"), F32, [(2, "m", "n", 10)]),
    "chain": (lambda x: cases.block(x, 20, 9), F32, [(1, "m", "n", 5)]),
    "integer chain": (lambda x: cases.quantized_block(x, 20, 9), I8, [("m", 3, "n", 5)]),
    "winograd": (lambda x: cases.conv(x, 48, 3, padding="same"), F32, [(1, "m", "n", 48)]),
    "narrow": (lambda x: cases.conv(x, 1, 3, padding="same"), F32, [(1, "m", "n", 48)]),
    "transpose": (lambda x: ops.transpose(x) + 1, F32, [("m", "n")]),
    "map": (lambda x, y: ops.gelu(x + y), F32, [("m", 9, "n"), ("m", 9, 1)]),
    "rows": (lambda x: ops.softmax(x, -1), F32, [("m", 9, "n")]),
}
SIZES = [(0, 5), (1, 1), (5, 0), (1, 2), (3, 1), (2, 7), (4, 19), (67, 131), (9, 4), (1, 700)]


def shapes_at(declared, m, n):
    return [tuple({"m": m, "n": n}.get(size, size) for size in shape) for shape in declared]


def arrays_at(name, m, n):
    _, dtype, declared = CASES[name]
    return [noise(*s, dtype=dtype, seed=k) for k, s in enumerate(shapes_at(declared, m, n))]


@pytest.mark.parametrize("name", CASES)
def test_a_template_is_right_at_every_size_and_touches_no_guard_page(name):
    function, _, declared = CASES[name]
    guarded = [GuardedDriver(drivers("cpu")[0].target, at_end=end) for end in (True, False)]
    model = IsolatedModel(function, guarded, Options(threads=3), declared)
    for size in SIZES:
        arrays = arrays_at(name, *size)
        assert_matches(model.run(arrays)["y0"], run_function(function, arrays, "reference")[0])
    assert len(model.compiled) == 1


def test_a_typically_long_line_takes_winograd_at_every_size():
    def short(x):
        return [cases.line(x, 50, 7, dilation=(2,), padding="same")]

    def long(x):
        return [*short(x), ops.pool("max", x, (1,), stride=(32,), padding="same")]

    declared, target = [("m", "n", 50)], drivers("cpu")[0].target
    for function in short, long:
        graph = trace_general(FunctionFile(function, [noise(1, 1, 50)], declared)).stages[0].work
        names = [group.name for group in compile_graph(graph, target, Options(threads=3)).groups]
        assert ("winograd" in names) == (function is long)
    guarded = [GuardedDriver(target, at_end=end) for end in (True, False)]
    model = IsolatedModel(long, guarded, Options(threads=3), declared)
    for size in SIZES:
        arrays = [noise(*size, 50)]
        assert_matches(model.run(arrays)["y0"], run_function(short, arrays, "reference")[0])
    assert len(model.compiled) == 1


@pytest.mark.parametrize("cpu", ["x86-64-v3", "neoverse-v1"])
def test_lower_tiles_are_right_on_other_processors(cpu, tmp_path):
    names = "product", "integer product", "attention", "line"
    function, arrays = cases.together([(n, CASES[n][0], arrays_at(n, 1, 1)) for n in names])
    declared = [shape for name in names for shape in CASES[name][2]]
    model = load_function(function, arrays, driver_for(cpu, tmp_path), declared=declared, threads=1)
    for size in (1, 1), (2, 1), (11, 5):
        arrays = [x for name in names for x in arrays_at(name, *size)]
        expected = run_function(function, arrays, "reference")
        for actual, wanted in zip(model.run(arrays).values(), expected, strict=True):
            assert_matches(actual, wanted)


def compiled(name, threads):
    """The program, and a function from an expression and sizes to its value."""
    function, _, declared = CASES[name]
    schedule = trace_general(FunctionFile(function, arrays_at(name, 1, 1), declared))
    program = compile_graph(schedule.stages[0].work, NAMED["x86-64-v3"], Options(threads=threads))

    def value(x, m, n):
        return E.evaluate_size(x, sizes_at(schedule, extents_by_key(shapes_at(declared, m, n))))

    return program, value


@pytest.mark.parametrize("name", CASES)
def test_threads_and_scratch_follow_the_sizes_of_the_run(name):
    program, value = compiled(name, threads=8)

    def tasks(m, n):
        return max(value(launch.grid[0], m, n) for launch in program.steps)

    def nbytes(role, m, n):
        return sum(value(x.nbytes, m, n) for x in program.tensors if x.role == role)

    # With one row, the quantized weights alone are work enough for a few threads.
    assert tasks(1, 1) <= (7 if name.startswith("quantized") else 1)
    assert 8 <= tasks(5000, 5000) <= 32
    for size in (100_000, 100_000), (1, 1_000_000), (1_000_000, 1):
        assert nbytes("auxiliary", *size) < 8 * 4 * nbytes("user", *size) + (8 << 20)


@pytest.mark.parametrize("name", [name for name in BACKENDS if name != "reference"])
@pytest.mark.parametrize(
    ("declared", "large"),
    [
        ((1, 1, "height", "width"), (1, 1, 2160, 3840)),
        ((1, "height", "width", 2), (1, 1 << 21, 1, 2)),
        (("batch", 2), (1 << 22, 2)),
    ],
)
def test_a_long_mean_is_accurate_whatever_ran_before(name, declared, large):
    axes = [n for n, size in enumerate(declared) if isinstance(size, str)]
    image = 200 + noise(*large) / 8
    model = load_function(lambda x: ops.mean(x, axes), [image], require(name), declared=[declared])
    for side in (16, 20):
        model.run([noise(*[side if n in axes else size for n, size in enumerate(declared)])])
    expected = image.mean(tuple(axes), np.float64, keepdims=True)
    np.testing.assert_allclose(model.run([image])["y0"], expected, rtol=1e-5)


@pytest.mark.parametrize("mode", ["edge", "wrap"])
def test_a_gather_from_an_empty_table_reads_nothing(mode):
    def function(x):
        return ops.pad_from_border(x, [(2, 1), (0, 0)], mode)

    guarded = [GuardedDriver(drivers("cpu")[0].target, at_end=end) for end in (True, False)]
    model = IsolatedModel(function, guarded, Options(), [("n", 20)])
    x = noise(4, 20)
    np.testing.assert_array_equal(model.run([x])["y0"], np.pad(x, [(2, 1), (0, 0)], mode))
    np.testing.assert_array_equal(model.run([x[:0]])["y0"], np.zeros((3, 20)))


def test_a_long_sum_keeps_infinities():
    x = np.ones((3, 50_000), F32)
    x[0, 5], x[1, 5], x[1, -9] = np.inf, np.inf, -np.inf
    (total,) = run_function(lambda x: ops.reduce("add", x, [1]), [x], "cpu", general=True)
    np.testing.assert_array_equal(total.ravel(), [np.inf, np.nan, 50_000])
