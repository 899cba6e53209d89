"""Scales, zero points, ties and saturation, where arithmetic goes wrong."""

import numpy as np
import pytest

import edgefuse as ef
from tests.backends import assert_matches
from tests.importers.onnx.builder import Graph, integers, normal, optimized

SCALES = np.array([0.0002, 0.02, 0.001, 0.005], np.float32)


def dequantized(g, weights, axis):
    return g.DequantizeLinear(weights, SCALES, np.zeros(4, np.int8), axis=axis)


def test_per_channel_scales_follow_their_axis(backend):
    g = Graph()
    grid = 0.05, np.uint8(120)
    image = g.DequantizeLinear(g.input(integers(np.uint8, 1, 4, 4, 4)), *grid)
    rows = g.DequantizeLinear(g.input(integers(np.uint8, 4, 4)), *grid)
    results = (
        g.Conv(image, dequantized(g, integers(np.int8, 4, 1, 3, 3), 0), group=4),
        g.Gemm(rows, dequantized(g, integers(np.int8, 4, 4), 0), transB=1),
        g.MatMul(rows, dequantized(g, integers(np.int8, 4, 4), 1)),
    )
    spread = g.ConvTranspose(
        image, dequantized(g, integers(np.int8, 4, 4, 2, 2), 1), strides=[2, 2]
    )
    rounded = [g.QuantizeLinear(y, 0.11, np.uint8(128)) for y in results]
    g.check(backend, *rounded, spread, oracle=optimized)


def test_scales_along_the_axis_that_is_summed(quick_backend):
    g = Graph()
    rows = g.DequantizeLinear(g.input(integers(np.uint8, 4, 4)), 0.05, np.uint8(120))
    g.check(quick_backend, g.MatMul(rows, dequantized(g, integers(np.int8, 4, 4), 0)))


@pytest.mark.parametrize("given", ["constant", "input"])
def test_a_bias_at_the_end_of_int32_does_not_wrap_the_sum(backend, given):
    g = Graph()
    scales, limit = np.float32([1e-9, 1e-9, 0.001, 0.002]), np.iinfo(np.int32)
    steps = getattr(g, given)(np.int32([limit.max, limit.min, 900, -40]))
    bias = g.DequantizeLinear(steps, scales * np.float32(0.5), axis=0)

    def operands(x_shape, w_shape, axis):
        x = g.DequantizeLinear(g.input(integers(np.uint8, *x_shape)), 0.5, np.uint8(120))
        return x, g.DequantizeLinear(integers(np.int8, *w_shape), scales, axis=axis)

    results = (
        g.Conv(*operands((1, 3, 5, 5), (4, 3, 3, 3), 0), bias),
        g.ConvTranspose(*operands((1, 3, 2, 2), (3, 4, 2, 2), 1), bias),
        g.Gemm(*operands((9, 6), (4, 6), 0), bias, transB=1),
        g.Add(g.MatMul(*operands((9, 6), (6, 4), 1)), bias),
    )
    g.check(backend, *results, *(g.QuantizeLinear(y, 0.37, np.uint8(128)) for y in results))


def test_sums_too_long_for_int32(quick_backend):
    g = Graph()

    def brightest(make, *shape):
        return g.DequantizeLinear(make(np.full(shape, 255, np.uint8)), 2.0**-8, np.uint8(0))

    product = g.MatMul(brightest(g.input, 1, 34_000), brightest(g.constant, 34_000, 2))
    filtered = g.Conv(brightest(g.input, 1, 3800, 3, 3), brightest(g.constant, 2, 3800, 3, 3))
    mean = g.GlobalAveragePool(brightest(g.input, 1, 1, 2048, 4200))
    sums = [g.QuantizeLinear(y, 200.0, np.uint8(0)) for y in (product, filtered)]
    g.check(quick_backend, *sums, g.QuantizeLinear(mean, 0.1, np.uint8(0)))


