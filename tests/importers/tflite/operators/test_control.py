"""Loops, branches, composites and resource variables."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import edgefuse as ef
from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import fresh_feeds
from tests.importers.tflite.oracle import assert_equals_litert


def binary(g, operator, a, b, dtype="float32", shape=()):
    table = {"ADD": "Add", "MUL": "Mul", "SUB": "Sub"}.get(operator)
    return g.add(operator, [a, b], g.tensor(dtype, shape), table and options(table))


def function(g, signature, build):
    """A sub-graph of `(dtype, shape)` inputs, whose outputs `build` makes from it and them."""
    sub = g.subgraph()
    sub.output(*build(sub, *(sub.input(np.zeros(shape, dtype)) for dtype, shape in signature)))
    return sub.index


def counted_loop(g, count, carried, signature, step):
    """`step(sub, n, *carried)` for each `n` below the tensor `count`."""
    signature = [("int32", ()), ("int32", ()), *signature]

    def body(sub, n, limit, *values):
        return [binary(sub, "ADD", n, sub.constant(1), "int32"), limit, *step(sub, n, *values)]

    table = options(
        "While",
        cond_subgraph_index=function(
            g, signature, lambda sub, n, limit, *_: [binary(sub, "LESS", n, limit, "bool")]
        ),
        body_subgraph_index=function(g, signature, body),
    )
    results = [g.tensor(dtype, shape) for dtype, shape in signature]
    return g.add("WHILE", [g.constant(0), count, *carried], results, table)[2:]


def with_counts(g, *counts):
    return [{**g.feeds, "count": np.array(n, np.int32)} for n in counts]


def test_a_recurrence_that_fills_a_tensor(backend):
    g = GraphBuilder()
    count = g.input(np.array(4, np.int32), name="count")

    def step(sub, n, state, rows, xs):
        x = sub.add("GATHER", [xs, n], sub.tensor("float32"), options("Gather"))
        inputs = [state, sub.constant(sub.random((3, 3))), None]
        mixed = sub.add("FULLY_CONNECTED", inputs, sub.tensor("float32"), options("FullyConnected"))
        state = sub.add("TANH", [binary(sub, "ADD", mixed, x)], sub.tensor("float32"))
        table = options("Pack", values_count=2)
        place = sub.add("PACK", [n, sub.constant(0)], sub.tensor("int32"), table)
        return (
            state,
            sub.add("DYNAMIC_UPDATE_SLICE", [rows, state, place], sub.tensor("float32")),
            xs,
        )

    shapes = [(1, 3), (5, 3), (5, 3)]
    carried = [g.input(g.random(shape)) for shape in shapes]
    g.output(*counted_loop(g, count, carried, [("float32", shape) for shape in shapes], step)[:2])
    assert_equals_litert(g, backend, runs=with_counts(g, 4, 0, 5, 1))


def set_row(sub, rows, n, following, row):
    """`rows` with `row` at `n`, as TensorFlow's converter spells it."""

    def joined(dtype, *parts):
        return sub.add("CONCATENATION", parts, sub.tensor(dtype), options("Concatenation"))

    def vector(first, rest):
        first = sub.add("RESHAPE", [first, sub.constant([1])], sub.tensor("int32"))
        return joined("int32", first, sub.constant([rest]))

    head, tail = (
        sub.add("SLICE", [rows, *bounds], sub.tensor("float32"))
        for bounds in (
            (sub.constant([0, 0]), vector(n, -1)),
            (vector(following, 0), sub.constant([-1, -1])),
        )
    )
    return joined("float32", head, row, tail)


def list_of_states(g, count, length, gap=1):
    def step(sub, n, state, rows):
        state = sub.add("COS", [state], sub.tensor("float32", (1, 3)))
        return state, set_row(
            sub, rows, n, binary(sub, "ADD", n, sub.constant(gap), "int32"), state
        )

    shapes = [(1, 3), (length, 3)]
    carried = [g.input(g.random(shape)) for shape in shapes]
    g.output(*counted_loop(g, count, carried, [("float32", shape) for shape in shapes], step))


