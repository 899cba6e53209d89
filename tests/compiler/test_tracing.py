"""One trace holds at every valid size, and evaluates nothing that depends on an input."""

import itertools

import numpy as np
import pytest

import edgefuse as ef
from benchmarks import networks
from conformance.onnx_models import sentence, uniform
from edgefuse import operators as ops
from edgefuse.compiler.schedule import Compute
from edgefuse.compiler.tracing import trace_fixed, trace_general
from edgefuse.errors import NeedsDataError
from edgefuse.importers import Request, TensorSpec, open_model
from edgefuse.operators import sizes
from tests.backends import assert_matches
from tests.graphs import FunctionFile, noise
from tests.importers.onnx.builder import Graph, normal, session
from tests.importers.tflite.oracle import LiteRT
from tests.schedules import BrokenGuardError, assert_typical_sizes_fit, interpret, sample_of

FAR = np.iinfo(np.int64).max


def opened(source):
    return open_model(memoryview(source), Request())


def assert_holds(schedule, source, feeds):
    assert_typical_sizes_fit(schedule)
    oracle = session(source)
    for feed in feeds:
        actual = interpret(schedule, [feed[name] for name in schedule.feeds])
        for pair in zip(actual, oracle.run(None, feed), strict=True):
            assert_matches(*pair)


def assert_general(source, feeds):
    schedule = trace_general(opened(source))
    assert_holds(schedule, source, feeds)
    return schedule


def extent(g, x, axis):
    return g.Gather(g.Shape(x), [axis])


def shape(g, *parts):
    return g.Concat(*(x if isinstance(x, str) else [x] for x in parts), axis=0)


def expanded(g, x):
    """As PyTorch exports `x[:, None].expand(-1, x.shape[1], -1)`."""
    wanted = shape(g, -1, extent(g, x, 1), -1)
    return g.Expand(g.Unsqueeze(x, [1]), g.Where(g.Equal(wanted, -1), 1, wanted))


def rolled(g, x):
    return g.Add(g.Concat(g.Slice(x, [1], [FAR], [1]), g.Slice(x, [0], [1], [1]), axis=1), x)


def padded_to_a_multiple(g, x):
    missing = g.Mod(g.Sub([4], g.Mod(extent(g, x, 1), [4])), [4])
    padded = g.Pad(x, shape(g, 0, 0, 0, missing))
    return g.Reshape(
        padded, shape(g, extent(g, x, 0), g.Div(extent(g, padded, 1), [4]), 4), allowzero=1
    )


def halved_in_floats(g, x, rounding):
    half = g.node(rounding, g.Div(g.Add(g.Cast(extent(g, x, 1), to=1), 1.0), 2.0))
    return g.Cast(half, to=7)


def best_three(g, x):
    return g.TopK(x, g.Min(extent(g, x, 1), [3]), outputs=2)[0]


MATRICES = {
    "a tail": lambda g, x: g.Slice(x, [-3], [FAR], [1]),
    "a head": lambda g, x: g.Slice(x, [0], [3], [1]),
    "a strided middle": lambda g, x: g.Slice(x, [1, 2], [-1, 6], [0, 1], [1, 2]),
    "a backward slice": lambda g, x: g.Slice(x, [-2], [-FAR], [1], [-2]),
    "a slice to a computed end": lambda g, x: g.Slice(x, [0], g.Sub(extent(g, x, 0), [2]), [1]),
    "a roll": rolled,
    "a concatenation": lambda g, x: g.Concat(x, g.Relu(x), axis=1),
    "a pad or cut to a length": lambda g, x: g.Pad(
        x, shape(g, 0, 0, 0, g.Sub([5], extent(g, x, 1)))
    ),
    "a pad to a multiple": padded_to_a_multiple,
    "a flat reshape": lambda g, x: g.Reshape(x, [-1]),
    "a reshape that copies an extent": lambda g, x: g.Reshape(x, [0, 0, 1]),
    "an expansion": expanded,
    "a tiling": lambda g, x: g.Tile(x, shape(g, extent(g, x, 1), 2)),
    "a range": lambda g, x: g.Range(2, g.Squeeze(extent(g, x, 1), [0]), 2),
    "a squeeze": lambda g, x: g.Squeeze(g.ReduceSum(x, [1]), [1]),
    "a softmax": lambda g, x: g.Softmax(x),
    "a running sum": lambda g, x: g.CumSum(x, 1, exclusive=1, reverse=1),
    "a product": lambda g, x: g.MatMul(x, g.Transpose(x)),
    "a size that is computed in floats": lambda g, x: g.ConstantOfShape(
        shape(g, *(halved_in_floats(g, x, name) for name in ("Floor", "Ceil", "Identity", "Sqrt")))
    ),
    "a size from a logarithm": lambda g, x: g.ConstantOfShape(
        g.Cast(g.Log(g.Add(g.Cast(extent(g, x, 1), to=1), 1.0)), to=7)
    ),
    "a top k": best_three,
    "a filter": lambda g, x: g.GatherND(x, g.Transpose(g.NonZero(g.Greater(x, 0.5)))),
}


