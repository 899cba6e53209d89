from tests.importers.tflite.variations import QUANTIZED, cases

RELATIONS = "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"


@cases(dtype=["float32", "float16", *QUANTIZED, "int32", "int64"])
def test_comparisons(graph, dtype):
    """The small scales make LiteRT take different reals for equal."""
    for reach in (4, 0.2) if dtype in QUANTIZED else (4,):
        data = graph.random((60,), dtype)
        inputs = [graph.input(x, **graph.quantization(dtype, reach)) for x in (data, data[:, None])]
        for name in RELATIONS:
            graph.case(name, inputs, "bool", label=reach)


@cases()
def test_logic(graph):
    a, b = graph.operand((4, 1, 5), "bool"), graph.operand((6, 5), "bool")
    graph.case("LOGICAL_NOT", [a], "bool")
    for name in ("EQUAL", "NOT_EQUAL", "LOGICAL_AND", "LOGICAL_OR"):
        graph.case(name, [a, b], "bool")
