import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import edgefuse as ef
from tests.importers.tflite.builder import options
from tests.importers.tflite.variations import Cases, cases


def compressed_level(present, kind):
    """CSR for a matrix of which children each parent has."""
    vector, tag = (
        getattr(schema, f"{kind}VectorT"),
        getattr(schema.SparseIndexVector, f"{kind}Vector"),
    )
    segments = np.concatenate([[0], np.cumsum(present.sum(axis=1))])
    return schema.DimensionMetadataT(
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=tag,
        arraySegments=vector(values=segments.astype(kind.lower())),
        arrayIndicesType=tag,
        arrayIndices=vector(values=present.nonzero()[1].astype(kind.lower())),
    )


def sparse_constant(graph, shape, dtype, block=None, kind="Int32", **declared):
    """Seeded weights whose last axis is compressed. `block` cuts the first and last into blocks."""
    rows, columns = block or (1, 1)
    outer = (shape[0] // rows, *shape[1:-1], shape[-1] // columns)
    present = graph.rng.random((np.prod(outer[:-1]), outer[-1])) < 0.5
    blocked = {axis: n for axis, n in [(0, rows), (len(shape) - 1, columns)] if n > 1}
    levels = [schema.DimensionMetadataT(denseSize=n) for n in (*outer, *blocked.values())]
    levels[len(shape) - 1] = compressed_level(present, kind)
    data = graph.random((present.sum() * rows * columns,), dtype, *(-127, 127) * (dtype == "int8"))
    position = graph.constant(data, **declared)
    graph.graph.tensors[position].shape = list(shape)
    graph.graph.tensors[position].sparsity = schema.SparsityParametersT(
        traversalOrder=list(range(len(levels))), blockMap=list(blocked), dimMetadata=levels
    )
    return position


@cases()
def test_densify(graph):
    for shape, dtype, block, kind in [
        ((5, 7), "int8", None, "Uint8"),
        ((4, 3, 2, 8), "float16", (1, 4), "Uint16"),
        ((6, 1, 1, 8), "float32", (3, 2), "Int32"),
    ]:
        w = sparse_constant(graph, shape, dtype, block, kind)
        dense = graph.add("DENSIFY", [w], graph.tensor(dtype))
        graph.case("RESHAPE", [dense, graph.constant(shape)], dtype)


@cases(kernels={"reference": False}, dtype=["float32", "int8"])
def test_fully_connected_reads_sparse_weights(graph, dtype):
    declared = {"scale": 0.002} if dtype == "int8" else {}
    for block in [(1, 16)] if declared else [None, (1, 4)]:
        x = graph.operand((3, 64), dtype)
        w = sparse_constant(graph, (8, 64), dtype, block, **declared)
        table = options("FullyConnected")
        graph.case(
            "FULLY_CONNECTED", [x, w, None], dtype, table, version=8, **graph.quantization(dtype)
        )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda s: s.dimMetadata[1].arrayIndices.values.put(0, 2), "outside an axis of 2"),
        (lambda s: s.dimMetadata[1].arraySegments.values.put(1, 99), "segments"),
        (lambda s: setattr(s.dimMetadata[0], "denseSize", 1 << 30), "dense level"),
        (lambda s: setattr(s.dimMetadata[2], "denseSize", 3), "blocks of 3"),
        (lambda s: setattr(s, "traversalOrder", [0, 0, 2]), "order"),
    ],
)
def test_damage_is_named(damage, cause):
    graph = Cases()
    w = sparse_constant(graph, (6, 8), "float32", (1, 4))
    graph.case("DENSIFY", [w], "float32")
    damage(graph.graph.tensors[w].sparsity)
    with pytest.raises(ef.ModelError, match=cause):
        ef.load(graph.build(), "reference")