@pytest.mark.parametrize("name", MATRICES)
def test_operators_at_every_size(name):
    g = Graph()
    x = g.input(normal(2, 2), ["rows", "columns"])
    feeds = [{x: normal(*size)} for size in itertools.product((0, 1, 2, 5), (0, 1, 2, 3, 4, 9))]
    assert_general(g.file(MATRICES[name](g, x)), feeds)


def scaled_by_sizes(g, x):
    sides = g.Cast(g.Slice(g.Shape(x), [2], [4]), to=1)
    scales = g.Concat([1.0, 1.0], g.Div(g.Add(sides, 3.0), sides), axis=0)
    return g.Resize(x, None, scales, mode="linear")


IMAGES = {
    "same padding": lambda g, x: g.Conv(
        x, normal(3, 2, 3, 4), auto_pad="SAME_UPPER", strides=[2, 3]
    ),
    "ceil mode": lambda g, x: g.AveragePool(
        x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
    ),
    "a global mean": lambda g, x: g.Mul(x, g.GlobalAveragePool(x)),
    "a transposed convolution": lambda g, x: g.ConvTranspose(x, normal(2, 3, 3, 3), strides=[2, 2]),
    "a resize by scales": lambda g, x: g.Resize(x, None, [1.0, 1.0, 2.0, 3.0]),
    "a resize by computed scales": scaled_by_sizes,
    "a resize to a size": lambda g, x: g.Resize(x, None, None, [1, 2, 5, 4], mode="linear"),
    "aligned corners": lambda g, x: g.Resize(
        *(x, None, None, shape(g, 1, 2, extent(g, x, 3), extent(g, x, 2))),
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
    "antialiasing": lambda g, x: g.Resize(x, None, None, [1, 2, 3, 3], mode="linear", antialias=1),
    "edge padding": lambda g, x: g.Pad(x, [0, 0, 2, 2] * 2, mode="edge"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_image_operators_at_every_size(name):
    g = Graph()
    x = g.input(normal(1, 2, 2, 2), [1, 2, "height", "width"])
    feeds = [{x: normal(1, 2, *size)} for size in itertools.product((1, 2, 3, 8), (1, 2, 7, 12))]
    assert_general(g.file(IMAGES[name](g, x)), feeds)


def test_a_slice_whose_length_is_an_input():
    g = Graph()
    x, k = g.input(normal(6, 2), ["rows", 2]), g.input([1])
    ends = itertools.product((0, 1, 6), (-FAR, -2, 0, 1, 4, 9, FAR))
    feeds = [{x: normal(rows, 2), k: np.array([n])} for rows, n in ends]
    assert_general(g.file(g.Slice(x, g.Neg(k), [FAR], [0]), g.Slice(x, [0], k, [0])), feeds)


def test_counts_that_do_not_need_one_another_share_a_stage():
    g = Graph()
    x = g.input(normal(4), ["length"])
    kept = [g.Compress(x, g.Greater(x, least)) for least in (-9.0, 0.0, 0.0, 1.0, 9.0)]
    schedule = assert_general(g.file(*kept), [{x: normal(n)} for n in (0, 1, 2, 30)])
    computes = [isinstance(stage, Compute) for stage in schedule.stages]
    assert computes == [True, False, False, False, False, True]


def test_work_waits_for_the_guards_that_it_relies_on():
    g = Graph()
    x, length = g.input(normal(6), ["length"]), g.input([2])
    square = g.Mul(length, length)
    early = g.ConstantOfShape(square)
    head = g.Slice(x, [0], g.Add(length, [1]))
    count = g.Shape(g.Compress(head, g.Greater(head, -9.0)))
    first, _ = g.Split(x, shape(g, square, count), outputs=2)
    schedule = trace_general(opened(g.file(early, g.NonZero(first))))
    with pytest.raises(BrokenGuardError):
        interpret(schedule, [normal(6), np.array([3])])


def test_a_row_of_no_rows_fails_the_check_and_reads_nothing():
    g = Graph()
    x, index = g.input(normal(2, 3), ["rows", 3]), g.input([0])
    schedule = trace_general(opened(g.file(g.Gather(x, index))))
    with pytest.raises(ef.InputError, match="out of range"):
        interpret(schedule, [normal(0, 3), np.array([0])])


def test_what_the_model_requires_is_solved():
    g = Graph()
    new, past = g.input(normal(1, 4), [None, None]), g.input(normal(1, 4), [None, 4])
    mask = g.input(normal(2, 1), [None, 1])
    source = g.file(g.MatMul(g.Mul(g.Concat(past, new, axis=0), mask), normal(4, 3)))
    lengths = (1, 0), (0, 1), (1, 5), (3, 2)
    feeds = [{new: normal(n, 4), past: normal(k, 4), mask: normal(n + k, 1)} for n, k in lengths]
    schedule = assert_general(source, feeds)
    assert [key for _, key in schedule.entry.symbols] == ["feed0.0", "feed1.0"]


def test_a_sliced_table_of_positions_has_the_length_of_the_tokens():
    g = Graph()
    x = g.input(normal(1, 4), ["tokens", 4])
    source = g.file(g.Add(g.Slice(normal(20, 4), [0], extent(g, x, 0)), x))
    schedule = assert_general(source, [{x: normal(n, 4)} for n in (0, 1, 20)])
    lengths = {y.shape[0].expr for y in schedule.stages[0].work.nodes[-1].inputs}
    assert lengths == {schedule.entry.symbols[0][0]}
    with pytest.raises(ef.ModelError, match=r"\(20, 4\) and \(21, 4\) do not broadcast"):
        trace_general(opened(source), sample_of({x: normal(21, 4)}))


def test_exact_arithmetic_in_floats_gives_a_plain_size():
    g = Graph()
    x = g.input(normal(1, 4), [1, "length"])
    schedule = trace_general(opened(g.file(g.ConstantOfShape(halved_in_floats(g, x, "Floor")))))
    ((length, _),) = schedule.entry.symbols
    assert schedule.slots[schedule.outputs[0]].shape == ((length + 1) // 2,)


def pairs_of(a, b, lengths):
    return [{a: normal(m, 3), b: normal(n, 3, seed=1)} for m, n in lengths]


BROADCASTS = (4, 4), (1, 4), (5, 1), (1, 1), (0, 1), (1, 0)


def test_axes_of_different_names_broadcast():
    g = Graph()
    a, b = g.input(normal(1, 3), ["m", 3]), g.input(normal(1, 3), ["n", 3])
    assert_general(g.file(g.Mul(g.Add(a, b), a)), pairs_of(a, b, BROADCASTS))


@pytest.mark.parametrize("name", ["n", None])
def test_a_sample_that_broadcasts_gives_a_trace_for_every_broadcast(name):
    g = Graph()
    a, b = g.input(normal(1, 3), [name, 3]), g.input(normal(1, 3), [name, 3])
    source, feeds = g.file(g.MatMul(g.Add(a, b), normal(3, 2))), pairs_of(a, b, BROADCASTS)
    with pytest.raises(BrokenGuardError):
        assert_general(source, feeds)
    assert_holds(trace_general(opened(source), sample_of(feeds[1])), source, feeds)


def test_sizes_that_are_equal_in_a_sample_stay_apart():
    g = Graph()
    a, b = g.input(normal(1, 3), [None, 3]), g.input(normal(1, 3), [None, 3])
    source, feeds = g.file(g.Concat(a, b, axis=0)), pairs_of(a, b, BROADCASTS)
    general = trace_general(opened(source))
    for feed in feeds:
        schedule = trace_general(opened(source), sample_of(feed))
        assert_holds(schedule, source, feeds)
        assert schedule.typical == general.typical


def test_a_trace_that_fails_at_its_guesses_finds_others():
    def pairs(x):
        if x.shape[0] % 7 != 5:
            raise ef.ModelError("the length must be five more than a multiple of seven")
        return x + 1

    file = FunctionFile(pairs, [normal(5)])
    file.inputs = (TensorSpec("x0", np.dtype("float32"), (None,)),)
    schedule = trace_general(file)
    assert schedule.typical == {"feed0.0": 61}
    assert_matches(interpret(schedule, [normal(12)])[0], normal(12) + 1)


def test_a_graph_that_depends_on_its_sizes_needs_a_sample():
    g = Graph()
    x = g.input(normal(1, 8, 1), ["batch", "length", 1])
    source = g.file(g.DFT(x))
    with pytest.raises(NeedsDataError):
        trace_general(opened(source))
    schedule = trace_general(opened(source), sample_of({x: normal(2, 8, 1)}))
    assert_holds(schedule, source, [{x: normal(n, 8, 1)} for n in (1, 2, 3)])


def test_a_sample_is_not_evaluated(monkeypatch):
    def refuse(*_):
        raise AssertionError("the trace ran the model")

    g = Graph()
    x = g.input(normal(9), ["length"])
    kept = g.Compress(x, g.Greater(x, 0.0))
    source = g.file(g.Range(0, g.Cast(g.ReduceSum(kept, keepdims=0), to=7), 1))
    monkeypatch.setattr(sizes, "run_node", refuse)
    for trace in (trace_general, trace_fixed):
        schedule = trace(opened(source), sample_of(g.feeds))
        assert_holds(schedule, source, [{x: normal(9, seed=n) * 3} for n in range(4)])


def test_a_host_function_is_not_called_for_its_sizes():
    calls = []

    def positive(a):
        calls.append(a)
        return [a[a > 0]]

    file = FunctionFile(lambda x: ops.host("f", positive, [x], [((None,), x.dtype)]), [normal(5)])
    schedule = trace_general(file, sample_of({"x0": normal(5)}))
    assert not calls
    assert interpret(schedule, [np.float32([-1, 2])])[0].tolist() == [2]


def test_sentences():
    schedule = assert_general(networks.encoder("tokens"), [sentence(n) for n in (2, 3, 17)])
    assert (schedule.typical["feed0.0"], schedule.typical["feed0.1"]) == (1, 64)


def test_images(models):
    sides = (1, 32, 32), (2, 64, 96), (1, 160, 32)
    feeds = [{"input": uniform(n, 3, *size) * 255} for n, *size in sides]
    schedule = assert_general((models / "yunet_dynamic.onnx").read_bytes(), feeds)
    assert list(schedule.typical.values()) == [1, 3, 512, 512]


SKETCHES = {
    "a resize": lambda x: ef.ops.resize(x, size=(4, 5)),
    "same padding": lambda x: ef.ops.conv2d(x, normal(3, 3, 3, 2), stride=2, padding="same"),
    "pooling": lambda x: ef.ops.average_pool2d(x, size=3, stride=2, padding="same"),
    "a mean": lambda x: x - ef.ops.mean(x, axis=(1, 2), keepdims=True),
    "a crop": lambda x: x[:, 1:-1, ::-2],
}


@pytest.mark.parametrize("name", SKETCHES)
def test_sketches_at_every_size(name):
    builder = ef.Builder()
    builder.output("y", SKETCHES[name](builder.input("x", [None, None, None, 2])))
    sketch = builder.graph()
    schedule = trace_general(sketch)
    for size in itertools.product((0, 1, 2), (1, 2, 7), (1, 6)):
        x = normal(*size, 2)
        (expected,) = interpret(trace_fixed(sketch, sample_of({"x": x})), [x])
        assert_matches(interpret(schedule, [x])[0], expected)


def test_a_tflite_batch(models):
    data = (models / "mlperf_resnet8_int8.tflite").read_bytes()
    schedule, oracle = trace_general(opened(data)), LiteRT(data)
    for batch in (1, 3):
        x = noise(batch, 32, 32, 3, dtype=np.int8)
        (expected,) = oracle.run({schedule.feeds[0]: x}).values()
        assert_matches(interpret(schedule, [x])[0], expected)


def test_a_batch_that_must_be_a_number_is_one():
    g = Graph()
    x = g.input(normal(1, 2, 1), ["batch", "length", 1])
    schedule = assert_general(g.file(g.DFT(x, None, 0)), [{x: normal(1, n, 1)} for n in (1, 5)])
    assert [key for _, key in schedule.entry.symbols] == ["feed0.1"]
