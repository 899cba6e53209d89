import numpy as np

from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import BYTES, QUANTIZED, cases

ALL = ["float32", *QUANTIZED]
REACHES = 0.3, 3, 7, 40


@cases(dtype=ALL)
def test_clamps(graph, dtype):
    for name in ["RELU", "RELU6", *["RELU_N1_TO_1", "RELU_0_TO_1"] * (dtype != "int16")]:
        x = graph.every_level(dtype, **graph.quantization(dtype, 8))
        graph.case(name, [x], dtype, **graph.parameters_of(x))
        graph.case(name, [x], dtype, **graph.quantization(dtype, graph.pick(2, 20)))


@cases(dtype=ALL)
def test_leaky_relu(graph, dtype):
    for alpha in (0.0, 1.7, -0.3, 0.2):
        x, table = graph.every_level(dtype), options("LeakyRelu", alpha=alpha)
        graph.case("LEAKY_RELU", [x], dtype, table, label=alpha, **graph.quantization(dtype))


@cases(dtype=ALL)
def test_prelu(graph, dtype):
    for shape in [(2, 5, 6, 7), (5, 1, 1), (1, 1, 7)]:
        inputs = [
            graph.operand((2, 5, 6, 7), dtype),
            graph.operand(shape, dtype.replace("16", "8")),
        ]
        graph.case("PRELU", inputs, dtype, **graph.quantization(dtype, 8))


@cases()
def test_prelu_divides_its_scales_in_float64(graph):
    x = graph.every_level("int8", scale=0.03649819)
    slope = graph.input(np.array([99], np.int8), scale=0.0052699773)
    graph.case("PRELU", [x, slope], "int8", scale=0.021601694)


@cases(dtype=ALL)
def test_logistic_and_tanh(graph, dtype):
    steps = 32768 if dtype == "int16" else 256
    lowest = {"int8": -128}.get(dtype, 0)
    fixed = {
        "LOGISTIC": {"scale": 1 / steps, "zero_point": lowest},
        "TANH": {
            "scale": 2**-15 if dtype == "int16" else 2**-7,
            "zero_point": 128 * (dtype == "uint8"),
        },
    }
    powers_of_two = [{"scale": 2.0**n} for n in (-13, -12, -11, -10)] * (dtype == "int16")
    for declared in [*powers_of_two, *(graph.quantization(dtype, reach) for reach in REACHES)]:
        x = graph.every_level(dtype, **declared)
        for name, output in fixed.items():
            graph.case(name, [x], dtype, label=declared, **(output if declared else {}))


@cases(dtype=["float32", *BYTES])
def test_smooth_rectifiers(graph, dtype):
    kinds = [("GELU", options("Gelu", approximate=choice)) for choice in (False, True)]
    kinds += [("ELU", None)] * (dtype != "uint8") + [("HARD_SWISH", None)]
    for reach in REACHES if dtype in BYTES else [1]:
        x = graph.every_level(dtype, **graph.quantization(dtype, reach))
        for name, table in kinds:
            graph.case(name, [x], dtype, table, label=reach, **graph.quantization(dtype, reach))


@cases()
def test_int16_gelu(graph):
    for reach in REACHES:
        x = graph.every_level("int16", **graph.quantization("int16", reach))
        graph.case("GELU", [x], "int16", options("Gelu"), **graph.quantization("int16", reach))


@cases()
def test_float_hard_swish_between_int16_tensors(graph):
    real = graph.add("DEQUANTIZE", [graph.every_level("int16")], graph.tensor("float32"))
    y = graph.add("HARD_SWISH", [real], graph.tensor("float32"))
    graph.case("QUANTIZE", [y], "int16", **graph.quantization("int16"))


@cases()
def test_saturating_functions_give_no_nan(graph):
    for value in (100, 1e4):
        x = graph.input(np.array([[-value, value, 0, value]], np.float32))
        for name in ("TANH", "LOGISTIC", "ELU", "HARD_SWISH", "LOG_SOFTMAX"):
            graph.case(name, [x], "float32")
        graph.case("SOFTMAX", [x], "float32", options("Softmax", beta=1.0))
        for choice in (False, True):
            graph.case("GELU", [x], "float32", options("Gelu", approximate=choice))


@cases(tolerance=1e-3)
def test_float16(graph):
    for name in ("TANH", "LOGISTIC", "GELU"):
        graph.case(name, [graph.every_level("float16")], "float16")
