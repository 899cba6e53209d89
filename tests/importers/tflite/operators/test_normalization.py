import numpy as np

from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import BYTES, cases


@cases(dtype=["float32", *BYTES])
def test_l2_normalization(graph, dtype):
    output = {"scale": 1 / 128, "zero_point": 128 * (dtype == "uint8")} if dtype in BYTES else {}
    for shape in [(60, 1), (2, 9, 9, 3), (3, 900), (90, 17)]:
        declared, data = graph.quantization(dtype), graph.random(shape, dtype)
        data[0] = declared.get("zero_point", 0)
        x = graph.input(data, **declared)
        graph.case("L2_NORMALIZATION", [x], dtype, options("L2Norm"), label=shape, **output)


@cases(kernels={"reference": False})
def test_local_response_normalization(graph):
    """LiteRT's reference kernel drops the last channel of each window; its fast one does not."""
    x = graph.input(graph.random((2, 3, 3, 7)) * np.float32(3))
    for radius, beta in [(0, 1.0), (20, 0.5), (2, 0.75)]:
        table = options("LocalResponseNormalization", radius=radius, bias=2, alpha=0.3, beta=beta)
        graph.case("LOCAL_RESPONSE_NORMALIZATION", [x], "float32", table)
