import numpy as np

import edgefuse as ef
from tests.importers.tflite.builder import options
from tests.importers.tflite.oracle import LiteRT
from tests.importers.tflite.variations import QUANTIZED, Cases, cases

TYPES = ["float32", *QUANTIZED, "int64"]


@cases()
def test_reshape(graph):
    x = graph.operand((2, 3, 4), "float32")
    graph.case("RESHAPE", [x], "float32", options("Reshape", new_shape=[4, -1]))
    graph.case(
        "RESHAPE", [graph.operand((1, 1), "bool")], "bool", options("Reshape", new_shape=[0])
    )
    graph.case("RESHAPE", [x, graph.input(np.array([-1, 2, 1], np.int32))], "float32")
    graph.case(
        "RESHAPE", [x, graph.constant([3, 8])], "float32", options("Reshape", new_shape=[24])
    )


@cases(dtype=[*TYPES, "bool"])
def test_concatenation(graph, dtype):
    declared = graph.quantization(dtype)
    a, b, c = (graph.operand((2, 3, n), dtype, **declared) for n in (3, 5, 1))
    for parts, axis in [([a, a], 0), ([b, a], 2), ([b], 1), ([a, b, c], -1)]:
        graph.case("CONCATENATION", parts, dtype, options("Concatenation", axis=axis), **declared)


@cases()
def test_concatenation_requantizes_uint8(graph):
    parts = [graph.every_level("uint8") for _ in range(4)]
    table = options("Concatenation", axis=0)
    graph.case("CONCATENATION", parts, "uint8", table, **graph.parameters_of(parts[1]))


def test_concatenation_requantizes_int8_alike():
    """LiteRT refuses these parts, so it is asked about the same reals in uint8."""

    def joined(dtype, offset):
        graph, levels = Cases(), (np.arange(256) + offset).astype(dtype)
        parts = [graph.input(levels, scale=scale, zero_point=100 + offset) for scale in (0.3, 0.07)]
        graph.case("CONCATENATION", parts, dtype, scale=0.11, zero_point=90 + offset)
        return graph

    signed, unsigned = joined("int8", -128), joined("uint8", 0)
    (actual,) = ef.load(signed.build(), "reference").run(signed.feeds).values()
    (expected,) = LiteRT(unsigned.build()).run(unsigned.feeds).values()
    np.testing.assert_array_equal(actual.astype(int) + 128, expected)


@cases(dtype=TYPES)
def test_pad(graph, dtype):
    declared = graph.quantization(dtype)
    x = graph.operand((1, 4, 5, 3), dtype, **declared)
    fill = graph.random((1,), dtype)
    amounts = graph.constant([[1, 0], [2, 1], [0, 3], [0, 0]], "int64")
    graph.case("PADV2", [x, amounts, graph.constant(fill, **declared)], dtype, **declared)
    graph.case("PADV2", [x, amounts, graph.input(fill, **declared)], dtype, **declared)
    graph.case("PAD", [x, graph.constant([[0, 0], [0, 0], [0, 0], [0, 5]])], dtype, **declared)


@cases(dtype=["int32", "float32", "int8"])
def test_only_quantized_tensors_are_padded_with_their_zero_point(graph, dtype):
    for zero_point in (-128, 37):
        declared = {"scale": 0.1, "zero_point": zero_point}
        x = graph.operand((3, 4, 2), dtype, **declared)
        graph.case("PAD", [x, graph.constant([[1, 2], [3, 0], [0, 0]])], dtype, **declared)
        blocks = [x, graph.constant([2]), graph.constant([[1, 3]])]
        graph.case("SPACE_TO_BATCH_ND", blocks, dtype, **declared)
