from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import ACTIVATIONS, QUANTIZED, SAME, VALID, cases

WINDOWS = [
    ((7, 7), (1, 1), VALID),
    ((4096, 4096), (1, 1), SAME),
    ((1, 1), (3, 3), SAME),
    ((2, 2), (3, 3), SAME),
    ((9, 2), (1, 2), SAME),
    ((2, 3), (2, 1), VALID),
    ((3, 3), (2, 2), SAME),
]


@cases(dtype=["float32", *QUANTIZED])
def test_pooling(graph, dtype):
    declared = graph.quantization(dtype, 8)
    x = graph.operand((2, 7, 7, 5), dtype, **declared)
    for name in ["L2_POOL_2D"] * (dtype == "float32") + ["MAX_POOL_2D", "AVERAGE_POOL_2D"]:
        for n, (size, stride, padding) in enumerate(WINDOWS):
            table = options(
                "Pool2D",
                filter_height=size[0],
                filter_width=size[1],
                stride_h=stride[0],
                stride_w=stride[1],
                padding=padding,
                fused_activation_function=ACTIVATIONS[n % 4],
            )
            graph.case(name, [x], dtype, table, label=n, **declared)
