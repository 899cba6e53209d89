from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import assert_cases_equal_litert
from tests.importers.tflite.variations import QUANTIZED, cases


@cases(dtype=["float32", *QUANTIZED, "int64"])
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


def test_padding_and_dilation(backend):
    g = GraphBuilder()
    for dtype in ("int8", "int32", "float32"):
        x, fill = g.input(g.random((3, 4, 2), dtype)), g.input(g.random((), dtype))
        g.case("DILATE", [x, g.constant([2, 1, 3]), fill], dtype)
        for low, high, interior in (
            ([1, 0, 2], [0, 3, 1], [0, 0, 0]),
            ([-1, 2, 0], [1, -3, 0], [2, 1, 0]),
        ):
            table = options(
                "StablehloPad",
                edge_padding_low=low,
                edge_padding_high=high,
                interior_padding=interior,
            )
            g.case("STABLEHLO_PAD", [x, fill], dtype, table)
    assert_cases_equal_litert(g, backend)
