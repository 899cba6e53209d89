"""Gathers, scatters, segments, embeddings and selection."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import edgefuse as ef
from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import (
    assert_cases_equal_litert,
    fed,
    moved,
    random_input,
    several,
)


def test_gathers(backend):
    g = GraphBuilder()
    for dtype in ("bool", "int64", "int32", "int16", "uint8", "int8", "float32"):
        x = random_input(g, (3, 4, 5), dtype)
        for axis, batch, shape in ((0, 0, ()), (-1, 0, (2, 2)), (2, 1, (3, 2)), (1, -1, (3, 6))):
            index = g.input(g.random(shape, "int64" if batch else "int32", 0, 2))
            moved(g, "GATHER", [x, index], dtype, options("Gather", axis=axis, batch_dims=batch))
        for shape in ((3,), (2, 4, 1), (5, 2)):
            moved(g, "GATHER_ND", [x, g.input(g.random(shape, "int32", 0, 2))], dtype)
        if dtype not in ("bool", "int8"):
            for time, batch, lengths in ((2, 0, [5, 0, 3]), (0, 1, [1, 2, 3, 2])):
                table = options("ReverseSequence", seq_dim=time, batch_dim=batch)
                moved(g, "REVERSE_SEQUENCE", [x, fed(g, lengths)], dtype, table)
    assert_cases_equal_litert(g, backend)


def test_scatters(backend):
    g = GraphBuilder()
    for dtype in ("int64", "int32", "uint8", "int8", "float32"):
        repeating = fed(g, [[0, 1], [2, 0], [0, 1], [1, 1]])
        updates = random_input(g, (4, 3), dtype, 0, 20)
        moved(g, "SCATTER_ND", [repeating, updates, g.constant([3, 2, 3])], dtype)
        on, off = (random_input(g, (), dtype) for _ in range(2))
        table = options("SparseToDense")
        inputs = [fed(g, [1, 4]), g.constant([6]), on, off]
        moved(g, "SPARSE_TO_DENSE", inputs, dtype, table)
        inputs = [fed(g, [[0, 1], [2, 3]]), g.constant([3, 4]), random_input(g, (2,), dtype), off]
        moved(g, "SPARSE_TO_DENSE", inputs, dtype, table)
        for axis in (0, 1, -1):
            inputs = [fed(g, [[0, -1, 2], [3, 9, 1]]), g.constant(4), on, off]
            moved(g, "ONE_HOT", inputs, dtype, options("OneHot", axis=axis))
        moved(g, "MATRIX_DIAG", [random_input(g, (2, 3), dtype)], dtype)
        for shape in ((2, 3, 5), (2, 4, 3)):
            inputs = [random_input(g, shape, dtype), random_input(g, (2, 3), dtype)]
            moved(g, "MATRIX_SET_DIAG", inputs, dtype)
    assert_cases_equal_litert(g, backend)


def test_top_k_and_buckets(backend):
    g = GraphBuilder()
    for dtype in ("int64", "int32", "int16", "uint8", "int8", "float32"):
        ties = g.input(g.random((3, 20), "int32", 0, 6).astype(dtype))
        for k in (1, 20, 7):
            several(g, "TOPK_V2", [ties, g.constant(k)], [dtype, "int32"])
        if dtype in ("int64", "int32", "float32"):
            g.case("BUCKETIZE", [ties], "int32", options("Bucketize", boundaries=[1, 2.5, 2.5, 5]))
    assert_cases_equal_litert(g, backend)


def test_segments(backend):
    g = GraphBuilder()
    for dtype in ("int32", "float32"):
        x = random_input(g, (5, 2, 3), dtype, -9, 9)
        g.case("SEGMENT_SUM", [x, fed(g, [0, 0, 1, 2, 2])], dtype)
        for kind in ("SUM", "PROD", "MIN", "MAX"):
            # An empty segment holds the extreme float, which would hide errors in the others.
            for ids, count in (
                ([3, 0, -1, 3, 1], 5),
                ([[0, 1], [2, 2], [-1, 0], [1, 1], [2, 0]], 3),
            ):
                g.case(f"UNSORTED_SEGMENT_{kind}", [x, fed(g, ids), g.constant(count)], dtype)
    assert_cases_equal_litert(g, backend)


def test_selection(backend):
    g = GraphBuilder()
    for dtype in ("bool", "int64", "int32", "int16", "uint8", "int8", "float32"):
        x, y = (random_input(g, (3, 3, 2), dtype) for _ in range(2))
        for shape in ((), (3, 3, 2), (3,)):
            moved(g, "SELECT", [random_input(g, shape, "bool"), x, y], dtype)
        inputs = [random_input(g, (3, 1), "bool"), x, random_input(g, (2,), dtype)]
        moved(g, "SELECT_V2", inputs, dtype)
    for source, shape, target in (
        ("float32", (3,), "int32"),
        ("int64", (3,), "uint8"),
        ("float32", (2, 3), "int16"),
        ("int8", (3, 4), "uint32"),
    ):
        g.case("BITCAST", [g.input(g.random(shape, source))], target)
    assert_cases_equal_litert(g, backend)


def test_embeddings(backend):
    g = GraphBuilder()
    ids = fed(g, [4, 0, 4, 2])
    for dtype in ("float32", "int8"):
        moved(g, "EMBEDDING_LOOKUP", [ids, random_input(g, (5, 2, 3), dtype)], dtype)
    for stored, reach in (("uint8", 127), ("int8", 127), ("int2", 1), ("int4", 7)):
        data = g.random((5, 8), "int8", -reach, reach)
        for scale in (0.03, np.geomspace(0.01, 1, 5)):
            table = g.constant(data, stored, scale=scale)
            g.case("EMBEDDING_LOOKUP", [ids, table], "float32", label=stored)
    scales = g.constant(g.random((5, 2), "float16", 0.1, 1))
    table = g.constant(g.random((5, 64), "int8", -7, 7), "int4")
    g.graph.tensors[table].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales=scales, zeroPoints=-1, blockSize=32),
    )
    g.case("EMBEDDING_LOOKUP", [ids, table], "float32", label="blocks")

    rows = random_input(g, (5, 2, 3))
    bags = [fed(g, [[0, 0], [0, 1], [2, 0], [2, 1]]), g.constant([3, 2])]
    for combiner in range(3):
        inputs = [ids, *bags, random_input(g, (4,), "float32", 0.5, 2), rows]
        table = options("EmbeddingLookupSparse", combiner=combiner)
        g.case("EMBEDDING_LOOKUP_SPARSE", inputs, "float32", table)
    wanted, keys = fed(g, [7, -9, 3, 100, 12, -4, 5]), g.constant([-4, 0, 3, 7, 12])
    several(g, "HASHTABLE_LOOKUP", [wanted, keys, random_input(g, (5, 3))], ["float32", "uint8"])
    assert_cases_equal_litert(g, backend)


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_fails_the_run(backend, index):
    g = GraphBuilder()
    ids = g.input(np.array([0, index], np.int32), name="ids")
    g.output(
        g.add(
            "EMBEDDING_LOOKUP",
            [ids, g.constant(g.random((5, 3)))],
            g.tensor("float32", name="rows"),
        )
    )
    with pytest.raises(ef.InputError, match=r'"rows".*out of range'):
        ef.load(g.build(), backend).run(g.feeds)
