"""Exported graphs, run in Arm's reference model."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32
from edgefuse.exporters.tosa import export
from edgefuse.graph import apply, constant, model_node
from edgefuse.importers import Request, open_model
from tests.arm import as_signed, run_in_arm
from tests.backends import assert_matches
from tests.graphs import FunctionFile, load_function, noise
from tests.importers.tflite.oracle import LiteRT
from tests.templates.cpu.test_blocks import product


def opened(data, **request):
    return open_model(memoryview(data), Request(**request))


def export_function(function, arrays):
    shapes = {f"x{n}": x.shape for n, x in enumerate(arrays)}
    return export(FunctionFile(function, arrays), shapes)


def assert_same_results(data, runs, expected):
    """In Arm's reference model, and when the file is imported again."""
    model = ef.load(data, "reference")
    for feeds, theirs, wanted in zip(runs, run_in_arm(data, runs), expected, strict=True):
        ours = model.run([as_signed(x) for x in feeds]).values()
        for a, b, y in zip(theirs, ours, wanted, strict=True):
            assert_matches(a.astype(np.int64) if y.dtype == np.int64 else a, as_signed(y))
            assert_matches(b, a)


@pytest.mark.parametrize("rounds", [False, True])
def test_block_quantized_weights_are_written_as_floats(rounds):
    def function(x):
        return [product(x, 5, rounds=rounds, zeros="codes")]

    arrays = [noise(3, 70)]
    expected = load_function(function, arrays, "reference").run(arrays).values()
    assert_same_results(export_function(function, arrays), [arrays], [expected])


@pytest.mark.parametrize(
    "name, runs",
    [
        *((f"mlperf_{name}_int8", 6) for name in ("anomaly", "kws", "resnet8", "vww")),
        ("mlperf_resnet8_f32", 1),
        ("mobilenet_v1_025_128_uint8", 1),
        ("ds_cnn_kws_int16x8", 1),
        ("micro_speech_lstm_int8", 2),
    ],
)
def test_model_equals_litert(name, runs, models):
    """With the last layers too, because a saturated softmax hides wrong sums."""
    data = (models / f"{name}.tflite").read_bytes()
    file, oracle = opened(data), LiteRT(data, every_layer=True)
    names, (spec,) = tuple(file.layers()[-3:]), file.inputs
    assert file.outputs[0].name in names
    shape = file.stored_shapes.get(spec.name, spec.shape)
    feeds = [[noise(*shape, dtype=spec.dtype, seed=n)] for n in range(runs)]
    expected = [oracle.run({spec.name: x}, names).values() for (x,) in feeds]
    assert_same_results(export(opened(data, outputs=names)), feeds, expected)


def test_a_quantized_layer_is_a_convolution_and_a_rescale(models):
    data = export(opened((models / "mlperf_anomaly_int8.tflite").read_bytes()))
    counts = opened(data).operators
    assert counts["CONV2D"] == counts["RESCALE"] == 10
    assert set(counts) <= {"CONV2D", "RESCALE", "RESHAPE", "CONST", "CONST_SHAPE"}


def i8(*shape):
    return noise(*shape, dtype=np.int8)


def u8(*shape):
    return noise(*shape, dtype=np.uint8)


def i16(*shape):
    return noise(*shape, dtype=np.int16)


def between(low, high, count=400):
    return np.random.default_rng(high - low).integers(low, high, count, endpoint=True).astype("i4")


ANY_INT32 = between(-(2**31) + 1, 2**31 - 1)
TIES = np.float32([*np.arange(-8, 8, 0.25), 0.49999997, -0.49999997, 2**23 + 1, -1e20, np.inf])


def int64_arithmetic(a, b, count):
    def parts(x, y, n):
        x, y, n = x.cast(I64), y.cast(I64), n.cast(I64)
        p, q = x * y, (y << 29) - x
        return [
            *(p + q, p - q, p * q, -p, abs(p), ~p, p & q, p | q, p ^ q, p << n, p >> n),
            *(E.minimum(p, q), E.maximum(p, q), E.unary("clz", abs(p) >> n), p + (123 << 40)),
            *(test.cast(I64) for test in (p < q, p <= p >> n << n, p.eq(p >> n << n))),
        ]

    return [
        apply(lambda *xs, k=k, shift=shift: (parts(*xs)[k] >> shift).cast(I32), a, b, count)
        for k in range(18)
        for shift in (0, 32)
    ]


