"""What the recorded files lack, against Arm's reference model."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.importers.tosa.records import encode
from tests.arm import run_in_arm
from tests.backends import assert_matches
from tests.graphs import noise
from tests.importers.tosa.builder import BlockBuilder

ZERO = np.int32(0)


def assert_equals_arm(data, backend, *runs):
    model = ef.load(data, backend)
    for feeds, expected in zip(runs, run_in_arm(data, runs), strict=True):
        for actual, wanted in zip(model.run(feeds).values(), expected, strict=True):
            assert_matches(actual, wanted)


def rescale(b, rounding_mode):
    x = b.input(np.arange(-300, 300, dtype=np.int32).reshape(-1, 3))
    factors = [b.const([1 << 30, 3 << 29, 1234567890], "INT32"), b.const([32, 34, 31], "INT8")]
    return b.op(
        "RESCALE",
        [x, *factors, b.const([0], "INT32"), b.const([-3], "INT8")],
        "INT8",
        scale32=True,
        per_channel=True,
        rounding_mode=rounding_mode,
    )


def convolution(b, operator, types, x, w, shape, **attributes):
    integer = types[0] == "int8"
    x, w = b.input(noise(*x, dtype=types[0])), b.const(noise(*w, dtype=types[1]))
    bias = b.const(noise(shape[-1], dtype=types[2]))
    zeros = [b.const(np.array([n * integer], t)) for n, t in zip((37, -5), types, strict=False)]
    type = b.tensors[bias].type
    return b.op(operator, [x, w, bias, *zeros], type, shape, acc_type=type, **attributes)


def gather(b):
    values, rows = b.input(noise(2, 5, 3, dtype=np.int8)), b.input(np.int32([[4, 0], [1, 1]]))
    return b.op("GATHER", [values, rows], shape=(2, 2, 3))


def scatter(b):
    values, rows = b.input(noise(2, 5, 3)), b.input(np.int32([[4, 0], [1, 2]]))
    return b.op("SCATTER", [values, rows, b.input(noise(2, 2, 3))])


def with_nan(b, operator, nan_mode, shape, type=None, **attributes):
    x = noise(1, 4, 4, 2)
    x[0, 0, 1], x[0, 2:, 2:], x[0, 3] = np.nan, np.nan, np.nan
    return b.op(operator, [b.input(x)], type, shape, nan_mode=nan_mode, **attributes)


def cast(b):
    x = b.input(np.float32([0.5, 1.5, -2.5, 126.5, 127.5, -1e9, 1e9, np.inf]))
    return b.op("CAST", [x], "INT8")


def fourier(b):
    outputs = [b.declare("FP32", (2, 4, 5)) for _ in range(2)]
    return b.op("SUB", b.add("RFFT2D", [b.input(noise(2, 4, 8))], outputs))


INT8, INT16, FP32 = ("int8", "int8", "int32"), ("int16", "int8", "int64"), ("float32",) * 3
WINDOW = {"pad": (1, 1, 0, 2), "stride": (2, 1), "dilation": (1, 2)}
POOL = {"kernel": (2, 2), "stride": (2, 2), "pad": (0, 0, 0, 0)}
BOUNDS = {"min_val": encode(np.float32(-0.5), "FP32"), "max_val": encode(np.float32(1), "FP32")}
CASES = {
    "single rounding": lambda b: rescale(b, "SINGLE_ROUND"),
    "double rounding": lambda b: rescale(b, "DOUBLE_ROUND"),
    **{
        f"conv2d {types[0]}": lambda b, types=types: convolution(
            b, "CONV2D", types, (2, 5, 6, 3), (4, 3, 2, 3), (2, 3, 6, 4), **WINDOW
        )
        for types in (INT8, INT16, FP32)
    },
    "depthwise": lambda b: convolution(
        b, "DEPTHWISE_CONV2D", INT8, (1, 5, 6, 3), (3, 2, 3, 2), (1, 3, 6, 6), **WINDOW
    ),
    "transposed": lambda b: convolution(
        *(b, "TRANSPOSE_CONV2D", INT8, (1, 3, 4, 2), (3, 3, 2, 2), (1, 8, 12, 3)),
        out_pad=(-1, 2, 1, 0),
        stride=(2, 3),
    ),
    "gather": gather,
    "scatter": scatter,
    "cast": cast,
    "fourier": fourier,
    **{
        f"{operator} {mode}": lambda b, a=(operator, mode, *rest), k=options: with_nan(b, *a, **k)
        for mode in ("PROPAGATE", "IGNORE")
        for operator, options, *rest in (
            ("MAX_POOL2D", POOL, (1, 2, 2, 2)),
            ("REDUCE_MIN", {"axis": 2}, (1, 4, 1, 2)),
            ("ARGMAX", {"axis": 2}, (1, 4, 2), "INT32"),
            ("CLAMP", BOUNDS, (1, 4, 4, 2)),
        )
    },
}


@pytest.mark.parametrize("case", CASES)
def test_operator(case, backend):
    b = BlockBuilder()
    data = b.build(CASES[case](b))
    assert_equals_arm(data, backend, list(b.feeds.values()))


def test_loop_around_a_branch(backend):
    """Collatz steps, counted."""

    def branch(name, compute):
        b = BlockBuilder(name)
        return b.block(compute(b, b.input(ZERO)))

    def triple(b, n):
        product = b.op("MUL", [n, b.const(3, "INT32"), b.const([0], "INT8")])
        return b.op("ADD", [product, b.const(1, "INT32")])

    odd = branch("odd", triple)
    even = branch("even", lambda b, n: b.op("INTDIV", [n, b.const(2, "INT32")]))
    test, body, main = BlockBuilder("test"), BlockBuilder("body"), BlockBuilder()
    n, _ = test.input(ZERO), test.input(ZERO)
    goes_on = test.op("GREATER", [n, test.const(1, "INT32")], "BOOL")
    n, count, one = body.input(ZERO), body.input(ZERO), body.const(1, "INT32")
    is_odd = body.op("EQUAL", [body.op("BITWISE_AND", [n, one]), one], "BOOL")
    n = body.op("COND_IF", [is_odd, n], "INT32", then_graph="odd", else_graph="even")
    outputs = main.add(
        "WHILE_LOOP",
        [main.input(ZERO), main.const(0, "INT32")],
        [main.declare("INT32", ()) for _ in range(2)],
        cond_graph="test",
        body_graph="body",
    )
    callees = [test.block(goes_on), body.block(n, body.op("ADD", [count, one])), odd, even]
    data = main.build(*outputs, callees=callees)
    assert_equals_arm(data, backend, *([np.array(n, np.int32)] for n in (27, 1, 6)))


@pytest.mark.parametrize("read, write", [("IDENTITY",) * 2, ("VARIABLE_READ", "VARIABLE_WRITE")])
def test_variable(read, write, backend):
    b, x = BlockBuilder(), np.int32([1, 10])
    total = b.variable("total", np.int32([7, 8]))
    before = b.op(read, [total])
    b.add(write, [b.op("ADD", [before, b.input(x)])], [total])
    model = ef.load(b.build(before, b.op(read, [total])), backend)
    for expected in ([[7, 8], [8, 18]], [[8, 18], [9, 28]]):
        assert [y.tolist() for y in model.run([x]).values()] == expected
    model.reset()
    assert next(iter(model.run([x]).values())).tolist() == [7, 8]


def test_dynamic_batch(backend):
    b = BlockBuilder()
    x = b.input(noise(1, 2, 3), (None, 2, 3))
    model = ef.load(
        b.build(b.op("RESHAPE", [x, b.const([-1, 6], "SHAPE")], shape=(None, 6))), backend
    )
    for batch in (1, 3, 5):
        (y,) = model.run([noise(batch, 2, 3)]).values()
        assert_matches(y, noise(batch, 2, 3).reshape(-1, 6))


def test_inner_tensor_and_custom_operator():
    b = BlockBuilder()
    inner = b.op("CUSTOM", [b.input(noise(3))], domain_name="acme", operator_name="Twice")
    data = b.build(b.op("ABS", [inner]))
    with pytest.raises(ef.ModelError, match=r"acme\.Twice"):
        ef.load(data, "reference")
    model = ef.load(data, "reference", outputs=[inner], custom_ops={"acme.Twice": lambda x: x + x})
    assert_matches(model.run([noise(3)])[inner], 2 * noise(3))


def test_computed_zero_point(backend):
    b, x = BlockBuilder(), np.int8([-128, 5, 127])
    data = b.build(b.op("NEGATE", [b.input(x), b.input(np.int8([0])), b.const([1], "INT8")]))
    assert_equals_arm(data, backend, *([x, np.int8([zero])] for zero in (0, -9, 0)))


@pytest.mark.parametrize("type", ["BF16", "FP8E4M3", "FP8E5M2"])
def test_small_floats(type, backend):
    b = BlockBuilder()
    narrow = b.op("CAST", [b.input(10 * noise(1, 4, 4, 2))], type)
    pooled = b.op("MAX_POOL2D", [narrow], shape=(1, 2, 2, 2), nan_mode="PROPAGATE", **POOL)
    assert_equals_arm(b.build(b.op("CAST", [pooled], "FP32")), backend, list(b.feeds.values()))
