import itertools

from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import QUANTIZED, cases

AXES = [
    ([], False),
    ([0, -1, 3], False),
    ([0, 1, 2, 3], True),
    ([-1], True),
    ([1, 2], False),
    ([2, 1], True),
]


def reduce_each_way(graph, name, x, dtype, output):
    for axes, keep in AXES:
        inputs, table = [x, graph.constant(axes)], options("Reducer", keep_dims=keep)
        graph.case(name, inputs, dtype, table, label=(axes, keep), **output())


@cases(name=["SUM", "MEAN"], dtype=["float32", *QUANTIZED, "int32", "int64"])
def test_sum_and_mean(graph, name, dtype):
    x = graph.operand((3, 5, 6, 19), dtype)
    reach = 60 if name == "SUM" else 2
    reduce_each_way(graph, name, x, dtype, lambda: graph.quantization(dtype, reach))
    if dtype in QUANTIZED:
        reduce_each_way(graph, name, x, dtype, lambda: graph.parameters_of(x))


@cases(dtype=["float32", *QUANTIZED, "int32", "int64", "bool"])
def test_extremes(graph, dtype):
    x = graph.operand((3, 2, 2, 3), dtype)
    names = ("REDUCE_ANY", "REDUCE_ALL") if dtype == "bool" else ("REDUCE_MAX", "REDUCE_MIN")
    for name, (axes, keep) in zip(names * 2, AXES[1:], strict=False):
        inputs, table = [x, graph.constant(axes)], options("Reducer", keep_dims=keep)
        graph.case(name, inputs, dtype, table, **graph.parameters_of(x))


@cases(dtype=["float32", "int8", "int16", "int32", "int64"])
def test_product(graph, dtype):
    bounds = () if dtype in QUANTIZED else (-3, 3)
    x = graph.operand((9, 2, 3, 4), dtype, *bounds, **graph.quantization(dtype, 2))
    for axes, keep in [([1], True), ([-1], False), ([1, 2], False)]:
        inputs, table = [x, graph.constant(axes)], options("Reducer", keep_dims=keep)
        graph.case("REDUCE_PROD", inputs, dtype, table, label=axes, **graph.quantization(dtype))


@cases(dtype=["float32", "uint8", "int8", "int32", "bool"])
def test_positions_take_the_first_of_equals(graph, dtype):
    x = graph.input(graph.random((4, 5, 33), "int32", 0, 3).astype(dtype))
    for name, axis, index in [
        ("Min", 1, "int32"),
        ("Min", -1, "int64"),
        ("Max", 0, "int64"),
        ("Max", 2, "int32"),
    ]:
        table = options(f"Arg{name}", output_type={"int32": 2, "int64": 4}[index])
        graph.case(f"ARG_{name.upper()}", [x, graph.constant([axis])], index, table)


@cases(dtype=["float32", "int32", "int64"])
def test_cumulative_sum(graph, dtype):
    x = graph.operand((3, 4, 5), dtype)
    for axis, (exclusive, reverse) in enumerate(itertools.product((False, True), repeat=2), -1):
        table = options("Cumsum", exclusive=exclusive, reverse=reverse)
        graph.case("CUMSUM", [x, graph.constant(axis)], dtype, table)
