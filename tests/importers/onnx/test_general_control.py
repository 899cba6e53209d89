"""Selections, branches and loops that one program serves, whatever their counts turn out to be."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.compiler.tracing import trace_general
from edgefuse.importers import Request, open_model
from tests.backends import assert_matches
from tests.importers.onnx.builder import Graph, check, normal, session
from tests.importers.onnx.test_control import FOREVER, loop_body, sub_graph
from tests.importers.onnx.test_selection import detections
from tests.schedules import interpret

LENGTHS = 5, 0, 1, 2, 9


def check_general(source, backend, feeds):
    """One trace, made without data, passes its guards and gives ONNX Runtime's answers."""
    schedule, oracle = trace_general(open_model(memoryview(source), Request())), session(source)
    for feed in feeds:
        results = interpret(schedule, [feed[name] for name in schedule.feeds])
        for actual, expected in zip(results, oracle.run(None, feed), strict=True):
            assert_matches(actual, expected)
    check(source, backend, *feeds)


def rows_of_any_number(g, lengths=LENGTHS):
    x = g.input(normal(5, 3), ["rows", 3])
    return x, [{x: normal(n, 3)} for n in lengths]


def length_of(g, x):
    return g.Gather(g.Shape(x), 0)


def test_selections(quick_backend):
    g = Graph()
    x, feeds = rows_of_any_number(g)
    mask = g.Greater(g.Gather(x, 0, axis=1), 0.0)
    # Two selections by one mask have one length, so they can be added.
    first, second = (g.GatherND(y, g.Transpose(g.NonZero(mask))) for y in (x, g.Neg(x)))
    distinct = g.Unique(g.Round(x), sorted=0, outputs=4)
    source = g.file(g.Mul(first, second), g.Compress(x, mask, axis=0), g.NonZero(x), *distinct)
    check_general(source, quick_backend, feeds)


def test_suppression_behind_a_test_for_no_boxes(quick_backend):
    g = Graph()
    boxes, scores = (g.input(x) for x in detections(1, 1, 40))
    keep = g.Greater(g.Reshape(scores, [-1]), 0.0)
    kept, ranks = g.Compress(boxes, keep, axis=1), g.Compress(scores, keep, axis=2)

    def suppressed(b):
        shifted = b.Sub(kept, b.ReduceMax(kept))
        return [b.Gather(b.NonMaxSuppression(shifted, ranks, [FOREVER], [0.3]), 2, axis=1)]

    chosen = g.If(
        g.Equal(g.Size(kept), 0),
        then_branch=sub_graph(lambda b: [np.zeros(0, np.int64)]),
        else_branch=sub_graph(suppressed),
    )
    one = np.where(np.arange(40) == 7, 1, -1).astype(np.float32).reshape(1, 1, 40)
    feeds = [{**g.feeds, scores: x} for x in (g.feeds[scores], -abs(one), one, abs(one))]
    check_general(g.file(chosen, g.Gather(kept, chosen, axis=1)), quick_backend, feeds)


def test_a_branch_on_the_total_of_many_counts(quick_backend):
    g = Graph()
    x = g.input(normal(4))
    joined = g.Concat(*(g.Compress(x, g.Greater(x, n / 8)) for n in range(12)), axis=0)
    y = g.If(
        g.Equal(g.Size(joined), 0),
        then_branch=sub_graph(lambda b: [np.float32([7])]),
        else_branch=sub_graph(lambda b: [b.Neg(joined)]),
    )
    feeds = [{x: np.float32([first, -1, -1, -1])} for first in (2, -1, 0.1)]
    check_general(g.file(y), quick_backend, feeds)


def test_branches_on_data_that_differ_in_extent(backend):
    g = Graph()
    (x, feeds), flag = rows_of_any_number(g, (4, 0, 1)), g.input(np.True_)
    y = g.If(
        flag,
        then_branch=sub_graph(lambda b: [b.Concat(x, b.Neg(x), axis=0)]),
        else_branch=sub_graph(lambda b: [b.Transpose(x)]),
    )
    feeds = [{**feed, flag: np.array(taken)} for feed in feeds for taken in (True, False)]
    check_general(g.file(g.Exp(y)), backend, feeds)


def test_branches_that_both_read_sizes_and_nest(quick_backend):
    g = Graph()
    x, feeds = rows_of_any_number(g, (5, 0, 1, 2, 9, 12, 3))

    def twice_filtered(b):
        some = b.Compress(x, b.Greater(b.Gather(x, 0, axis=1), -0.5), axis=0)
        inner = b.If(
            b.Greater(length_of(b, some), 2),
            then_branch=sub_graph(lambda c: [c.Compress(some, c.Less(c.Reshape(some, [-1]), 0.0))]),
            else_branch=sub_graph(lambda c: [c.ReduceSum(some, [0], keepdims=0)]),
        )
        return [b.Sin(inner)]

    y = g.If(
        g.Greater(g.ReduceSum(x), 0.0),
        then_branch=sub_graph(twice_filtered),
        else_branch=sub_graph(lambda b: [b.Unique(b.Round(x))]),
    )
    check_general(g.file(y), quick_backend, [*feeds, *({x: -feed[x]} for feed in feeds)])


