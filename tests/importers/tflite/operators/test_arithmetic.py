import numpy as np
import pytest

import edgefuse as ef
from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import ACTIVATIONS, BYTES, QUANTIZED, Cases, cases

SHAPES = [
    ((), (3, 17)),
    ((1, 1, 1, 5), (1, 6, 7, 5)),
    ((1, 9, 1, 1), (1, 1, 8, 3)),
    ((2, 1, 3, 1, 4), (5, 1, 2, 1)),
    ((200, 250), (200, 250)),
]
"""A scalar on the left, and broadcasts on either side or both.

The last is large enough for int16 to show a multiplier that is off in its seventh digit.
"""


def divisor(graph, shape, dtype):
    """Under 32 steps for 8 bits: with more, LiteRT shifts a tiny quotient by over 31 bits."""
    declared = graph.quantization(dtype)
    zero = declared.get("zero_point", 0)
    data = graph.random(shape, dtype, *(zero - 31, zero + 31) * (dtype in BYTES))
    return graph.input(np.where(data == zero, zero + 1, data).astype(dtype), **declared)


@cases(name=["Add", "Sub", "Mul"], dtype=["float32", *QUANTIZED, "int32", "int64"])
def test_add_subtract_multiply(graph, name, dtype):
    for n, shapes in enumerate(SHAPES):
        inputs = [
            graph.operand(shape, dtype, **graph.quantization(dtype, graph.pick(0.5, 3, 6)))
            for shape in shapes
        ]
        table = options(name, fused_activation_function=ACTIVATIONS[n % 4])
        graph.case(name.upper(), inputs, dtype, table, label=n, **graph.quantization(dtype, 8))


@cases(name=["Add", "Sub"])
def test_int16_at_powers_of_two(graph, name):
    for exponents in [(-12, -12, -12), (-15, -12, -12), (-12, -14, -12)]:
        for shortcut in (False, True):
            *sources, output = (2.0**n for n in exponents)
            inputs = [graph.operand((500,), "int16", scale=scale) for scale in sources]
            table = options(name, pot_scale_int16=shortcut)
            graph.case(name.upper(), inputs, "int16", table, label=shortcut, scale=output)


@cases(dtype=["float32", *QUANTIZED, "int32"])
def test_divide(graph, dtype):
    for n, (left, right) in enumerate(SHAPES):
        inputs = [graph.operand(left, dtype), divisor(graph, right, dtype)]
        table = options("Div", fused_activation_function=ACTIVATIONS[n % 4])
        graph.case("DIV", inputs, dtype, table, label=n, **graph.quantization(dtype))


@cases(dtype=["float32", "int8", "int16", "int32", "int64"])
def test_floor_division(graph, dtype):
    a, b = graph.random((30, 1), dtype, -99, 99), graph.random((20,), dtype, 1, 9)
    inputs = [graph.input(a), graph.input(np.concatenate([b, -b]))]
    for name in ["FLOOR_DIV"] * (dtype != "int64") + ["FLOOR_MOD"]:
        graph.case(name, inputs, dtype)


@cases()
def test_floor_of_a_quotient_just_under_a_whole_number(graph):
    a = np.arange(-40, 40, dtype=np.float32)[:, None] / 4
    inputs = [graph.input(a), graph.input(np.array([0.1, -0.1, 0.05, 1 / 3], np.float32))]
    graph.case("FLOOR_DIV", inputs, "float32")


@cases()
def test_floor_of_a_quotient_that_rounds_to_zero(graph):
    a = np.float32([[1], [-1], [1e-30], [-1e-30], [0]])
    inputs = [graph.input(a), graph.input(np.float32([np.inf, -np.inf, 1e30, -1e30]))]
    graph.case("FLOOR_DIV", inputs, "float32")


@cases(dtype=["float32", "int8", "int32"])
def test_squared_difference(graph, dtype):
    for shapes in SHAPES[1:3] + SHAPES[4:]:
        inputs = [graph.operand(shape, dtype, -128, 127) for shape in shapes]
        graph.case("SQUARED_DIFFERENCE", inputs, dtype, **graph.quantization(dtype, 20))


@cases(dtype=["float32", *QUANTIZED, "int32", "int64"])
def test_extremes(graph, dtype):
    declared = graph.quantization(dtype)
    for name, shapes in zip(("MAXIMUM", "MINIMUM"), SHAPES[2:], strict=False):
        inputs = [graph.operand(shape, dtype, **declared) for shape in shapes]
        graph.case(name, inputs, dtype, **declared)


@cases(dtype=["float32", "int32"])
def test_power_and_sum_of_many(graph, dtype):
    graph.case("ADD_N", [graph.operand((3, 5), dtype) for _ in range(4)], dtype)
    bases = graph.operand((9, 1), dtype, -5 * (dtype == "int32"), 5)
    graph.case("POW", [bases, graph.operand((8,), dtype, 0, 6)], dtype)


@cases(dtype=["float32", "float64"])
def test_atan2(graph, dtype):
    graph.case("ATAN2", [graph.operand((99,), dtype) for _ in range(2)], dtype)


@cases()
def test_bit_operations(graph):
    for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32"):
        a, b = (graph.input(graph.random((50,), dtype)) for _ in range(2))
        graph.case("BITWISE_XOR", [a, b], dtype)
        counts = graph.input(graph.random((50,), dtype, -3 * (dtype[0] == "i"), 40))
        graph.case("RIGHT_SHIFT", [a, counts], dtype)


@cases(tolerance=1e-3)
def test_float16(graph):
    graph.case("ATAN2", [graph.operand((99,), "float16") for _ in range(2)], "float16")
    inputs = [graph.operand(shape, "float16") for shape in SHAPES[1]]
    for name in ("Maximum", "Minimum", "Mul", "Add"):
        graph.case(name.upper(), inputs, "float16", options(name) if len(name) == 3 else None)


@cases()
def test_complex_product(graph):
    real = graph.operand((3, 8), "float32")
    wide = graph.add("CAST", [real], graph.tensor("complex64"))
    factors = (graph.random((8,)) + 1j * graph.random((8,))).astype(np.complex64)
    product = graph.add("MUL", [wide, graph.constant(factors)], graph.tensor("complex64"))
    square = graph.add("MUL", [product, product], graph.tensor("complex64"))
    turned = graph.add("RESHAPE", [square, graph.constant([4, -1])], graph.tensor("complex64"))
    graph.case("CAST", [turned], "float32")


@pytest.mark.parametrize("name", ["DIV", "FLOOR_DIV", "FLOOR_MOD"])
def test_integer_division_by_zero_is_an_error(name, backend):
    graph = Cases()
    a, b = np.array([7, -(2**31)], np.int32), np.array([0, -1], np.int32)
    graph.case(name, [graph.input(a), graph.input(b)], "int32")
    with pytest.raises(ef.InputError, match="divided by zero"):
        ef.load(graph.build(), backend).run(graph.feeds)
