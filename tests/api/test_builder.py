import math
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import edgefuse as ef
from edgefuse import ops
from tests.api.files import WIDTH, perceptron_bytes
from tests.backends import assert_matches
from tests.graphs import noise

X, W, BIAS = noise(2, 6, 7, 4), noise(5, 3, 3, 4), noise(5)
ROW = noise(4).astype(np.float64)


def windows(x, size, stride=1):
    return sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]


def convolved(x, stride=1):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.einsum("nhwcij,oijc->nhwo", windows(padded, 3, stride), W) + BIAS


def bilinear(x, size):
    for axis, new in zip((1, 2), size, strict=True):
        old = x.shape[axis]
        places = (np.arange(new) + 0.5) * old / new - 0.5
        x = np.apply_along_axis(lambda v, p=places: np.interp(p, np.arange(len(v)), v), axis, x)
    return x


def normalized(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def quantized(x):
    return np.clip(np.rint(x / np.float32(0.01)) + 3, -128, 127).astype(np.int8)


def numbers_first(n):
    return 7 // n + 7 % n + (6 & n) + (6 | n) + (6 ^ n) + (3 << n) + (99 >> n)


ERF = np.vectorize(math.erf)
CASES = {
    "conv2d": (lambda x: ops.conv2d(x, W, BIAS, padding="same"), convolved),
    "strided": (lambda x: ops.conv2d(x, W, BIAS, stride=2, padding=1), lambda x: convolved(x, 2)),
    "dense": (lambda x: ops.dense(x, W[:, 0, 0], BIAS), lambda x: x @ W[:, 0, 0].T + BIAS),
    "matmul": (
        lambda x: ops.matmul(x, ops.transpose(x, (0, 1, 3, 2))), lambda x: x @ x.swapaxes(2, 3),
    ),
    "max_pool2d": (lambda x: ops.max_pool2d(x, size=2), lambda x: windows(x, 2, 2).max((4, 5))),
    "average_pool2d": (
        lambda x: ops.average_pool2d(x, size=3, stride=1), lambda x: windows(x, 3).mean((4, 5)),
    ),
    "bilinear": (lambda x: ops.resize(x, size=(4, 11)), lambda x: bilinear(x, (4, 11))),
    "nearest": (
        lambda x: ops.resize(x, size=(3, 14), mode="nearest"), lambda x: x[:, 1::2].repeat(2, 2),
    ),
    "softmax": (lambda x: ops.softmax(x, axis=1), lambda x: np.exp(x) / np.exp(x).sum(1)[:, None]),
    "layer_norm": (lambda x: ops.layer_norm(x, ROW, 1.0), lambda x: normalized(x) * ROW + 1),
    "gelu": (ops.gelu, lambda x: x / 2 * (1 + ERF(x / 2**0.5))),
    "functions": (
        lambda x: ops.log(ops.exp(x) + ops.sigmoid(x)) + ops.sqrt(abs(ops.tanh(x))),
        lambda x: np.log(np.exp(x) + 1 / (1 + np.exp(-x))) + np.sqrt(abs(np.tanh(x))),
    ),
    "extremes": (
        lambda x: ops.clip(x, high=0.5) + ops.minimum(ROW, x) * ops.maximum(x, -1) - ops.relu(x),
        lambda x: x.clip(None, 0.5) + np.minimum(ROW, x) * np.maximum(x, -1) - x.clip(0),
    ),
    "where": (
        lambda x: ops.where((x > 0) & ~ops.equal(x, x[:1]), 1 / x, ROW - x),
        lambda x: np.where((x > 0) & (x != x[:1]), 1 / x, ROW - x),
    ),
    "quantize": (lambda x: ops.quantize(x, scale=0.01, zero_point=3), quantized),
    "dequantize": (
        lambda x: ops.dequantize(CASES["quantize"][0](x), scale=ROW, zero_point=3),
        lambda x: (quantized(x).astype(int) - 3) * ROW,
    ),
    "integers": (
        lambda x: ops.sum((ops.cast(x * 20, "int8") >> 1) // 3, axis=(1, 2)),
        lambda x: (((x * 20).astype(np.int8) >> 1) // 3).sum((1, 2), np.int32),
    ),
    "equality": (
        lambda x: (ops.relu(x) == 0) ^ (x != x[:1]), lambda x: (x.clip(0) == 0) ^ (x != x[:1]),
    ),
    "numbers first": (
        lambda x: numbers_first(ops.cast(abs(x), "int32") + 1),
        lambda x: numbers_first(abs(x).astype(np.int32) + 1),
    ),
    "reductions": (
        lambda x: ops.mean(x, axis=-1, keepdims=True) + ops.max(x),
        lambda x: x.mean(-1, keepdims=True) + x.max(),
    ),
    "argmax": (lambda x: ops.argmax(x, axis=2), lambda x: x.argmax(2)),
    "indexing": (lambda x: x[-1, None, ..., 1::2, ::-1], lambda x: x[-1, None, ..., 1::2, ::-1]),
    "joins": (
        lambda x: ops.reshape(ops.concat(ops.split(x, 2)[::-1], axis=1), (-1, 7)),
        lambda x: np.concatenate(np.split(x, 2, -1)[::-1], 1).reshape(-1, 7),
    ),
    "pad": (
        lambda x: ops.pad(x, [0, (1, 2), 1, 0], value=9),
        lambda x: np.pad(x, [(0, 0), (1, 2), (1, 1), (0, 0)], constant_values=9),
    ),
    "take": (lambda x: ops.take(x, [3, -1, 0], axis=2), lambda x: x[:, :, [3, -1, 0]]),
}  # fmt: skip


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_every_operator(backend):
    b = ef.Builder()
    x = b.input("x", X.shape)
    for name, (sketch, _) in CASES.items():
        b.output(name, sketch(x))
    model = pickle.loads(pickle.dumps(ef.load(b.graph(), backend)))
    results = model.run([X])
    for spec in model.outputs:
        expected = CASES[spec.name][1](X)
        expected = expected.astype(np.float32) if expected.dtype.kind == "f" else expected
        assert (spec.shape, spec.dtype) == (expected.shape, expected.dtype), spec.name
        assert_matches(results[spec.name], expected)


def test_branches_outputs_and_integers_fuse(kernel_backend):
    b = ef.Builder()
    y = ops.conv2d(b.input("x", X.shape), W, BIAS, padding="same")
    b.output("gated", ops.relu(y) * ops.sigmoid(y))
    b.output("positive", ops.cast(y > 0.25, "uint8") * 255)
    model = ef.load(b.graph(), kernel_backend)
    results, y = model.run([X]), convolved(X)
    assert_matches(results["gated"], y.clip(0) / (1 + np.exp(-y)))
    assert_matches(results["positive"], (y > 0.25).astype(np.uint8) * 255)
    assert len(model.plan.kernels) == 1
    assert {t.role for t in model.plan.tensors} >= {"user", "constant", "virtual"}


def test_a_model_inside_a_sketch_with_a_dynamic_axis():
    source, function = perceptron_bytes()
    b, offset = ef.Builder(), np.full(WIDTH, 128, np.float32)
    pixels = b.input("pixels", ("rows", WIDTH), "uint8")
    y = b.call(source, {"x": (ops.cast(pixels, "float32") - offset) / 128})["y"]
    b.output("y", ops.relu(y))
    offset[:] = 0
    model = pickle.loads(pickle.dumps(ef.load(b.graph(), "cpu")))
    assert (model.inputs[0].shape, model.outputs[0].shape) == (("rows", WIDTH), (None, WIDTH))
    for rows in (3, 9):
        data = noise(rows, WIDTH, dtype=np.uint8)
        expected = function((data.astype(np.float32) - 128) / 128).clip(0)
        assert_matches(model.run([data])["y"], expected)
    assert len(model.plan.kernels) <= 3


def test_each_call_has_its_own_state(models):
    path, x = models / "mnist_lstm_f32.tflite", np.abs(noise(1, 28, 28)) / 9
    b, alone = ef.Builder(), [ef.load(path, "reference") for _ in range(2)]
    image = b.input("x", x.shape)
    for n in range(2):
        b.output(f"y{n}", *b.call(path, [image * float(n + 1)]).values())
    model = ef.load(b.graph(), "reference")
    for _ in range(2):
        for n, y in enumerate(model.run([x]).values()):
            assert_matches(y, *alone[n].run([x * (n + 1)]).values())


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_host_function_s_sizes_may_depend_on_the_data(backend):
    def above(x, *, least):
        if np.isnan(x).any():
            raise ValueError("NaN")
        return x[x > least], np.int32(x.size)

    b = ef.Builder()
    kept, count = ef.host_op(above)(b.input("x", (6,)) * 2, least=1.0)
    b.output("y", kept + ops.cast(count, "float32"))
    model = ef.load(b.graph(), backend)
    assert model.outputs[0].shape == (None,)
    for start in (-2, 0, -9, -1, -2, -4):
        x = np.arange(start, start + 6, dtype=np.float32)
        assert_matches(model.run([x])["y"], (2 * x)[x > 0.5] + 6)
    with pytest.raises(ef.InputError, match="above failed: ValueError: NaN"):
        model.run([x * np.nan])


def scaled_model(source, scale, rows="rows"):
    b = ef.Builder()
    y = b.call(source, [b.input("x", (rows, WIDTH)) * scale])["y"]
    b.output("y", y + y[:, :1])
    return b.graph()


@pytest.mark.parametrize("rows", [3, "rows"])
def test_a_cached_sketch_is_neither_parsed_nor_compiled(rows, monkeypatch):
    (source, function), x, scale = perceptron_bytes(seed=5), noise(3, WIDTH), noise(WIDTH)
    cold = ef.load(scaled_model(source, scale, rows), "cpu")
    monkeypatch.setattr("edgefuse.source.origin.Origin._parse", None)
    monkeypatch.setattr("edgefuse.session.loader.Loader._compile", None)
    warm, y = ef.load(scaled_model(source, scale.copy(), rows), "cpu"), function(x * scale)
    assert warm.outputs == cold.outputs
    assert_matches(warm.run([x])["y"], y + y[:, :1])


def test_the_cache_tells_sketches_apart():
    x = noise(3, WIDTH)
    for seed, scale in [(5, 2.0), (6, 2.0), (6, 3.0), (6, noise(WIDTH)), (6, -noise(WIDTH))]:
        source, function = perceptron_bytes(seed=seed)
        y = function(x * scale)
        assert_matches(ef.load(scaled_model(source, scale, 3), "cpu").run([x])["y"], y + y[:, :1])


def test_a_host_function_sees_real_results_of_a_cached_call():
    (source, function), seen = perceptron_bytes(1), []
    for _ in range(2):
        b = ef.Builder()
        y = b.call(source, [b.input("x", (1, WIDTH))])["y"]
        ef.host_op(lambda y: seen.append(y) or y)(y)
        assert_matches(seen.pop(), function(np.ones((1, WIDTH), np.float32)))


MISTAKES = {
    "do not broadcast": lambda b, x: x + noise(3),
    "conv2d.*do not fit": lambda b, x: ops.conv2d(x, W[..., :3]),
    "padding must be": lambda b, x: ops.conv2d(x, W, padding="full"),
    "positional": lambda b, x: ops.softmax(x, 1),
    "/ takes floats": lambda b, x: ops.cast(x, "uint8") / 255,
    "0.5 is no uint8": lambda b, x: ops.cast(x, "uint8") * 0.5,
    "takes floats, not int32": lambda b, x: ops.exp(ops.cast(x, "int32")),
    "out of range": lambda b, x: x[5],
    "made of integers": lambda b, x: x[True],
    "no truth value": lambda b, x: bool(x),
    "different Builders": lambda b, x: x + ef.Builder().input("x", (1,)),
    'an input "x" already': lambda b, x: b.input("x", (1,)),
    "must not be negative": lambda b, x: b.input("z", (-1,)),
    "value of this Builder": lambda b, x: b.output("y", X),
    "matrix must be": lambda b, x: ops.warp_affine(x, np.eye(3), size=4),
    "do not fit scores": lambda b, x: ops.non_max_suppression(x[0, 0], x[0, :, 0, 0], limit=1),
    "cannot take 5 of 4": lambda b, x: ops.top_k(x, 5),
    "no output": lambda b, x: b.graph(),
    '"x" must have shape': lambda b, x: b.call(perceptron_bytes()[0], [x]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_where_it_is_made(message):
    b = ef.Builder()
    with pytest.raises(ef.InputError, match=message):
        MISTAKES[message](b, b.input("x", X.shape))