def test_what_a_branch_requires_holds_only_where_it_runs(quick_backend):
    g = Graph()
    x, feeds = rows_of_any_number(g)
    y = g.If(
        g.Greater(length_of(g, x), 2),
        then_branch=sub_graph(lambda b: [b.Gather(x, [1, 2])]),
        else_branch=sub_graph(lambda b: [x]),
    )
    z = g.If(
        g.Equal(length_of(g, x), 0),
        then_branch=sub_graph(lambda b: [np.full(3, -1)]),
        else_branch=sub_graph(lambda b: [b.ArgMax(x, keepdims=0)]),
    )
    check_general(g.file(y, z), quick_backend, feeds)


def test_branches_that_fix_an_extent_or_differ_in_rank(quick_backend):
    g = Graph()
    x, feeds = rows_of_any_number(g)
    is_single = g.Equal(length_of(g, x), 1)
    otherwise = sub_graph(lambda b: [x])
    y = g.If(is_single, then_branch=sub_graph(lambda b: [b.Squeeze(x, [0])]), else_branch=otherwise)
    wider = sub_graph(lambda b: [b.Add(b.Add(b.Squeeze(x, [0]), x), normal(4, 3))])
    z = g.If(is_single, then_branch=wider, else_branch=sub_graph(lambda b: [x]))
    check(g.file(y, z), quick_backend, *feeds)


def row_at(b, x, number, length=1):
    return b.Slice(x, b.Unsqueeze(number, [0]), b.Unsqueeze(b.Add(number, length), [0]), [0])


@pytest.mark.parametrize("at_front", [False, True])
def test_a_loop_that_slices_by_its_counter_and_grows(quick_backend, at_front):
    g = Graph()
    x, feeds = rows_of_any_number(g, LENGTHS if at_front else (*LENGTHS, 5000))

    def step(b, number, going, total, rows):
        total = b.Tanh(b.Add(total, row_at(b, x, number)))
        return going, total, b.Concat(*[rows, total, b.Neg(total)][:: 1 - 2 * at_front], axis=1)

    first = normal(1, 3), normal(1, 2)
    results = g.Loop(length_of(g, x), True, *first, body=loop_body(step, 2), outputs=2)
    check_general(g.file(*results), quick_backend, feeds)


def test_a_count_from_data_fills_a_sequence(quick_backend):
    g = Graph()
    trips, x = g.input(np.int64(3)), g.input(normal(9, 2, 3))
    rows = g.SplitToSequence(x, keepdims=0)

    def step(b, number, going, sequence):
        return going, b.SequenceInsert(sequence, b.Exp(b.SequenceAt(rows, number)))

    sequence = g.Loop(trips, True, g.SequenceConstruct(normal(2, 3)), body=loop_body(step))
    joined = [g.ConcatFromSequence(sequence, axis=-1, new_axis=new) for new in (0, 1)]
    feeds = [{**g.feeds, trips: np.array(n)} for n in (*LENGTHS, -4)]
    check_general(g.file(*joined, g.SequenceLength(sequence)), quick_backend, feeds)


@pytest.mark.parametrize("trips", [None, FOREVER, 12])
def test_a_loop_that_stops_on_its_data_grows_and_stacks(quick_backend, trips):
    g = Graph()
    x, going = g.input(np.float32([1])), g.input(np.True_)

    def step(b, number, going, value, seen):
        return b.Less(value, 1000.0), b.Mul(value, 1.5), b.Concat(seen, value, axis=0), b.Neg(value)

    body = loop_body(step, 2)
    results = g.Loop(trips, going, x, np.zeros(0, np.float32), body=body, outputs=3)
    feeds = [{**g.feeds, x: np.float32([start])} for start in (1, 30, 2000, 0.01)]
    check_general(g.file(*results), quick_backend, feeds)


def chunks(g, x):
    """Sums `x` in chunks of four rows, of which the last may be shorter."""

    def step(b, number, going, start, sums):
        total = b.ReduceSum(row_at(b, x, start, 4), [0])
        following = b.Add(start, 4)
        return b.Less(following, length_of(b, x)), following, b.Concat(sums, total, axis=0)

    return g.Loop(None, True, 0, np.zeros((0, 3), np.float32), body=loop_body(step, 2), outputs=2)


def test_slices_by_a_carried_counter(quick_backend):
    g = Graph()
    x, feeds = rows_of_any_number(g, (8, 4, 40))
    check_general(g.file(*chunks(g, x)), quick_backend, feeds)


def test_a_slice_that_passes_the_end_is_shorter(quick_backend):
    g = Graph()
    x, feeds = rows_of_any_number(g, (8, 6, 12, 0))
    check(g.file(*chunks(g, x)), quick_backend, *feeds)


def test_a_loop_that_reads_its_growing_tensor_is_unrolled_up_to_a_limit():
    g = Graph()

    def step(b, number, going, x):
        return going, b.Concat(x, b.Cast(b.Shape(x), to=1), axis=0)

    trips = g.input(np.int64(3))
    source = g.file(g.Loop(trips, True, normal(1), body=loop_body(step)))
    model = check(source, "reference", g.feeds)
    with pytest.raises(ef.ModelError, match="runs for over 4096 steps"):
        model.run({trips: np.array(5000)})
