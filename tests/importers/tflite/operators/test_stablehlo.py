"""StableHLO's operators: against LiteRT where it has a kernel, and else against NumPy."""

import numpy as np
import pytest

import edgefuse as ef
from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import (
    THOROUGH_BACKENDS,
    assert_cases_equal,
    assert_cases_equal_litert,
    fed,
)


def body(g, operator, dtype):
    """A sub-graph that combines two scalars, or with no operator returns the second."""
    sub = g.subgraph()
    a, b = (sub.input(np.zeros((), dtype)) for _ in range(2))
    sub.output(sub.add(f"STABLEHLO_{operator}", [a, b], sub.tensor(dtype)) if operator else b)
    return sub.index


def test_arithmetic(backend):
    g = GraphBuilder()
    for dtype in ("int16", "int32", "float32"):
        a, b = (g.input(g.random((2, 5), dtype, -100, 100)) for _ in range(2))
        for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
            g.case(f"STABLEHLO_{name}", [a, b], dtype)
        if dtype != "float32":
            g.case("STABLEHLO_AND", [a, b], dtype)
            g.case("STABLEHLO_SHIFT_LEFT", [a, g.input(g.random((2, 5), dtype, 0, 7))], dtype)
    assert_cases_equal_litert(g, backend)


def test_windows(backend):
    g = GraphBuilder()
    for number, (name, dtype) in enumerate(
        [("ADD", "float32"), ("MULTIPLY", "int32"), ("MINIMUM", "int8"), ("MAXIMUM", "float32")], 1
    ):
        x, start = (g.input(g.random(shape, dtype, -3, 3)) for shape in ((2, 7, 6, 3), ()))
        for size, stride, dilation in (
            ([2, 2, 1, 2], [1, 1, 3, 1], [1, 3, 1, 2]),
            ([1, 3, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1]),
        ):
            inputs = [x, start, *(g.constant(part, "int64") for part in (size, stride, dilation))]
            g.case("REDUCE_WINDOW", inputs, dtype, options("ReduceWindow", reduce_function=number))
            table = options(
                "StablehloReduceWindow",
                window_dimensions=size,
                window_strides=stride,
                window_dilations=dilation,
                base_dilations=[1, size[0], 1, 1],
                padding=[0, 0, 1, 2, -1, 1, 0, 0],
                body_subgraph_index=body(g, name, dtype),
            )
            g.case("STABLEHLO_REDUCE_WINDOW", [x, start], dtype, table, label=name)
    assert_cases_equal_litert(g, backend)


def test_gather_and_scatter(backend):
    g = GraphBuilder()
    x = g.input(g.random((3, 4, 2)))
    indices = fed(g, [[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 9]]], "int64")
    table = options(
        "StablehloGather",
        offset_dims=[2, 3],
        collapsed_slice_dims=[0],
        start_index_map=[1, 0],
        index_vector_dim=2,
        slice_sizes=[1, 2, 2],
    )
    g.case("STABLEHLO_GATHER", [x, indices], "float32", table, shape=(2, 3, 2, 2))
    for name in ("", "MULTIPLY", "MAXIMUM", "ADD"):
        table = options(
            "StablehloScatter",
            update_window_dims=[2, 3],
            inserted_window_dims=[0],
            scatter_dims_to_operand_dims=[1, 0],
            index_vector_dim=2,
            update_computation_subgraph_index=body(g, name, "float32"),
        )
        updates = g.input(g.random((2, 3, 2, 2)))
        g.case("STABLEHLO_SCATTER", [x, indices, updates], "float32", table, label=name)
    assert_cases_equal_litert(g, backend)


def test_a_body_of_another_kind_is_refused():
    g = GraphBuilder()
    table = options(
        "StablehloReduce", dimensions=[0], body_subgraph_index=body(g, "DIVIDE", "float32")
    )
    g.case(
        "STABLEHLO_REDUCE", [g.input(g.random((3,))), g.constant(1, "float32")], "float32", table
    )
    with pytest.raises(ef.ModelError, match=r"its body must be one sum.*DIVIDE"):
        ef.load(g.build(), "reference").run(g.feeds)


class Table:
    """Cases with the results that NumPy gives."""

    def __init__(self):
        self.graph, self.expected = GraphBuilder(), {}

    def add(self, name, arrays, result, table=None):
        inputs = [self.graph.input(np.asarray(x)) for x in arrays]
        y = self.graph.case(f"STABLEHLO_{name}", inputs, result.dtype, table, shape=result.shape)
        self.expected[y] = result


