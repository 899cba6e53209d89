"""Operators that move elements by a fixed rule, slices, and shapes."""

import numpy as np
import pytest

import edgefuse as ef
from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import (
    assert_cases_equal_litert,
    fed,
    moved,
    random_input,
    several,
)
from tests.importers.tflite.oracle import assert_equals_litert
from tests.importers.tflite.variations import cases

TYPES = ("int32", "int16", "uint8", "float32", "int8")


@cases()
def test_reshape(graph):
    x = graph.operand((2, 3, 4), "float32")
    graph.case("RESHAPE", [x], "float32", options("Reshape", new_shape=[4, -1]))
    graph.case(
        "RESHAPE", [graph.operand((1, 1), "bool")], "bool", options("Reshape", new_shape=[0])
    )
    graph.case("RESHAPE", [x, graph.input(np.array([-1, 2, 1], np.int32))], "float32")
    graph.case(
        "RESHAPE", [x, graph.constant([3, 8])], "float32", options("Reshape", new_shape=[24])
    )


def test_axes(backend):
    g = GraphBuilder()
    for dtype in ("bool", "int64", *TYPES):
        x = random_input(g, (2, 1, 5, 1, 3), dtype)
        for axes in ([], [-2], [1, 3]):
            moved(g, "SQUEEZE", [x], dtype, options("Squeeze", squeeze_dims=axes))
        for axis in (0, -1):
            moved(g, "EXPAND_DIMS", [x, g.constant(axis)], dtype)
        moved(g, "TRANSPOSE", [x, g.constant([4, 0, -2, 2, 1])], dtype)
        moved(g, "BROADCAST_TO", [x, g.constant([2, 2, 3, 5, 1, 3])], dtype, version=2)
        moved(g, "REVERSE_V2", [x, g.constant([2])], dtype)
        moved(g, "REVERSE_V2", [x, g.constant([-1, 3, 2])], dtype)
        if dtype != "int16":
            moved(g, "TILE", [x, g.constant([1, 2, 3, 1, 2], "int64")], dtype)
    assert_cases_equal_litert(g, backend)


def test_blocks_and_borders(backend):
    g = GraphBuilder()
    for dtype in TYPES:
        x, line = random_input(g, (6, 4, 6, 8), dtype), random_input(g, (6, 5, 3), dtype)
        for mode, reach in ((0, 3), (1, 4)):
            amounts = g.constant([[0, 1], [reach, 2], [0, 0], [1, 0]])
            moved(g, "MIRROR_PAD", [x, amounts], dtype, options("MirrorPad", mode=mode))
        for data, block, amounts in ((line, [2], [[1, 2]]), (x, [2, 3], [[1, 1], [0, 3]])):
            inputs = [data, g.constant(block), g.constant(amounts)]
            moved(g, "SPACE_TO_BATCH_ND", inputs, dtype)
            moved(g, "BATCH_TO_SPACE_ND", inputs, dtype)
        if dtype != "int16":
            moved(g, "SPACE_TO_DEPTH", [x], dtype, options("SpaceToDepth", block_size=2))
            moved(g, "DEPTH_TO_SPACE", [x], dtype, options("DepthToSpace", block_size=2))
    assert_cases_equal_litert(g, backend)


def test_slices(backend):
    g = GraphBuilder()
    for dtype in ("bool", "int64", *TYPES):
        x = random_input(g, (4, 5, 6), dtype)
        moved(g, "SLICE", [x, g.constant([1, 0, 2]), g.constant([2, -1, 3])], dtype)
        moved(g, "SLICE", [x, fed(g, [1, 3, 2], "int64"), g.constant([2, 2, 3], "int64")], dtype)
        bounds = [g.constant(part) for part in ([-1, 1, 9], [0, 4, -9], [-2, 2, -1])]
        moved(g, "STRIDED_SLICE", [x, *bounds], dtype, options("StridedSlice"))
        if dtype != "uint8":
            inputs = [x, random_input(g, (2, 5, 3), dtype), fed(g, [1, -4, 9])]
            moved(g, "DYNAMIC_UPDATE_SLICE", inputs, dtype)
    assert_cases_equal_litert(g, backend)


def test_strided_slice_masks(backend):
    g = GraphBuilder()
    x = random_input(g, (4, 5, 6))
    for _ in range(60 if backend == "reference" else 12):
        count = int(g.rng.integers(1, 4))
        begin, end = g.rng.integers(-4, 4, count), g.rng.integers(-8, 8, count)
        steps = g.rng.choice([-2, -1, 1, 1, 3], count)
        # An entry is a slice, an index, or a new axis, and one of them may be an ellipsis.
        kinds = g.rng.choice(["slice", "slice", "shrink_axis", "new_axis"], count).tolist()
        if g.rng.random() < 0.4:
            kinds[g.rng.integers(count)] = "ellipsis"
        masks = {
            f"{mask}_mask": sum((kind == mask) << n for n, kind in enumerate(kinds))
            for mask in ("shrink_axis", "new_axis", "ellipsis")
        }
        for mask in ("begin_mask", "end_mask"):
            masks[mask] = int(g.rng.integers(1 << count))
        steps[np.array(kinds) != "slice"] = 1
        bounds = [g.constant(part.tolist()) for part in (begin, end, steps)]
        label = f"{begin} {end} {steps} {masks}"
        g.case(
            "STRIDED_SLICE", [x, *bounds], "float32", options("StridedSlice", **masks), label=label
        )
    by_length = [fed(g, [1, -3, 4]), g.constant([2, 2, -3]), g.constant([1, 1, -1])]
    g.case("STRIDED_SLICE", [x, *by_length], "float32", options("StridedSlice", offset=True))
    assert_cases_equal_litert(g, backend)