def wide_accumulator(x):
    """Its sums need over 32 bits, and are scaled as LiteRT scales those of int16."""
    total = ops.matmul(x, constant(np.full((600, 3), 127, np.int8)), dtype=I64) + np.int64(
        [1, 2, 3]
    )
    scaled = apply(
        lambda a, m: (((a * m >> 24) + 1) >> 1).cast(I32), total, np.int64([9, 77, 30000])
    )
    return ops.saturate(scaled >> 6, I16)


def recurrence(x, scale):
    def step(n, carried):
        total = carried[0] * scale + ops.take(x, n, 0)
        return [total], [total > 0, ops.saturate(ops.unary("floor", total), U8)]

    carried, rows = ops.loop(step, [ops.full(x.shape[1:], 0, F32)], count=x.shape[0])
    return [*carried, *rows]


def running_total(x):
    kept = ops.variable("total", np.uint8([1, 200, 3]))
    before, kept.value = kept.value, kept.value + x
    return before, kept.value


FUNCTIONS = ("exp", "expm1", "tanh", "erf", "sigmoid", "sin", "cos", "sinh", "cosh", "asinh")
CASES = {
    "float functions": (
        lambda x: [
            *(ops.unary(name, x) for name in FUNCTIONS),
            *(ops.unary(name, abs(x) + 1) for name in ("log", "log1p", "sqrt", "acosh")),
            *(ops.unary(name, x / 5) for name in ("tan", "atanh")),
            *(ops.binary("pow", x, n) for n in (-2, 5, 17)),
            *(ops.binary("pow", abs(x), x), ops.gelu(x), ops.hard_swish(x), ops.softmax(x)),
            ops.normalize(x, [1], 1e-5),
        ],
        noise(3, 7),
    ),
    "rounding": (
        lambda x: [
            ops.cast(ops.clip(ops.unary(name, x), -1e9, 1e9), I32)
            for name in ("round", "rint", "trunc", "floor", "ceil", "abs")
        ],
        TIES,
    ),
    "quantization at ties": (
        lambda x: [
            ops.quantize(x / scale, 3, dtype, ties=ties)
            for scale in (0.1, 1 / 127.5, 0.3)
            for dtype, ties in ((I16, "away"), (U8, "even"))
        ],
        np.float32(np.outer([0.1, 1 / 127.5, 0.3], np.arange(-300, 300) + 0.5)),
    ),
    "whole quotients": (
        lambda a, b: [
            *(ops.cast(ops.unary(name, a / b), I32) for name in ("floor", "ceil", "trunc")),
            *(ops.cast(x, I32) for x in (a / b, ops.clip(a / b, -4, 9), a / b + 1)),
        ],
        np.float32(np.outer(np.arange(-7, 8), np.arange(1, 200))),
        np.arange(1, 200, dtype=np.float32),
    ),
    "narrow integers wrap": (
        lambda a, b: [
            y
            for dtype in (I8, U8, I16, U16)
            for p, q in [(ops.cast(a, dtype), ops.cast(b, dtype))]
            for y in (p + q, p * q, -p, abs(p), ~p, p << q, p >> q, p < q, ops.maximum(p, q))
        ],
        np.int32([-128, -32768, 255, *between(-70000, 70000)]),
        np.int32([0, -1, 1, *between(-70001, 70000)]),
    ),
    "division": (
        lambda a, b: [a / b, a // b, a % b, ops.binary("rem", a, b)],
        between(-50, 50),
        between(-4, 4),
    ),
    "uint32": (
        lambda a, n: [a >> n, a ^ n, ops.cast(a, U8)],
        *(x.view("u4") for x in (ANY_INT32, between(0, 40))),
    ),
    "casts and logic": (
        lambda x: [
            *(ops.cast(x, dtype) for dtype in (BOOL, F16, I16)),
            ops.cast(x > 0, F32),
            ops.where((x > 0) ^ ~(x < 9) | ops.equal(x, 1), ops.cast(ops.cast(x, F16), F32), -x),
        ],
        np.float32([0, 1, -1.7, 2.9, 300.3]),
    ),
    "rescale by any factors": (
        lambda x, m, s: [
            ops.rescale(x >> 31 - ops.minimum(s, 31), m, s, double=d) for d in (False, True)
        ],
        ANY_INT32,
        between(0, 2**31 - 1),
        between(2, 62),
    ),
    "rescale at ties": (
        lambda x: [
            ops.rescale(x, np.int32([1 << 30, 0, 3 << 29]), np.int32(shifts), double=double)
            for shifts in ([32, 31, 34], [30, 31, 31])
            for double in (False, True)
        ],
        np.arange(-300, 300, dtype=np.int32).reshape(-1, 3),
    ),
    "int64 arithmetic": (int64_arithmetic, ANY_INT32, ANY_INT32[::-1], between(0, 63)),
    "int64 positions": (
        lambda x: [
            y
            for n in [ops.arg_extreme("max", x, 1)]
            for y in (n, n / 4, n % 4, -n, ops.cast(n * 3 + 1, F32), ops.take_along(x, n, 1))
        ],
        noise(5, 11),
    ),
    "views": (
        lambda x: [
            ops.strided_slice(x, [slice(None, None, -1), slice(1, None, 2), slice(5, 0, -3)]),
            ops.pad(ops.transpose(x, (2, 0, 1)), [(1, 0), (0, -1), (2, 3)], 200),
            ops.concat([x] * 70, 1),
            ops.tile(ops.reshape(x, (2, 1, 5, 2, 1, 3)), (2, 2, 1, 2, 1, 3)),
            ops.pad_from_border(x, [(0, 0), (2, 1), (3, 3)], "reflect"),
            x,
            x,
        ],
        u8(2, 5, 6),
    ),
    "gathers": (
        lambda x, n: [
            *(ops.take(x, n, axis) for axis in range(3)),
            ops.take(x > 0, ops.cast(n, I64), 1),
            ops.take_along(x, ops.expand_dims(n, [2]), 1),
            ops.gather_nd(x, n),
            ops.table(x, u8(256)),
            ops.table(ops.cast(x, U8), noise(256)),
        ],
        i8(3, 4, 5),
        np.int32([[0, -1], [2, 1]]),
    ),
    "scatters": (
        lambda x, n, u: [
            *(ops.scatter_nd(x, n, u, kind, unique=True) for kind in ("set", "add", "max")),
            ops.scatter_nd(x, constant(np.int64([[1], [0]])), u),
        ],
        u8(4, 3),
        np.int32([[3], [1]]),
        u8(2, 3),
    ),
    "reductions": (
        lambda x, y: [
            *(ops.reduce(kind, z, [0, 2]) for kind in ("add", "min", "max") for z in (x, y, x > 1)),
            *(ops.reduce("mul", z, [1]) for z in (x, y)),
            *(ops.arg_extreme("min", z, 2) for z in (x, y)),
            *(ops.scan(kind, x, 2, exclusive=True) for kind in ("add", "mul", "max")),
            ops.scan("add", y, 2, reverse=True),
        ],
        noise(2, 3, 5),
        u8(2, 3, 5),
    ),
    "pools": (
        lambda *images: [
            ops.pool(kind, x, (3, 2), **options)
            for x in (*images, ops.cast(images[1], I32), ops.cast(images[2], I32))
            for kind in ("max", "min", "add")
            for options in ({"stride": (2, 3)}, {"dilation": (2, 1), "padding": "same"})
        ],
        noise(2, 6, 7, 3),
        u8(2, 6, 7, 3),
        i16(2, 6, 7, 3),
    ),
    "convolutions": (
        lambda x, w: [
            ops.conv(x, w, stride=(2, 3), x_zero=200, w_zero=3) + noise(4, dtype=np.int32),
            ops.conv(x, constant(i8(6, 2, 2, 2)), dilation=(2, 1), padding="same", groups=2),
            ops.conv(x, constant(u8(8, 3, 3, 1)), padding="same", groups=4, x_zero=9, w_zero=128),
            ops.conv(ops.reshape(x, (2, 42, 4)), constant(i8(3, 5, 4)), stride=[4]),
            ops.conv(ops.reshape(x, (1, 2, 6, 7, 4)), constant(i8(3, 2, 2, 2, 4)), padding="same"),
            ops.conv(x, constant(i16(3, 2, 2, 4)), padding="same", x_zero=100),
            ops.conv_transpose(x, w, stride=(2, 3), before=(1, 0), extents=(11, 21), x_zero=5),
        ],
        u8(2, 6, 7, 4),
        i8(4, 3, 2, 4),
    ),
    "matrix products": (
        lambda a, b, c: [
            ops.matmul(a, ops.move_axis(a, 1, 2)),
            ops.matmul(a, constant(noise(4, 5))) + noise(5),
            ops.matmul(b, ops.move_axis(b, 1, 2), a_zero=-3, b_zero=7),
            ops.matmul(c, ops.move_axis(b, 1, 2), b_zero=7),
            ops.transpose(ops.matmul(c, constant(i8(4, 5)))),
        ],
        noise(2, 3, 4),
        i8(2, 3, 4),
        i16(2, 3, 4),
    ),
    "48-bit sums": (wide_accumulator, np.int16([[32767], [-32768], [5]]).repeat(600, 1)),
    "loop": (recurrence, 20 * noise(5, 2, 3), noise(3)),
    **{
        f"branch at {n}": (
            lambda x, test: ops.cond(test > 0, lambda: [x + 1], lambda: [ops.flip(x, [0])]),
            i16(4),
            np.int32([n]),
        )
        for n in (0, 1)
    },
    "variable": (running_total, u8(3)),
}


@pytest.mark.parametrize("case", CASES)
def test_primitives(case):
    function, *arrays = CASES[case]
    model = load_function(function, arrays, "reference")
    runs = [arrays] * (3 if case == "variable" else 1)
    expected = [model.run(arrays).values() for _ in runs]
    assert_same_results(export_function(function, arrays), runs, expected)


def test_every_node_that_tosa_cannot_express_is_named():
    def function(x, n):
        builders = {
            "fine": lambda: ops.softmax(x),
            "sorter": lambda: ops.argsort(x, 0, descending=False),
            "angle": lambda: ops.unary("atan", x),
            "other angle": lambda: ops.unary("atan", x + 1),
            "double": lambda: ops.cast(ops.cast(x, F64) * 3, F32),
            "repeats": lambda: ops.scatter_along(x, n, x, 0, "add"),
            "sized": lambda: ops.full([ops.sizes_of(n)[0] + 1], 0, F32),
            "unsigned": lambda: ops.cast(ops.cast(n, U32), F32),
            "warp": lambda: ops.host("Warp", lambda a: [a], [x], [(x.shape, F32)])[0],
        }
        for name, build in builders.items():
            with model_node(name, "Test"):
                results.append(build())
        return results

    results = []
    with pytest.raises(ef.ModelError) as raised:
        export_function(function, [noise(4), np.int32([0, 1, 1, 2])])
    assert set(str(raised.value).removeprefix("TOSA 1.0 cannot express ").split("; ")) == {
        'a sort, in node "sorter"',
        'the function atan, in node "angle", node "other angle"',
        'the type float64, in node "double"',
        'a scatter whose indices may repeat, in node "repeats"',
        'shapes or options that depend on data, in node "sized"',
        'integers that may not fit int32, in node "unsigned"',
        'the host function Warp, in node "warp"',
    }


def test_a_size_from_data_is_refused_where_an_element_uses_it():
    def function(x, sizes):
        with model_node("sized", "Test"):
            (size,) = ops.sizes_of(sizes)
        return apply(lambda element: element + E.as_expr(size).cast(element.dtype), x)

    with pytest.raises(ef.ModelError, match='depend on data, in node "sized"'):
        export_function(function, [np.int32([1, 2]), np.int32([2])])


def test_sizes_from_an_input_are_refused_although_zeros_do_not_fit():
    def function(x, sizes):
        with model_node("sized", "Test"):
            return ops.reshape(x, ops.sizes_of(sizes))

    with pytest.raises(ef.ModelError, match='depend on data, in node "sized"'):
        export_function(function, [noise(6), np.int32([2, 3])])


@pytest.mark.parametrize(
    "function, array, message",
    [
        (lambda x: x, np.int64([1]), 'fit int32, in input "x0", output "y0"'),
        (lambda x: ops.slice_axis(x, 0, 0, 0), noise(2), 'an empty tensor, in output "y0"'),
        (lambda x: x, noise(*[1] * 7), 'over 6 axes, in input "x0"'),
    ],
)
def test_interface_that_tosa_cannot_express(function, array, message):
    with pytest.raises(ef.ModelError, match=message):
        export_function(function, [array])


@pytest.mark.parametrize(
    "shapes, message",
    [({}, "dynamic shape"), ({"x": (1,)}, 'no input "x"'), ({"x0": (0,)}, "cannot be")],
)
def test_wrong_shapes(shapes, message):
    with pytest.raises(ef.InputError, match=message):
        export(FunctionFile(abs, [noise(1)]), shapes)


def test_a_deep_graph_needs_no_recursion():
    def chain(x):
        for n in range(1500):
            x = abs(x - n)
        return x

    assert opened(export_function(chain, [noise(2)])).operators["ABS"] == 1500
