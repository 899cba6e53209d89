from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import QUANTIZED, cases

MODES = [(False, False), (True, False), (False, True)]
SIZES = [((1, 5), (3, 1)), ((3, 5), (6, 10)), ((4, 20), (6, 6))]
"""4 to 6 and 20 to 6 land on exact ties."""


@cases(name=["NearestNeighbor", "Bilinear"], dtype=["float32", *QUANTIZED])
def test_resize(graph, name, dtype):
    operator = "RESIZE_BILINEAR" if name == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    for before, after in SIZES:
        x = graph.operand((2, *before, 7), dtype)
        for corners, half in MODES:
            table = options(f"Resize{name}", align_corners=corners, half_pixel_centers=half)
            inputs, label = [x, graph.constant(after)], (after, corners, half)
            graph.case(operator, inputs, dtype, table, label=label, **graph.parameters_of(x))


@cases()
def test_nearest_where_a_last_bit_picks_the_pixel(graph):
    for before, after in [((30, 26), (18, 22)), ((14, 2), (46, 82)), ((21, 62), (69, 14))]:
        x = graph.operand((1, *before, 1), "float32")
        for corners, half in MODES:
            table = options("ResizeNearestNeighbor", align_corners=corners, half_pixel_centers=half)
            inputs, label = [x, graph.constant(after)], (after, corners, half)
            graph.case("RESIZE_NEAREST_NEIGHBOR", inputs, "float32", table, label=label)


@cases()
def test_nearest_moves_other_types(graph):
    for dtype in ("float16", "uint32", "int32"):
        inputs = [graph.operand((1, 3, 4, 2), dtype), graph.constant([5, 9])]
        graph.case("RESIZE_NEAREST_NEIGHBOR", inputs, dtype, options("ResizeNearestNeighbor"))
