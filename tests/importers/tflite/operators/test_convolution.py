import math

import numpy as np

from tests.importers.tflite.builder import options
from tests.importers.tflite.layers import SCHEMES, layer_operands
from tests.importers.tflite.variations import ACTIVATIONS, SAME, VALID, cases

GEOMETRIES = [
    # image, channels in, channels out, window, stride, dilation, padding
    ((7, 7), 1, 3, (1, 1), (3, 3), (1, 1), SAME),
    ((7, 7), 3, 6, (2, 2), (3, 3), (1, 1), SAME),
    ((9, 8), 5, 5, (3, 2), (1, 1), (2, 3), SAME),
    ((8, 9), 2, 2, (2, 4), (2, 1), (1, 1), VALID),
    ((5, 7), 17, 17, (3, 3), (1, 1), (1, 1), SAME),
]


def schemes_but(unsupported):
    """Those that LiteRT has for an operator."""
    return [scheme for scheme in SCHEMES if scheme not in ("int2", *unsupported.split())]


def window_options(name, n, stride, padding, dilation=None, **fields):
    if dilation:
        fields |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    return options(
        name,
        stride_h=stride[0],
        stride_w=stride[1],
        padding=padding,
        fused_activation_function=ACTIVATIONS[n % 4],
        **fields,
    )


@cases(scheme=schemes_but(""))
def test_conv_2d(graph, scheme):
    for n, (image, inputs, outputs, window, stride, dilation, padding) in enumerate(GEOMETRIES):
        *operands, output = layer_operands(
            graph, scheme, (2, *image, inputs), (outputs, *window, inputs)
        )
        table = window_options("Conv2D", n, stride, padding, dilation)
        graph.case("CONV_2D", operands, table=table, label=n, **output)


@cases(scheme=["float", "uint8", "per-channel", "int16", "hybrid-per-channel"])
def test_grouped(graph, scheme):
    *operands, output = layer_operands(graph, scheme, (1, 5, 6, 6), (9, 3, 3, 2))
    graph.case("CONV_2D", operands, table=window_options("Conv2D", 0, (1, 2), SAME), **output)


@cases(scheme=schemes_but("int16-short-bias int16-int4 hybrid hybrid-int4"))
def test_depthwise(graph, scheme):
    """The first two geometries have depth multipliers of 3 and 2."""
    for n, (image, inputs, outputs, window, stride, dilation, padding) in enumerate(GEOMETRIES):
        *operands, output = layer_operands(
            graph, scheme, (2, *image, inputs), (1, *window, outputs), 3
        )
        table = window_options(
            "DepthwiseConv2D", n, stride, padding, dilation, depth_multiplier=outputs // inputs
        )
        graph.case("DEPTHWISE_CONV_2D", operands, table=table, label=n, **output)


@cases()
def test_padding_stands_for_the_zero_point(graph):
    for zero_point in (-128, 37):
        for name, shape, axis in [
            ("DepthwiseConv2D", (1, 3, 3, 3), 3),
            ("Conv2D", (5, 3, 3, 3), 0),
        ]:
            *operands, output = layer_operands(
                graph, "per-channel", (1, 4, 4, 3), shape, axis, scale=0.02, zero_point=zero_point
            )
            table = window_options(name, 0, (1, 1), SAME, **{"depth_multiplier": 1} if axis else {})
            graph.case("DEPTHWISE_" * bool(axis) + "CONV_2D", operands, table=table, **output)


def shrunk(image, window, stride, padding):
    cut = [0 if padding == SAME else size - 1 for size in window]
    return [math.ceil((n - lost) / step) for n, lost, step in zip(image, cut, stride, strict=True)]


@cases(scheme=schemes_but("int4 int16-int4 hybrid-int4"))
def test_transposed(graph, scheme):
    geometries = [*GEOMETRIES[:2], GEOMETRIES[3], ((6, 8), 5, 3, (3, 4), (2, 2), None, SAME)]
    for n, (image, inputs, outputs, window, stride, _, padding) in enumerate(geometries):
        small = shrunk(image, window, stride, padding)
        x, w, bias, output = layer_operands(
            graph, scheme, (2, *small, inputs), (outputs, *window, inputs)
        )
        operands = [graph.constant([2, *image, outputs]), w, x, *[bias] * bool(n)]
        table = window_options("TransposeConv", n + 1, stride, padding)
        graph.case("TRANSPOSE_CONV", operands, table=table, label=n, **output)


@cases()
def test_three_dimensions(graph):
    volume, window = (5, 6, 7), (2, 3, 2)
    for n, (stride, dilation, padding) in enumerate(
        [((1, 1, 1), (2, 1, 3), SAME), ((2, 1, 3), (1, 1, 1), VALID), ((1, 2, 2), (1, 1, 1), SAME)]
    ):
        steps = {"stride_d": stride[0], "dilation_d_factor": dilation[0]}
        table = window_options("Conv3D", n, stride[1:], padding, dilation[1:], **steps)
        x, w, bias, output = layer_operands(graph, "float", (2, *volume, 3), (*window, 3, 4), 4)
        graph.case("CONV_3D", [x, w, bias], table=table, **output)
        small = graph.operand((2, *shrunk(volume, window, stride, padding), 4), "float32")
        operands = [graph.constant([2, *volume, 3]), w, small, graph.constant(graph.random((3,)))]
        graph.case("CONV_3D_TRANSPOSE", operands, table=table, **output)


@cases(kernels={"xnnpack": True})
def test_mediapipe_transposed(graph):
    for window, stride, padding in [
        ((3, 2), (2, 1), VALID),
        ((4, 4), (2, 2), SAME),
        ((2, 2), (2, 2), SAME),
    ]:
        *operands, _ = layer_operands(graph, "float", (1, 4, 6, 3), (5, *window, 3))
        size = [n * s + (k - s) * padding for n, k, s in zip((4, 6), window, stride, strict=True)]
        fields = np.array([padding + 1, *stride[::-1]], "<i4").tobytes()
        y = graph.tensor("float32", (1, *size, 5))
        graph.output(graph.add("Convolution2DTransposeBias", operands, y, custom=fields))


@cases(kernels={"xnnpack": True})
def test_mediapipe_pooling(graph):
    fields = np.array([VALID + 1, 2, 2, 2, 2, 0, 0, 0, 0, 0], "<i4").tobytes()
    pooled, places = (graph.tensor("float32", (1, 3, 4, 5)) for _ in range(2))
    x = graph.operand((1, 6, 8, 5), "float32", 0.1, 2)
    graph.add("MaxPoolingWithArgmax2D", [x], [pooled, places], custom=fields)
    y = graph.tensor("float32", (1, 6, 8, 5))
    graph.output(pooled, graph.add("MaxUnpooling2D", [pooled, places], y, custom=fields))
