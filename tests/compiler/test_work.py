"""What a profile credits each kernel with. The expected counts are worked out by hand."""

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.graph import constant
from edgefuse.options import Options
from edgefuse.target import NAMED
from tests.graphs import graph_of, noise
from tests.importers.onnx.builder import Graph, integers, normal, traced

each_target = pytest.mark.parametrize("target", ["x86-64-v3", "mali-g610", "h100"])
TABLE, PLACES = noise(5000, 64), np.arange(3, dtype=np.int32)
ROWS = 3 * 64


def only_group(graph, target, **options):
    (group,) = compile_graph(graph, NAMED[target], Options(**options)).groups
    flops, traffic = (E.evaluate_size(count, {}) for count in (group.flops, group.traffic))
    return flops, traffic, group.arithmetic


def rows_of(table, places):
    return ops.take(table, places, 0, negative="clamp")


@each_target
@pytest.mark.parametrize(
    ("function", "inputs", "read"),
    [
        (lambda n: rows_of(constant(TABLE), n), [PLACES], 4 * ROWS + 12),
        (rows_of, [TABLE, PLACES], 4 * ROWS + 12),
        (lambda x, n: rows_of(x * 2, n) + 1, [TABLE, PLACES], 4 * ROWS + 12),
        (lambda x: ops.slice_axis(x, 0, 7, 10) * 2, [TABLE], 4 * ROWS),
        (rows_of, [TABLE[:2], PLACES], 4 * 2 * 64 + 12),
    ],
    ids=["constant", "input", "through a map", "slice", "a table smaller than the result"],
)
def test_only_the_rows_picked_are_read(target, function, inputs, read):
    assert only_group(graph_of(function, inputs), target)[1] == read + 4 * ROWS


@each_target
def test_a_table_that_is_also_summed_is_read_whole(target):
    def function(x):
        return ops.reduce("add", x, [1]) + ops.slice_axis(x, 1, 0, 1)

    assert only_group(graph_of(function, [TABLE]), target)[:2] == (TABLE.size, 4 * 5000 * 65)


@each_target
def test_int4_weights_are_multiplied_and_added_in_float(target):
    g, weights = Graph(), (integers(np.uint8, 96, 4, 16), normal(96 * 4))
    y = g.microsoft("MatMulNBits", g.input(normal(2, 128)), *weights, K=128, N=96, block_size=32)
    (stage,) = traced(g.file(y), g.feeds)
    flops, _, arithmetic = only_group(stage.work, target)
    assert (flops, arithmetic) == (2 * 2 * 128 * 96, "float")


@pytest.mark.parametrize(
    ("target", "dtype", "options", "arithmetic"),
    [
        ("h100", np.float32, {}, "float"),
        ("h100", np.float32, {"fast_math": True}, "mma.tf32"),
        ("h100", np.int8, {}, "mma.s8"),
        ("mali-g610", np.int8, {}, "integer"),
    ],
)
def test_a_product_names_the_peak_that_bounds_it(target, dtype, options, arithmetic):
    data = (noise(64, 64) * 30).astype(dtype)
    graph = graph_of(lambda x: ops.matmul(x, constant(data)), [data])
    assert only_group(graph, target, **options)[::2] == (2 * 64**3, arithmetic)