def test_a_tensor_list_is_filled_by_one_loop(backend):
    g, length = GraphBuilder(), 40
    list_of_states(g, g.constant(length), length)
    assert_equals_litert(g, backend)
    if backend != "reference":
        assert 0 < len(ef.load(g.build(), backend).plan.kernels) < length // 2


def test_a_row_past_the_end_of_a_list_fails_the_run(backend):
    g = GraphBuilder()
    list_of_states(g, g.input(np.array(0, np.int32), name="count"), 3)
    assert_equals_litert(g, backend, runs=with_counts(g, 2, 3))
    with pytest.raises(ef.InputError, match="out of range"):
        ef.load(g.build(), backend).run(*with_counts(g, 4))


@pytest.mark.parametrize(("count", "gap"), [(2, 2), (0, 1), (-3, 1)])
def test_slices_that_drop_a_row_and_loops_of_no_steps(count, gap):
    g = GraphBuilder()
    list_of_states(g, g.constant(count), 6, gap)
    assert_equals_litert(g, "reference")


def test_a_loop_whose_tensor_grows(backend):
    g = GraphBuilder()
    count = g.input(np.array(2, np.int32), name="count")

    def step(sub, _, x):
        parts = [x, binary(sub, "MUL", x, x)]
        return [sub.add("CONCATENATION", parts, sub.tensor("float32"), options("Concatenation"))]

    g.output(*counted_loop(g, count, [g.input(g.random((2,)))], [("float32", (2,))], step))
    assert_equals_litert(g, backend, runs=with_counts(g, 2, 0, 1))


def test_a_loop_that_slices_by_its_counter_and_appends(quick_backend):
    g = GraphBuilder()
    count, x = g.input(np.array(2, np.int32), name="count"), g.input(g.random((4200, 2)))

    def step(sub, n, x, rows):
        start = binary(sub, "ADD", n, sub.constant([0]), "int32", (1,))
        bounds = [start, binary(sub, "ADD", start, sub.constant(1), "int32", (1,))]
        row = sub.tensor("float32")
        sub.add("STRIDED_SLICE", [x, *bounds, sub.constant([1])], row, options("StridedSlice"))
        parts = [rows, binary(sub, "MUL", row, row)]
        return [x, sub.add("CONCATENATION", parts, sub.tensor("float32"), options("Concatenation"))]

    carried, signature = (
        [x, g.input(g.random((1, 2)))],
        [("float32", (4200, 2)), ("float32", (1, 2))],
    )
    g.output(counted_loop(g, count, carried, signature, step)[1])
    assert_equals_litert(g, quick_backend, runs=with_counts(g, 2, 0, 4200))


def branch(g, condition, x, shape, then, otherwise):
    graphs = [function(g, [("float32", shape)], build) for build in (then, otherwise)]
    table = options("If", then_subgraph_index=graphs[0], else_subgraph_index=graphs[1])
    return g.add("IF", [condition, x], [g.tensor("float32", shape)], table)


def squared(sub, x):
    return [binary(sub, "MUL", x, x)]


def halved(sub, x):
    return [binary(sub, "MUL", x, sub.constant(0.5, "float32"))]


def test_branches_and_loops_inside_a_loop(backend):
    g = GraphBuilder()
    count, signature = g.input(np.array(3, np.int32), name="count"), [("float32", (3,))]

    def step(sub, n, x):
        (x,) = branch(
            sub, binary(sub, "LESS", n, sub.constant(2), "bool"), x, (3,), squared, halved
        )
        return counted_loop(sub, n, [x], signature, lambda inner, _, y: halved(inner, y))

    g.output(*counted_loop(g, count, [g.input(g.random((3,)))], signature, step))
    assert_equals_litert(g, backend, runs=with_counts(g, 3, 1, 4))


