import itertools

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import edgefuse as ef
from tests.importers.tflite.builder import options
from tests.importers.tflite.layers import SCHEMES, layer_operands
from tests.importers.tflite.oracle import LiteRT
from tests.importers.tflite.variations import ACTIVATIONS, Cases, cases


@cases(scheme=SCHEMES)
def test_fully_connected(graph, scheme):
    shapes = [((1, 4), 1), ((2, 3, 4, 2), 17), ((2, 3, 32), 5), ((1, 700), 3), ((50, 20), 33)]
    for n, (shape, units) in enumerate(shapes):
        depth = 8 if n == 1 else shape[-1]
        x, w, bias, output = layer_operands(graph, scheme, shape, (units, depth))
        table = options(
            "FullyConnected",
            fused_activation_function=ACTIVATIONS[n % 4],
            keep_num_dims=n == 2,
            asymmetric_quantize_inputs=n % 2 == 0,
        )
        operands = [x, w, None if n == 3 else bias]
        graph.case("FULLY_CONNECTED", operands, table=table, label=n, version=9, **output)


@cases(dtype=["uint8", "int8", "int16"])
def test_fully_connected_ties(graph, dtype):
    """A weight of one step, and multipliers that put many products on or beside a half."""
    info = np.iinfo(dtype)
    middle, kind = (128, dtype) if dtype == "uint8" else (0, "int8")
    levels = np.arange(max(info.min, -999), min(info.max, 999) + 1).astype(dtype)[:, None]
    x = graph.input(levels, scale=1.0, zero_point=middle)
    for weight_scale, scale in [(1, 0.4), (0.1, 1), (1, 6), (0.3, 0.6), (1, 4)]:
        w = graph.constant(np.ones((1, 1), kind), scale=weight_scale)
        table = options("FullyConnected")
        graph.case(
            "FULLY_CONNECTED",
            [x, w, None],
            dtype,
            table,
            label=scale,
            scale=scale,
            zero_point=middle,
        )


@cases(scheme=["int4", "int2", "hybrid-int4"])
def test_layers_large_enough_to_stay_packed(graph, scheme):
    for shape, units in [((7, 300), 61), ((1, 1024), 16)]:
        *operands, output = layer_operands(graph, scheme, shape, (units, shape[-1]))
        table = options("FullyConnected", asymmetric_quantize_inputs=units == 61)
        graph.case("FULLY_CONNECTED", operands, table=table, label=units, version=9, **output)


def blockwise(graph, units, depth):
    scales = graph.constant(graph.random((units, depth // 32), "float16", 0.01, 0.2))
    w = graph.constant(graph.random((units, depth), "int8", -7, 7), "int4")
    graph.graph.tensors[w].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales=scales, zeroPoints=-1, blockSize=32),
    )
    return w


@cases(kernels={"reference": False})
def test_blockwise_weights(graph):
    x, bias = graph.operand((3, 96), "float32"), graph.constant(graph.random((8,)))
    operands = [x, blockwise(graph, 8, 96), bias]
    graph.case("FULLY_CONNECTED", operands, "float32", options("FullyConnected"), version=12)


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_blockwise_weights_stay_packed(name, kernel_backend):
    graph, is_table = Cases(), name == "EMBEDDING_LOOKUP"
    x = graph.input(np.int32([3, 0])) if is_table else graph.operand((1, 256), "float32")
    table = None if is_table else options("FullyConnected")
    graph.case(name, [x, blockwise(graph, 512, 256)], "float32", table)
    plan = ef.load(graph.build(), kernel_backend).plan
    assert 0 < sum(x.nbytes for x in plan.tensors if x.role == "constant") < 0.65 * 512 * 256


@cases(
    types=[
        "float32 float32 float32",
        "float32 int8 float32",
        "int8 int8 int8",
        "int8 int8 int32",
        "int16 int16 int16",
    ]
)
def test_batch_matmul(graph, types):
    left, right, output = types.split()
    batches = [((), ()), ((2, 1), (3,)), ((3,), ()), ((1, 3), (1, 3))]
    flips = itertools.product((False, True), repeat=2)
    for (outer, inner), (adj_x, adj_y) in zip(batches, flips, strict=True):
        a = graph.operand((*outer, *(5, 9)[:: 1 - 2 * adj_x]), left)
        shape = (*inner, *(9, 7)[:: 1 - 2 * adj_y])
        if left == right:
            b = graph.operand(shape, right)
        else:
            b = graph.constant(graph.random(shape, right, -127), scale=0.01)
        table = options("BatchMatMul", adj_x=adj_x, adj_y=adj_y, asymmetric_quantize_inputs=adj_y)
        graph.case(
            "BATCH_MATMUL", [a, b], output, table, label=outer, **graph.quantization(output, 40)
        )


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "CONV_2D"])
def test_weights_with_a_zero_point_for_each_channel(name):
    """Circle's quantizer writes these. LiteRT is asked about one channel at a time."""
    rng, shape = np.random.default_rng(0), (1, 1, 9) if name == "CONV_2D" else (9,)
    x, w = (rng.integers(0, 256, (count, *shape), np.uint8) for count in (50, 3))
    scales, zero_points = np.float32([0.01, 0.002, 0.004]), np.array([90, 128, 171])

    def layer(part):
        graph = Cases()
        operands = [
            graph.input(x, scale=0.02, zero_point=120),
            graph.constant(w[part], scale=scales[part], zero_point=zero_points[part]),
            graph.constant([0] * len(w[part]), scale=scales[part] * np.float32(0.02)),
        ]
        table = options("Conv2D", stride_h=1, stride_w=1) if name == "CONV_2D" else None
        graph.case(name, operands, "uint8", table, scale=0.05, zero_point=128)
        return graph.build()

    (actual,) = ef.load(layer(slice(3)), "reference").run([x]).values()
    for n in range(3):
        (expected,) = LiteRT(layer(slice(n, n + 1))).run({"t0": x}).values()
        np.testing.assert_array_equal(actual[..., n : n + 1], expected)
