"""Exported libraries in real C programs. Small graphs are held against ONNX Runtime."""

import numpy as np
import pytest

import edgefuse as ef
from conformance.c_export import agrees
from conformance.c_program import CError, missing_tools, same_bits
from edgefuse.compiler.c_library.script import Failure
from edgefuse.target import NAMED
from tests.api.test_state import CONTEXT, ByHand, Decoder, run_both
from tests.backends import assert_matches
from tests.c_library.conftest import require_opencl, require_tools
from tests.importers.onnx.builder import Graph, normal, session


def failure_of(call, *arguments):
    with pytest.raises(CError) as caught:
        call(*arguments)
    return caught.value.code


def check(program, source, feeds):
    feeds = {name: np.asarray(x) for name, x in feeds.items()}
    for y, expected in zip(
        program.run(feeds).values(), session(source).run(None, feeds), strict=True
    ):
        assert_matches(y, expected)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("mnist_lstm_f32.tflite", "host"),
        ("mlperf_resnet8_f32.tflite", "host"),
        ("mlperf_kws_int8.tflite", "cortex-a76"),
        ("mlperf_anomaly_int8.tflite", "cortex-a72"),
        ("mlperf_kws_int8.tflite", "opencl"),
    ],
)
def test_real_models_give_the_bits_of_load(models, name, target, tmp_path):
    if target == "opencl":
        require_opencl()
    require_tools("cc", *missing_tools(NAMED.get(target, NAMED["rusticl"])))
    assert agrees(models / name, target, tmp_path)


def test_a_library_for_a_mali_runs_on_any_driver(exported):
    require_opencl()
    g = Graph()
    source = g.file(g.Conv(g.input(normal(1, 16, 12, 12)), normal(32, 16, 3, 3)))
    with exported(source, "mali-g610") as program:
        check(program, source, g.feeds)


def test_dynamic_shapes(exported, target):
    g = Graph()
    x, mask = g.input(normal(1, 8), ["n", 8]), g.input(normal(1, 1), ["n", 1])
    y = g.Softmax(g.MatMul(g.Relu(g.MatMul(x, normal(8, 40))), normal(40, 5)))
    product = g.Mul(y, mask)
    source = g.file(product, g.Identity(x), g.Identity(product), g.Shape(y), g.Neg(normal(3)))
    with exported(source, target) as program:
        small = {x: normal(2, 8), mask: normal(2, 1)}
        assert failure_of(program.run_as_sized, small) == Failure.NOT_SIZED
        for n in (3, 0, 700, 1):
            check(program, source, {x: normal(n, 8), mask: normal(n, 1)})
        for shapes in (
            [(2, 9), (2, 1)],
            [(2, 8), (3, 1)],
            [(-1, 8), (-1, 1)],
            [(2**40, 8), (2**40, 1)],
        ):
            assert failure_of(program.resize, shapes) == Failure.SHAPES
        assert failure_of(program.run_as_sized, small) == Failure.NOT_SIZED
        assert failure_of(program.resize, [(2, 8), (2, 1)], -1) == Failure.ARGUMENT
        check(program, source, small)


@pytest.mark.parametrize(
    ("kind", "target"),
    [("concat", "host"), ("grouped", "host"), ("concat", "opencl")],
    indirect=["target"],
)
def test_a_cache_grows_up_to_the_limit(exported, kind, target):
    decoder = Decoder(kind)
    oracle = ByHand(decoder.source, decoder.pairs, decoder.first)
    with exported(decoder.source, target, state=decoder.pairs) as program:
        first = decoder.feeds(3)
        assert failure_of(program.run, first) == Failure.LIMIT
        program.limit = 5
        for feeds in (first, decoder.feeds(1), decoder.feeds(1)):
            run_both(program, oracle, feeds)
        feeds = decoder.feeds(1)
        assert failure_of(program.run, feeds) == Failure.LIMIT
        program.limit = CONTEXT  # The cache moves to larger memory.
        run_both(program, oracle, feeds)
        run_both(program, oracle, decoder.feeds(9))
        other = {name: np.concatenate([x, x]) for name, x in decoder.feeds(1).items()}
        assert failure_of(program.run, other) == Failure.SHAPES
        program.reset()
        run_both(program, ByHand(decoder.source, decoder.pairs, decoder.first), first)