def test_branches_of_different_shapes(backend):
    g = GraphBuilder()
    count = g.input(np.array(0, np.int32), name="count")

    def doubled(sub, x):
        return [sub.add("TILE", [x, sub.constant([2])], sub.tensor("float32"))]

    condition = binary(g, "LESS", count, g.constant(1), "bool")
    g.output(*branch(g, condition, g.input(g.random((3,))), (3,), squared, doubled))
    assert_equals_litert(g, backend, runs=with_counts(g, 0, 1, 0))


def test_case(backend):
    g = GraphBuilder()
    index, x = g.input(np.array(0, np.int32), name="count"), g.input(g.random((3,)))
    bodies = [squared, halved, lambda sub, y: [binary(sub, "ADD", y, y)]]
    graphs = [function(g, [("float32", (3,))], body) for body in bodies]
    table = options("StablehloCase", branch_subgraph_indices=graphs)
    g.case("STABLEHLO_CASE", [index, x], "float32", table)
    assert_equals_litert(g, backend, runs=with_counts(g, 0, 1, 2, -1, 7))


def test_a_composite_runs_its_decomposition(backend):
    g = GraphBuilder()
    decomposition = function(g, [("float32", (3,))], squared)
    table = schema.StableHLOCompositeOptionsT("acme.square", decomposition, [0], version=1)
    g.case("STABLEHLO_COMPOSITE", [g.input(g.random((3,)))], "float32", table)
    assert_equals_litert(g, backend)


def handle(g, name):
    table = options("VarHandle", container="", shared_name=name)
    return g.add("VAR_HANDLE", [], g.tensor("resource"), table)


def read(g, name, shape=(3,)):
    return g.add("READ_VARIABLE", [handle(g, name)], g.tensor("float32", shape))


def assign(g, name, value):
    g.add("ASSIGN_VARIABLE", [handle(g, name), value], [])


def initialize(g, **values):
    sub = g.subgraph()
    for name, data in values.items():
        assign(sub, name, sub.constant(data))
    g.add("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=sub.index))


def test_a_streaming_buffer(backend):
    g = GraphBuilder()
    initialize(g, history=g.random((3,)), gain=g.random((5,)))
    parts = [read(g, "history"), g.input(g.random((2,)))]
    window = g.add("CONCATENATION", parts, g.tensor("float32"), options("Concatenation"))
    newest = g.add("SLICE", [window, g.constant([2]), g.constant([3])], g.tensor("float32"))
    assign(g, "history", newest)
    g.output(binary(g, "MUL", window, read(g, "gain", (5,))), read(g, "history"))
    assert_equals_litert(g, backend, runs=fresh_feeds(g, 4))


def test_a_variable_assigned_inside_a_loop(backend):
    g = GraphBuilder()
    initialize(g, total=g.random((3,)))
    count = g.input(np.array(2, np.int32), name="count")

    def step(sub, _, x):
        assign(sub, "total", binary(sub, "ADD", read(sub, "total"), x))
        return halved(sub, x)

    counted_loop(g, count, [g.input(g.random((3,)))], [("float32", (3,))], step)
    g.output(read(g, "total"))
    assert_equals_litert(g, backend, runs=with_counts(g, 2, 0, 3))


def test_reading_a_variable_that_was_never_assigned_is_refused():
    g = GraphBuilder()
    g.output(read(g, "missing"))
    with pytest.raises(ef.ModelError, match="before anything has assigned it"):
        ef.load(g.build(), "reference").run({})


def test_a_sub_graph_that_calls_itself_is_refused():
    g = GraphBuilder()
    table = schema.StableHLOCompositeOptionsT("acme.forever", 0)
    g.case("STABLEHLO_COMPOSITE", [g.input(g.random((3,)))], "float32", table)
    with pytest.raises(ef.ModelError, match="nest over"):
        ef.load(g.build(), "reference").run(g.feeds)