@pytest.mark.parametrize("backend", THOROUGH_BACKENDS, indirect=True)
def test_arithmetic_that_litert_lacks(backend):
    cases = Table()
    a, b = cases.graph.random((2, 3, 4))
    positive, (m, n) = abs(a) + 0.1, cases.graph.random((2, 3, 4), "int32", -50, 50) | 1
    for name, function, arrays in (
        ("SUBTRACT", np.subtract, [a, b]),
        ("DIVIDE", lambda x, y: np.trunc(x / y).astype(np.int32), [m, n]),
        ("DIVIDE", np.divide, [a, b]),
        ("REMAINDER", np.fmod, [m, n]),
        ("POWER", np.power, [positive, b]),
        ("CLAMP", lambda low, x, high: np.clip(x, low, high), [np.float32(-1), a, positive]),
        ("OR", np.bitwise_or, [m, n]),
        ("ABS", np.abs, [m]),
        ("NEGATE", np.negative, [a]),
        ("FLOOR", np.floor, [a]),
        ("EXPONENTIAL", np.exp, [a]),
        ("LOG", np.log, [positive]),
        ("COSINE", np.cos, [a]),
        ("TANH", np.tanh, [a]),
        ("LOGISTIC", lambda x: 1 / (1 + np.exp(-x)), [a]),
        ("RSQRT", lambda x: x**-0.5, [positive]),
        ("CBRT", np.cbrt, [a]),
        ("SELECT", np.where, [a < b, m, n]),
        ("CONVERT", lambda x: x.astype(np.int32), [a * 9]),
    ):
        cases.add(name, arrays, function(*arrays))
    relations = np.equal, np.not_equal, np.greater_equal, np.greater, np.less_equal, np.less
    for direction, relation in enumerate(relations):
        table = options("StablehloCompare", comparison_direction=direction)
        cases.add("COMPARE", [m % 3, n % 3], relation(m % 3, n % 3), table)
    assert_cases_equal(cases.graph, backend, cases.expected)


@pytest.mark.parametrize("backend", THOROUGH_BACKENDS, indirect=True)
def test_movement_that_litert_lacks(backend):
    cases = Table()
    g = cases.graph
    x, y, update = g.random((2, 3, 4)), g.random((4, 5, 2)), g.random((1, 2, 2))
    starts, updated = np.array([1, -5, 7], np.int32), x.copy()
    updated[1:, :2, 2:] = update
    cases.add("RESHAPE", [x], x.reshape(6, 4))
    cases.add("DYNAMIC_UPDATE_SLICE", [x, update, *starts], updated)
    for name, arrays, result, fields in (
        ("Transpose", [x], x.transpose(2, 0, 1), {"permutation": [2, 0, 1]}),
        ("Concatenate", [x, -x], np.concatenate([x, -x], 1), {"dimension": 1}),
        ("Iota", [], np.indices((2, 3, 4), np.int32)[1], {"iota_dimension": 1}),
        (
            "Broadcast_In_Dim",
            [x[0]],
            np.broadcast_to(x[0].T[:, None], (4, 2, 3)),
            {"broadcast_dimensions": [2, 0]},
        ),
        (
            "Slice",
            [x],
            x[1:2, 0:3:2, 1:4],
            {"start_indices": [1, 0, 1], "limit_indices": [2, 3, 4], "strides": [1, 2, 1]},
        ),
        ("Dynamic_Slice", [x, *starts], x[1:, :2, 2:], {"slice_sizes": [1, 2, 2]}),
        (
            "Reduce",
            [x, np.float32(0.5)],
            x.sum((0, 2)) + np.float32(0.5),
            {"dimensions": [0, 2], "body_subgraph_index": body(g, "ADD", "float32")},
        ),
        (
            "Dot_General",
            [x, y],
            np.einsum("bik,kjb->bij", x, y),
            {
                "lhs_batching_dimensions": [0],
                "rhs_batching_dimensions": [2],
                "lhs_contracting_dimensions": [2],
                "rhs_contracting_dimensions": [0],
            },
        ),
    ):
        table = options(f"Stablehlo{name.replace('_', '')}", **fields)
        cases.add(name.upper(), arrays, result, table)
    assert_cases_equal(g, backend, cases.expected)
