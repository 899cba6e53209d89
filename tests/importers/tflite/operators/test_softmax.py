import numpy as np

from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import BYTES, cases

ROWS = [((4, 1), 4), ((3, 400), 20), ((60, 2), 0.3), ((30, 5), 100), ((2, 30, 10), 5)]
"""Shapes, and how far the inputs reach."""


@cases(
    types=[
        "float32 float32",
        "uint8 uint8",
        "int8 int8",
        "int8 int16",
        "uint8 int16",
        "int16 int16",
    ]
)
def test_softmax(graph, types):
    source, output = types.split()
    if source in BYTES:
        info = np.iinfo(output)
        declared = {"scale": 2.0**-info.bits, "zero_point": info.min}
    else:
        declared = {"scale": 2.0**-15} if source == "int16" else {}
    for shape, reach in ROWS:
        x = graph.operand(shape, source, **graph.quantization(source, reach))
        table = options("Softmax", beta=graph.pick(1.0, 0.4, 2.5))
        graph.case("SOFTMAX", [x], output, table, label=shape, **declared)


@cases(dtype=["float32", *BYTES])
def test_log_softmax(graph, dtype):
    declared = {"scale": 1 / 16, "zero_point": np.iinfo(dtype).max} if dtype in BYTES else {}
    for shape, reach in ROWS:
        x = graph.operand(shape, dtype, **graph.quantization(dtype, reach))
        graph.case("LOG_SOFTMAX", [x], dtype, label=shape, **declared)


@cases(tolerance=1e-3)
def test_float16(graph):
    x = graph.operand((9, 10), "float16")
    graph.case("SOFTMAX", [x], "float16", options("Softmax", beta=1.0))