def test_a_bad_index_leaves_the_state_as_it_was(exported, target):
    """Two of the variables trade places."""
    g = Graph()
    index, total, a, b = g.input(np.int64([1])), *(g.input(normal(1)) for _ in range(3))
    y = g.Add(g.Add(total, a), g.Gather(np.float32([1, 10, 100]), index))
    nexts = g.Identity(y), g.Identity(b), g.Identity(a)
    pairs = dict(zip((total, a, b), nexts, strict=True))
    source = g.file(y, *nexts)
    oracle = ByHand(source, pairs, dict.fromkeys(pairs, np.zeros(1, np.float32)))
    with pytest.raises(ef.InputError) as in_python:
        ef.load(source, "cpu", state=pairs).run([np.int64([3])])
    with exported(source, target, state=pairs) as program:
        run_both(program, oracle, {index: np.int64([1])})
        with pytest.raises(CError) as in_c:
            program.run({index: np.int64([3])})
        assert (in_c.value.code, str(in_c.value)) == (Failure.DATA, str(in_python.value))
        run_both(program, oracle, {index: np.int64([-1])})


def test_counts_from_data(exported, target):
    g, random = Graph(), np.random.default_rng(0)
    boxes, scores = g.input(random.random((1, 30, 4), "f")), g.input(random.random((1, 2, 30), "f"))
    kept = g.NonMaxSuppression(boxes, scores, np.int64([20]), [0.3], [0.5])
    source = g.file(
        kept, g.Gather(boxes, g.Gather(kept, 2, axis=1), axis=1), g.NonZero(g.Greater(scores, 0.9))
    )
    with exported(source, target) as program:
        found = program.run_as_sized(g.feeds)
        assert same_bits(found, dict(zip(found, session(source).run(None, g.feeds), strict=True)))
        check(program, source, {**g.feeds, scores: g.feeds[scores] * 0})
        check(program, source, {**g.feeds, scores: g.feeds[scores] + 1})
        program.limit = len(found[kept]) - 1
        assert failure_of(program.run, g.feeds) == Failure.LIMIT


def test_only_a_size_with_no_bound_needs_a_limit(exported):
    g = Graph()
    k = g.input(np.int64([2]))
    source = g.file(g.Slice(g.input(normal(9)), g.Neg(k), np.int64([2**62])))
    with exported(source) as program:
        program.limit = 3
        for value in (2, 0, 10**6):
            check(program, source, {**g.feeds, k: np.int64([value])})
    g = Graph()
    source = g.file(g.Range(np.int64(0), count := g.input(np.int64(7)), np.int64(1)))
    with exported(source) as program:
        assert failure_of(program.run, g.feeds) == Failure.LIMIT
        program.limit = 7
        check(program, source, g.feeds)
        assert failure_of(program.run, {count: np.int64(8)}) == Failure.LIMIT


def test_a_loop_ends_by_its_count_or_its_condition(exported, target):
    body, g = Graph(), Graph()
    *_, value = map(body.input, (np.int64(0), np.True_, np.float32(0)))
    doubled = body.Mul(value, 2.0)
    rounds, x = g.input(np.int64(3)), g.input(np.float32(1))
    source = g.file(
        g.Loop(rounds, np.array(True), x, body=body.proto(body.Less(doubled, 100.0), doubled))
    )
    with exported(source, target) as program:
        for count in (3, 0, 50):
            check(program, source, {**g.feeds, rounds: np.int64(count)})
