"""The printers of GPU code against `expr.evaluate`, on hand-built kernels."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F16, F32, F64, I8, I16, I32, I64, INDEX, U8, U16, U32, U64
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder
from edgefuse.kernel.legalize import legalize
from edgefuse.printers import print_kernel
from edgefuse.target import NAMED
from tests.gpus import GPU_BACKENDS, compile_with_nvrtc, driver_of, kernel_of, run_code, run_kernel

COUNT = 64
pytestmark = pytest.mark.every_backend


@pytest.fixture(params=GPU_BACKENDS)
def driver(request):
    return driver_of(request.param)


def operands(dtype):
    """Every pair of eight telling values."""
    values = [0.0, -0.0, 0.5, -2.5, 1 / 3, 70000.0, np.inf, np.nan]
    if dtype.is_integer:
        values = [0, 1, 3, 100, dtype.highest // 2 + 1, dtype.highest, dtype.lowest]
        values.append(-7 if dtype.kind == "int" else dtype.highest - 7)
    return np.array(list(product(values, values)), dtype.numpy).T.copy()


def cases(a, b, target):
    dtype = a.dtype
    shared = [
        a + b,
        a - b,
        a * b,
        -a,
        abs(a),
        a - (b - a),
        a * (b + a),
        E.unary("neg", -a),
        a < b,
        a.eq(b),
    ]
    shared += [E.select((a <= b) ^ (b < 3) | ~(a < 1) & (b < 1), a, b)]
    if dtype.is_float:
        rounded = [E.unary(op, a) for op in ("floor", "ceil", "trunc", "rint", "round", "sqrt")]
        small = E.select(abs(a) < 100, a, 0)
        halves = [a.cast(F16), a.cast(F16).cast(F32), E.bitcast(a, I32)] if dtype is F32 else []
        specials = [a * 0.1, a + np.inf, E.select(a < b, np.nan, a), small.cast(I8)]
        rest = [E.binary("rem", a, b)] * (dtype is F32 or target.has_float64_functions)
        return [*shared, *rounded, *halves, *specials, a / b, a * b + a, *rest]
    divisor, count = (b & 63) + 1, b & (dtype.bits - 1)
    bitwise = [~a, a & b | 5, a ^ b, a << count, a >> count, E.unary("clz", a)]
    extremes = [E.minimum(a + b, 9), E.maximum(a, b), a + dtype.lowest, a + 1 < a]
    casts = [(a * b).cast(other) for other in (I8, U16, I64, F32)]
    casts += [a.cast(other) < 40 for other in (I64, U64)]
    casts += [E.select(a < b, a.cast(other), -3) for other in (I16, I32, F32)]
    return [*shared, *bitwise, *extremes, *casts, a / divisor, E.binary("rem", a, divisor)]


def operations_kernel(dtype, lanes, target):
    builder = Builder()
    names = (E.var("a", dtype), E.var("b", dtype))
    inputs = (ir.Buffer("first", dtype), ir.Buffer("second", dtype))
    out = ir.Buffer("results", U8, writable=True)
    index = ir.item_id(0, COUNT // lanes) * lanes + E.lane(lanes)
    loads = {name: ir.load(buffer, index) for name, buffer in zip(names, inputs, strict=True)}
    for row, case in enumerate(cases(*names, target)):
        builder.store(
            out, row * COUNT * 8 // case.dtype.itemsize + index, E.substitute(case, loads)
        )
    return kernel_of(builder, (*inputs, out), COUNT // lanes), names


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [
        (I8, 4),
        (U8, 1),
        (I16, 1),
        (U16, 8),
        (I32, 1),
        (U32, 2),
        (I64, 1),
        (U64, 2),
        (F32, 4),
        (F64, 1),
    ],
)
def test_operations(driver, dtype, lanes):
    if dtype is F64 and not driver.target.has_float64:
        pytest.skip(f"{driver.name} has no float64")
    check_operations(driver, dtype, lanes)


def check_operations(driver, dtype, lanes):
    kernel, names = operations_kernel(dtype, lanes, driver.target)
    data, expressions = operands(dtype), cases(*names, driver.target)
    results = np.zeros((len(expressions), COUNT * 8), np.uint8)
    run_kernel(driver, kernel, [*data, results])
    for row, case in zip(results, expressions, strict=True):
        expected = E.evaluate(case, dict(zip(names, data, strict=True)))
        np.testing.assert_array_equal(row.view(case.dtype.numpy)[:COUNT], expected, repr(case))


def statements_kernel():
    builder = Builder()
    data, out = ir.Buffer("data", I32), ir.Buffer("out", I32, writable=True)
    lane = E.lane(4)
    pair = builder.register("pair", ir.load(data, lane))
    builder.assign(pair, ir.shuffle(pair, [1, 0, 3, 2]))
    builder.store(out, lane, pair)
    builder.store(out, 4 + lane, ir.load(data, lane * 1_000_000 + 1, lane < 1))
    builder.store(out, 8 + lane, ir.load(out, 3 - lane) + ir.fold_lanes("add", pair))
    count = builder.register("count", E.const(0, I32))
    with builder.repeat_while(count * count < 20):
        builder.assign(count, count + 1)
    builder.store(out, 12, count * count)
    with builder.loop("step", 2, start=-7, step=8) as step:
        with builder.when(step < 0):
            builder.store(out, 13, (step // 3 * 10 + step % 3).cast(I32))
        with builder.otherwise():
            builder.store(out, 14, ir.load(data, step, dtype=BOOL).cast(I32))
    packed = E.bitcast(ir.load(data, 5 + lane, dtype=I8), I32)
    builder.store(out, 15, ir.dot(E.const(1, I32), packed, E.const(-1, I32), "u8s8"))
    return kernel_of(builder, (data, out))


def test_statements(driver):
    out = np.zeros(16, np.int32)
    run_kernel(driver, statements_kernel(), [np.array([256, -2, 3, 4], np.int32), out])
    assert out.tolist() == [-2, 256, 4, 3, -2, 0, 0, 0, 264, 265, 517, 259, 25, -28, 1, -767]


@pytest.mark.parametrize("has_fma", [True, False])
def test_a_rough_division_is_refined_to_the_exact_quotient(driver, has_fma):
    """The driver's own division is made 2 ulps wrong, as OpenCL and Vulkan allow it to be."""
    if has_fma and not driver.target.has_fma:
        pytest.skip(f"{driver.name} may round an fma twice")
    target = replace(driver.target, rounds_division=False, has_fma=has_fma)
    rng = np.random.default_rng(0)
    quotient, b = (rng.integers(1, 4096, COUNT).astype(np.float32) / 2 for _ in range(2))
    builder, index = Builder(), ir.item_id(0, COUNT)
    buffers = (
        ir.Buffer("top", F32),
        ir.Buffer("bottom", F32),
        ir.Buffer("out", F32, writable=True),
    )
    top, bottom = (ir.load(buffer, index) for buffer in buffers[:2])
    builder.store(buffers[2], index, top / bottom)
    kernel = legalize(kernel_of(builder, buffers, COUNT), target)
    nodes = list(E.postorder([kernel.body[0].value]))
    assert any(node.op == "fma" for node in nodes) == has_fma
    (rough,) = (node for node in nodes if node.args == (top, bottom))
    wrong = {rough: E.bitcast(E.bitcast(rough, I32) + 2, F32)}
    body = ir.map_expressions(kernel.body, lambda x: E.substitute(x, wrong))
    out = np.zeros(COUNT, np.float32)
    run_code(
        driver, print_kernel(replace(kernel, body=body), target), buffers, [quotient * b, b, out]
    )
    np.testing.assert_array_equal(out, quotient)


def test_cuda_source_compiles():
    target = NAMED["h100"]
    kernels = [operations_kernel(dtype, 4, target)[0] for dtype in (I8, I64, F32, F64)]
    for kernel in (*kernels, statements_kernel()):
        assert compile_with_nvrtc([print_kernel(kernel, target)], target).startswith(b"\x7fELF")


def test_deep_and_shared_expressions_print_in_linear_space():
    builder, out = Builder(), ir.Buffer("out", F32, writable=True)
    value = ir.load(out, ir.item_id(0, 2))
    for n in range(5000):
        value = value * value if n % 2 else value + n
    builder.store(out, E.const(0, INDEX), value)
    source = print_kernel(kernel_of(builder, (out,), 2), NAMED["opencl-desktop"]).source
    assert len(source) < 5000 * 40