def test_tensors_from_shapes(backend):
    g = GraphBuilder()
    x = random_input(g, (2, 1, 3))
    g.case("RANK", [x], "int32")
    for dtype, number in (("int32", 2), ("int64", 4)):
        g.case("SHAPE", [x], dtype, options("Shape", out_type=number))
        g.case("BROADCAST_ARGS", [g.constant([4, 1], dtype), g.constant([2, 1, 3], dtype)], dtype)
        for bounds in ((3, 12, 4), (5, -4, -3), (2, 3, 1)):
            g.case("RANGE", [g.constant(n, dtype) for n in bounds], dtype)
    g.case("RANGE", [g.constant(n, "float32") for n in (0.5, 3.1, 0.25)], "float32")
    for dtype in ("bool", "int8", "int16", "int32", "int64", "float32"):
        moved(g, "FILL", [g.constant([2, 3]), random_input(g, (), dtype)], dtype)
    for dtype in ("int32", "int64", "float32"):
        g.case("ZEROS_LIKE", [random_input(g, (2, 3), dtype)], dtype)
    assert_cases_equal_litert(g, backend)


def test_shapes_that_depend_on_data(backend):
    g = GraphBuilder()
    x = g.input(np.array([3, 0, 3, 1, 0, 7], np.int32), name="x")
    count = g.input(np.array(4, np.int32), name="count")
    places = g.case("WHERE", [x], "int64")
    g.case("GATHER_ND", [x, places], "int32")
    several(g, "UNIQUE", [x], ["int32", "int32"], options("Unique"))
    g.case("RANGE", [g.constant(1), count, g.constant(1)], "int32")
    later = [([5, 4, 3, 2, 1, 1], 9), ([0, 2, 0, 9, 9, 9], 6)]
    runs = [{"x": np.array(x, np.int32), "count": np.array(n, np.int32)} for x, n in later]
    assert_equals_litert(g, backend, runs=[g.feeds, *runs, g.feeds])


def test_shape_arithmetic_follows_a_dynamic_input(backend):
    g = GraphBuilder()
    x = g.input(g.random((2, 3, 4)), name="x", shapeSignature=[-1, -1, 4])
    shape = g.add("SHAPE", [x], g.tensor("int32"), options("Shape", out_type=2))
    bounds = [g.constant([n]) for n in (1, 2, 1)]
    table = options("StridedSlice", shrink_axis_mask=1)
    length = g.add("STRIDED_SLICE", [shape, *bounds], g.tensor("int32"), table)
    sizes = g.add(
        "PACK", [length, g.constant(-1)], g.tensor("int32"), options("Pack", values_count=2)
    )
    rows = g.add("RESHAPE", [x, sizes], g.tensor("float32"))
    g.case("REVERSE_V2", [rows, g.constant([0])], "float32")
    runs = [{"x": g.random(shape)} for shape in ((2, 3, 4), (3, 5, 4), (4, 2, 4), (2, 3, 4))]
    assert_equals_litert(g, backend, runs=runs)


@pytest.mark.parametrize(
    ("operator", "arguments", "table", "message"),
    [
        ("SLICE", [[0, 2], [1, 3]], None, "do not fit an axis of 4"),
        ("TRANSPOSE", [[0, 0]], None, "not a permutation"),
        ("BROADCAST_TO", [[5, 4]], None, "do not broadcast"),
        ("SQUEEZE", [], options("Squeeze", squeeze_dims=[1]), "cannot squeeze"),
        ("STRIDED_SLICE", [[0], [2], [0]], options("StridedSlice"), "step 0"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(operator, arguments, table, message):
    g = GraphBuilder()
    inputs = [random_input(g, (3, 4)), *map(g.constant, arguments)]
    g.case(operator, inputs, "float32", table)
    with pytest.raises(ef.ModelError, match=message):
        ef.load(g.build(), "reference").run(g.feeds)


def test_a_result_with_no_elements(backend):
    g = GraphBuilder()
    x = fed(g, [0, 0, 0])
    g.case("GATHER_ND", [x, g.case("WHERE", [x], "int64")], "int32")
    places, picked = ef.load(g.build(), backend).run(g.feeds).values()
    assert (places.shape, picked.shape) == ((0, 1), (0,))
