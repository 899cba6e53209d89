"""Branches, loops, sequences and recurrent layers."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import edgefuse as ef
from edgefuse.compiler.schedule import Compute
from tests.importers.onnx.builder import Graph, check, normal, traced

FOREVER = np.iinfo(np.int64).max


def sub_graph(build, parameters=0):
    g = Graph()
    results = build(g, *(g.parameter() for _ in range(parameters)))
    return g.proto(*map(g.Identity, results))


def loop_body(build, carried=1):
    """`build` takes the graph, the step, the condition and the carried values."""
    g = Graph()
    step, going = g.input(np.int64(0)), g.input(np.True_)
    results = build(g, step, going, *(g.parameter() for _ in range(carried)))
    return g.proto(*map(g.Identity, results))


def stage_count(g, *outputs):
    return sum(isinstance(stage, Compute) for stage in traced(g.file(*outputs), g.feeds))


def test_branches_of_one_shape_stay_on_the_device(backend):
    g = Graph()
    x = g.input(normal(2, 3))
    y = g.If(
        g.Greater(g.ReduceSum(x), 0.0),
        then_branch=sub_graph(lambda b: [b.MatMul(x, normal(3, 3))]),
        else_branch=sub_graph(lambda b: [b.Neg(x)]),
    )
    check(g.file(y), backend, {x: abs(normal(2, 3))}, {x: -abs(normal(2, 3))})
    assert stage_count(g, y) == 1


def test_branches_of_different_shapes(quick_backend):
    g = Graph()
    x, flag = g.input(normal(4)), g.input(np.True_)
    y = g.If(
        flag,
        then_branch=sub_graph(lambda b: [b.Concat(x, x, axis=0)]),
        else_branch=sub_graph(lambda b: [b.Gather(x, [1])]),
    )
    check(g.file(y), quick_backend, g.feeds, {**g.feeds, flag: np.array(False)}, g.feeds)


def test_a_bad_index_counts_only_in_the_branch_that_is_taken(quick_backend):
    g = Graph()
    x, index = g.input(normal(4)), g.input(np.array([9]))
    y = g.If(
        flag := g.input(np.False_),
        then_branch=sub_graph(lambda b: [b.Gather(x, index)]),
        else_branch=sub_graph(lambda b: [b.Gather(x, [0])]),
    )
    model = g.check(quick_backend, y)
    with pytest.raises(ef.InputError, match="out of range"):
        model.run({**g.feeds, flag: np.array(True)})


@pytest.mark.parametrize(("trips", "condition"), [(5, None), (5, True), (0, True), (5, False)])
def test_a_counted_loop_stacks_its_rows(quick_backend, trips, condition):
    g = Graph()

    def step(b, number, going, x):
        y = b.Tanh(b.Add(b.MatMul(x, normal(3, 3)), b.Cast(number, to=1)))
        return going, y, b.ReduceMax(y, keepdims=0)

    results = g.Loop(trips, condition, g.input(normal(2, 3)), body=loop_body(step), outputs=2)
    g.check(quick_backend, *results)
    assert condition is False or stage_count(g, *results) <= 1


@pytest.mark.parametrize("trips", [None, FOREVER, 6])
def test_a_loop_that_stops_on_its_data_takes_no_stage_per_step(quick_backend, trips):
    g = Graph()
    x = g.input(np.float32(1))

    def step(b, number, going, value):
        return b.Less(value, 1000.0), b.Mul(value, 1.5), b.Neg(value)

    last, rows = g.Loop(trips, True, x, body=loop_body(step), outputs=2)
    starts = [{x: np.array(start, np.float32)} for start in (1, 30, 2000, 0.01)]
    check(g.file(last, rows), quick_backend, *starts)
    assert stage_count(g, last, rows) <= 2


def test_a_count_from_data_stays_on_the_device(backend):
    g = Graph()
    trips = g.input(np.int64(3))
    body = loop_body(lambda b, number, going, total: (going, b.Add(total, number)))
    y = g.Loop(trips, None, 0, body=body)
    check(g.file(y), backend, *({trips: np.array(n)} for n in (3, 0, -2, 100)))
    assert stage_count(g, y) == 1


def test_a_counted_loop_that_breaks(quick_backend):
    g = Graph()
    body = loop_body(lambda b, number, going, x: (b.Less(x, 5.0), b.Mul(x, 2.0)))
    g.check(quick_backend, g.Loop(9, None, g.input(np.float32(1)), body=body))


ROWS = {
    "gather": lambda b, x, n: b.Gather(x, n),
    "slice": lambda b, x, n: b.Squeeze(b.Slice(x, b.Add(n, [0]), b.Add(n, [1])), [0]),
    "sequence": lambda b, x, n: b.SequenceAt(b.SplitToSequence(x, keepdims=0), n),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("in_sequence", [False, True])
def test_a_loop_over_detections_when_there_are_none(quick_backend, name, in_sequence):
    g = Graph()
    scores = g.input(np.zeros(4, np.float32))
    boxes = g.Compress(normal(4, 3), g.Greater(scores, 0.0), axis=0)

    def step(b, number, going, done):
        row = ROWS[name](b, boxes, number)
        more = b.SequenceInsert(done, row) if in_sequence else b.Concat(done, row, axis=0)
        return going, more, b.Neg(row)

    body = loop_body(step)
    body.output[2].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [3]))
    first = g.SequenceConstruct(normal(3)) if in_sequence else g.input(normal(3), [None])
    done, rows = g.Loop(g.Gather(g.Shape(boxes), 0), True, first, body=body, outputs=2)
    source = g.file(g.ConcatFromSequence(done, axis=0) if in_sequence else done, rows)
    found = {**g.feeds, scores: np.array([1, 0, 1, 0], np.float32)}
    check(source, quick_backend, g.feeds, found, g.feeds)


def test_a_loop_that_runs_reports_a_body_that_does_not_fit():
    g = Graph()
    body = loop_body(lambda b, number, going, x: (going, b.Squeeze(x, [0])))
    source = g.file(g.Loop(g.input(np.int64(1)), True, g.input(normal(2, 3)), body=body))
    with pytest.raises(ef.ModelError, match="cannot squeeze"):
        ef.load(source, "reference").run(g.feeds)


def test_a_loop_whose_tensor_grows(quick_backend):
    g = Graph()
    body = loop_body(lambda b, number, going, x: (going, b.Concat(x, b.Sin(x), axis=0)))
    g.check(quick_backend, g.Loop(3, True, g.input(normal(2), [None]), body=body))


def test_a_loop_that_fills_a_sequence(quick_backend):
    g = Graph()
    x = g.input(normal(3, 2))

    def step(b, number, going, sequence):
        return going, b.SequenceInsert(sequence, b.Exp(b.Gather(x, number)))

    sequence = g.Loop(3, True, g.SequenceEmpty(), body=loop_body(step))
    g.check(quick_backend, g.ConcatFromSequence(sequence, axis=1, new_axis=1))


def test_sequence_operators(quick_backend):
    g = Graph()
    x, position = g.input(x_data := normal(5, 2)), g.input(np.int64(-2))
    uneven, rows = g.SplitToSequence(x, 2), g.SplitToSequence(x, keepdims=0)
    edited = g.SequenceErase(g.SequenceInsert(uneven, x, 1), 0)
    inner = Graph()
    body = inner.proto(inner.Neg(inner.input(x_data, None)))
    body.output[0].type.CopyFrom(body.input[0].type)
    negated = g.SequenceMap(edited, body=body)
    g.check(
        quick_backend,
        *(g.SequenceAt(sequence, position) for sequence in (uneven, rows)),
        g.SequenceLength(edited),
        g.ConcatFromSequence(negated, axis=0),
        g.OptionalGetElement(g.Optional(x)),
    )


def test_scan_along_other_axes_and_backwards(quick_backend):
    g = Graph()

    def step(b, total, x, y):
        total = b.Add(b.Mul(total, x), y)
        return total, total

    results = g.Scan(
        *(g.input(normal(2)), g.input(normal(2, 5)), g.input(normal(5, 2))),
        body=sub_graph(step, 3),
        num_scan_inputs=2,
        scan_input_axes=[-1, 0],
        scan_input_directions=[1, 0],
        scan_output_axes=[1],
        scan_output_directions=[1],
        outputs=2,
    )
    g.check(quick_backend, *results)


LAYERS = [
    ("RNN", 1, {"activations": ["Relu", "Softsign"]}),
    ("GRU", 3, {}),
    ("GRU", 3, {"linear_before_reset": 1, "clip": 0.8}),
    ("LSTM", 4, {}),
    ("LSTM", 4, {"input_forget": 1, "clip": 0.8}),
    (
        "LSTM",
        4,
        {
            "activations": ["HardSigmoid", "Tanh", "LeakyRelu", "Sigmoid", "ScaledTanh", "Tanh"],
            "activation_alpha": [0.3, 0.1, 0.9],
            "activation_beta": [0.4, 1.2],
        },
    ),
]


@pytest.mark.parametrize(("op_type", "gates", "attributes"), LAYERS)
def test_recurrent_layers_in_both_directions_with_lengths(
    quick_backend, op_type, gates, attributes
):
    g, rows = Graph(), gates * 5
    x, lengths = g.input(normal(4, 3, 2)), g.input(np.array([4, 2, 0], np.int32))
    inputs = [x, normal(2, rows, 2), normal(2, rows, 5) / 2, normal(2, 2 * rows), lengths]
    inputs += [normal(2, 3, 5), normal(2, 3, 5, seed=1), normal(2, 15)][: 3 if gates == 4 else 1]
    options = {"hidden_size": 5, "direction": "bidirectional", "outputs": 2 + (gates == 4)}
    results = g.node(op_type, *inputs, **options, **attributes)
    g.check(quick_backend, *results)
    assert stage_count(g, *results) == 1


def test_an_lstm_of_any_length(backend):
    g = Graph()
    x = g.input(normal(3, 1, 4), ["steps", 1, 4])
    y = g.LSTM(x, normal(1, 32, 4), normal(1, 32, 8) / 2, hidden_size=8)
    check(g.file(y), backend, *({x: normal(steps, 1, 4)} for steps in (3, 5, 40)))
