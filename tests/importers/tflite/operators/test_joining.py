import numpy as np

import edgefuse as ef
from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import assert_cases_equal_litert, moved, random_input, several
from tests.importers.tflite.oracle import LiteRT
from tests.importers.tflite.variations import QUANTIZED, Cases, cases


@cases(dtype=["float32", *QUANTIZED, "int64", "bool"])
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


def test_stacking_and_splitting(backend):
    g = GraphBuilder()
    for dtype in ("int32", "int16", "uint8", "float32", "int8"):
        x, y = (random_input(g, (2, 6, 3), dtype) for _ in range(2))
        for axis in (0, -1, 2):
            moved(g, "PACK", [x, y, x], dtype, options("Pack", values_count=3, axis=axis))
        for axis, count in ((0, 2), (-1, 3)):
            several(g, "UNPACK", [x], [dtype] * count, options("Unpack", num=count, axis=axis))
        several(g, "SPLIT", [g.constant(-2), x], [dtype] * 3, options("Split", num_splits=3))
        inputs = [x, g.constant([1, -1, 0, 2]), g.constant(1)]
        several(g, "SPLIT_V", inputs, [dtype] * 4, options("SplitV", num_splits=4))
    assert_cases_equal_litert(g, backend)