@pytest.mark.parametrize("zero", [np.int8(-128), np.int8(37)])
def test_padding_is_the_zero_point(backend, zero):
    g = Graph()
    x, weights = g.input(integers(np.int8, 1, 3, 4, 4)), integers(np.int8, 2, 3, 3, 3)
    padded = g.QuantizeLinear(g.Pad(g.DequantizeLinear(x, 0.1, zero), [0, 0, 1, 1] * 2), 0.1, zero)
    filtered = g.QLinearConv(x, 0.1, zero, weights, 0.01, np.int8(0), 0.7, zero, pads=[1] * 4)
    g.check(backend, padded, filtered)


def test_rounding_on_the_way_to_an_integer(backend):
    g = Graph()
    pixels = g.input(np.arange(256, dtype=np.float32))
    unit = g.Sub(g.Div(pixels, 127.5), 1.0)
    g.check(
        backend,
        g.QuantizeLinear(unit, 2 / 255, np.uint8(128)),
        g.QuantizeLinear(g.Div(pixels, 255.0), 1 / 255, np.int8(-128)),
        g.QuantizeLinear(g.Sub(pixels, 128.0), 2.0, np.int8(1)),
        g.QuantizeLinear(g.Mul(pixels, 0.15), 0.3, np.uint8(0)),
    )


@pytest.mark.parametrize("opset", [21, 23])
def test_the_precision_of_quantizing_halves(quick_backend, opset):
    if opset >= 23:
        pytest.importorskip("onnxruntime", "1.31")  # 1.30 still divides in float32.
    g = Graph(opset)
    x = g.input((normal(999) * 5).astype(np.float16))
    g.check(quick_backend, g.QuantizeLinear(x, np.float16(0.0437), np.int8(3)))


def test_ties_in_requantization(backend):
    g = Graph()
    values = np.arange(256, dtype=np.uint8)
    column, row = g.input(values[:, None]), g.input(values[None, :])
    operands = column, 0.02, np.uint8(7), row, 0.03, np.uint8(130)
    g.check(
        backend,
        g.QLinearMatMul(*operands, 0.06, np.uint8(128)),
        g.microsoft("QLinearAdd", *operands, 0.04, np.uint8(101)),
        g.microsoft("QLinearMul", *operands, 0.06, np.uint8(101)),
    )


def test_saturating_functions_give_no_nan(backend):
    g = Graph()
    x = g.input(np.array([-1e4, -100, 100, 1e4], np.float32))
    growing = g.Gelu(x), g.Gelu(x, approximate="tanh"), g.Softplus(x), g.Mish(x), g.Elu(x)
    bounded = g.Tanh(x), g.Sigmoid(x), g.Softmax(x), *(g.Div(y, x) for y in growing)
    g.check(backend, g.Concat(*bounded, axis=0), g.LogSoftmax(x))


def test_norms_of_values_far_from_zero(backend):
    g = Graph()
    ones = g.input(np.ones(100_000, np.float16))
    x = g.input((normal(2, 64) * 20 + 300).astype(np.float16))
    norm = g.LayerNormalization(x, np.ones(64, np.float16))
    g.check(backend, g.ReduceMean(ones), norm, tolerance=2**-10)


@pytest.mark.parametrize("length", [20, 521, 522])
def test_a_real_signal_has_no_imaginary_part_at_either_end(quick_backend, length):
    """The sign of any noise there would choose between phases of -pi and pi."""
    g = Graph()
    signal = normal(9, length, 1)
    spectrum = g.DFT(g.input(signal), None, 1, onesided=1)
    (actual,) = ef.load(g.file(spectrum), quick_backend, cache=False).run(g.feeds).values()
    expected = np.fft.rfft(signal[..., 0].astype(np.float64))
    assert_matches(actual, np.stack([expected.real, expected.imag], -1).astype(np.float32))
    np.testing.assert_array_equal(actual[..., 1] == 0, expected.imag == 0)
    assert not np.signbit(actual[..., 1][expected.imag == 0]).any()
