import numpy as np

from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import BYTES, QUANTIZED, cases

REQUANTIZED = {
    "uint8": QUANTIZED,
    "int8": QUANTIZED,
    "int16": ["int8", "int16", "int32"],
    "int32": ["int8", "int16"],
}


@cases(dtype=QUANTIZED)
def test_quantize_pixels_and_ties(graph, dtype):
    pixels = np.arange(256, dtype=np.float32)
    offset = {"uint8": 128}.get(dtype, 0)
    for data, scale in [
        (pixels / 255, 1 / 255),
        (pixels / 127.5 - 1, 2 / 255),
        (pixels / 127.5 - 1, 1 / 128),
        ((pixels - 127.5) / 4, 1 / 4),
        ((pixels - 127.5) * np.float32(0.1), 0.1),
        ((pixels - 128) * 999, 0.7),
    ]:
        graph.case("QUANTIZE", [graph.input(data)], dtype, scale=scale, zero_point=offset)


@cases(dtype=REQUANTIZED)
def test_requantize(graph, dtype):
    declared = graph.quantization(dtype) or {"scale": 1e-4}
    x = graph.operand((999,), dtype, **declared)
    for output in REQUANTIZED[dtype]:
        zero_point = {"uint8": 130, "int8": -3}.get(output, 0)
        for scale in (declared["scale"], declared["scale"] * 2):
            graph.case("QUANTIZE", [x], output, label=output, scale=scale, zero_point=zero_point)
        graph.case(
            "QUANTIZE", [x], output, label=output, **graph.quantization(output) or {"scale": 1e-5}
        )


@cases(dtype=QUANTIZED)
def test_dequantize(graph, dtype):
    graph.case("DEQUANTIZE", [graph.every_level(dtype)], "float32")


@cases(dtype=BYTES)
def test_per_channel(graph, dtype):
    for axis, count in enumerate((3, 4, 5)):
        declared = {
            "scale": np.geomspace(0.002, 0.2, count),
            "zero_point": graph.random((count,), dtype),
            "axis": axis,
        }
        graph.case("DEQUANTIZE", [graph.operand((3, 4, 5), dtype, **declared)], "float32")
        graph.case(
            "QUANTIZE", [graph.operand((3, 4, 5), "float32")], dtype, shape=(3, 4, 5), **declared
        )


@cases()
def test_small_weights(graph):
    """An odd count ends in the middle of a byte."""
    x = graph.operand((3, 5), "float32")
    for dtype, low, high in [
        ("int2", -2, 1),
        ("uint4", 0, 15),
        ("int4", -8, 7),
        ("float16", -2, 2),
    ]:
        if dtype == "float16":
            w = graph.constant(graph.random((3, 5), dtype))
        else:
            w = graph.constant(graph.random((3, 5), "int8", low, high), dtype, scale=0.3)
        real = graph.add("DEQUANTIZE", [w], graph.tensor("float32"))
        graph.case("MUL", [x, real], "float32", label=dtype)


@cases()
def test_fake_quant(graph):
    x = graph.operand((999,), "float32", -4, 4)
    for low, high, bits in [(-3, 3, 8), (0.5, 2, 4), (-2, -1, 3), (-0.9, 3.1, 16)]:
        table = options("FakeQuant", min=low, max=high, num_bits=bits)
        graph.case("FAKE_QUANT", [x], "float32", table)


@cases()
def test_cast(graph):
    types = ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64"]
    types += ["float16", "float64", "float32"]
    for source, target in zip(
        types * 2, np.roll(types, 1).tolist() + np.roll(types, 4).tolist(), strict=True
    ):
        data = graph.random((40,), source, *(0, 100) * ("float" in source))
        graph.case("CAST", [graph.input(data)], target, label=f"{source} to {target}")


@cases(source=["float16", "float64", "float32"])
def test_cast_of_floats_saturates(graph, source):
    edges = [
        sign * (2.0**n + d) for n in (7, 8, 15) for d in (-1.5, -0.5, 0, 1) for sign in (1, -1)
    ]
    if source != "float16":
        edges += [sign * 2.0**n for n in (16, 31, 32, 63, 64) for sign in (1, -1)]
    x = graph.input(np.array([*edges, -0.9, 300, np.inf, -np.inf, np.nan], source))
    for target in ("uint8", "int8", "uint16", "int16", "uint32", "int64", "int32"):
        graph.case("CAST", [x], target, label=target)
