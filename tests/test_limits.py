"""The stated limits, and what holds below them whatever the model and its data."""

import _thread
import itertools
import signal
import threading

import numpy as np
import pytest
from onnx import TensorProto, helper

import edgefuse as ef
from edgefuse import limits
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I64
from edgefuse.graph import constant
from tests.backends import assert_matches
from tests.graphs import load_function, noise, run_function

X = noise(3, 4)


def growing(x):
    return ops.loop(lambda _, c: ([ops.pad(c[0], [(0, 1), (0, 0)])], []), [x], count=1 << 30)[0]


OVER_A_LIMIT = {
    "axes; the limit is 16": lambda x: ops.reshape(x, [1] * 15 + [3, 4]),
    "limit of 64 GiB": lambda x: ops.broadcast_to(x, (1 << 31, 3, 4)),
    "limit of 4 GiB": lambda x: x + ops.reduce("add", ops.iota([(1 << 30) + 1], 0, F32)),
    "limit is 65,536 elements": lambda x: ops.sizes_of(ops.full([1 << 17], 1, I64)),
    "mostly padding": lambda x: ops.pool(
        "max", ops.reshape(x, (1, 3, 4)), [1 << 30], stride=[1 << 29], padding=[(1 << 30, 1 << 30)]
    ),
    "268,435,456 parts": lambda x: ops.unstack(ops.broadcast_to(x, (1 << 28, 3, 4)), 0),
    "over 4096 steps": growing,
}


@pytest.mark.parametrize("message", OVER_A_LIMIT)
def test_what_is_over_a_limit_is_refused(message):
    with pytest.raises(ef.ModelError, match=message):
        run_function(OVER_A_LIMIT[message], [X], "cpu")


def test_a_trace_stops_at_the_limit_of_primitives(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(limits, "MAX_PRIMITIVES", 1000)
    with pytest.raises(ef.ModelError, match="over 1,000 primitives"):
        run_function(endless, [X], "cpu")


def onnx_graph(nodes, inputs=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.BOOL, ()) for name in "xy")
    return helper.make_graph(nodes, "graph", [x] * len(inputs), [y])


def test_a_file_with_too_many_nodes_is_refused(monkeypatch):
    names = ["x", *map(str, range(10)), "y"]
    nodes = [helper.make_node("Not", [a], [b]) for a, b in itertools.pairwise(names)]
    monkeypatch.setattr(limits, "MAX_NODES", 10)
    with pytest.raises(ef.ModelError, match="limit"):
        ef.load(helper.make_model(onnx_graph(nodes, "x")).SerializeToString(), cache=False)


def test_branches_nest_up_to_the_limit(monkeypatch):
    def nested(depth):
        node = helper.make_node("Not", ["x"], ["y"])
        other = onnx_graph([helper.make_node("Identity", ["x"], ["y"])])
        for _ in range(depth):
            then = onnx_graph([node])
            node = helper.make_node("If", ["x"], ["y"], then_branch=then, else_branch=other)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(onnx_graph([node], "x"), opset_imports=opsets).SerializeToString()

    assert not ef.load(nested(28), "cpu", cache=False).run([np.array(True)])["y"]
    monkeypatch.setattr(limits, "MAX_NESTING", 20)
    with pytest.raises(ef.ModelError, match="limit"):
        ef.load(nested(28), "cpu", cache=False)


def repeated(step, times):
    def function(x):
        for _ in range(times):
            x = step(x)
        return x

    return function


def long_expression(x):
    return ops.leaky_relu(ops.softplus(ops.gelu(x, approximate=True)), 0.1)


def after(anchor, function):
    return lambda x: function(anchor(x))


DEEP = {
    "elementwise": repeated(lambda x: ops.minimum(x, 2) - x * 0.5, 400),
    "views": repeated(lambda x: ops.reshape(ops.transpose(x), (3, 4)), 600),
    "epilogue": after(lambda x: ops.reduce("add", x, [0]), repeated(long_expression, 40)),
    "prologue": after(repeated(long_expression, 40), lambda x: ops.reduce("add", x, [0])),
    "pieces": repeated(lambda x: ops.slice_axis(ops.concat([x, -x], 0), 0, 1, 4), 40),
    "constants": lambda x: x + repeated(lambda c: ops.flip(c, [0]) + 1, 1500)(constant(X)),
}


@pytest.mark.parametrize("name", DEEP)
def test_depth_needs_no_stack(name):
    actual, expected = (run_function(DEEP[name], [X], backend) for backend in ("cpu", "reference"))
    assert_matches(actual[0], expected[0])


def halved_and_thirded(x):
    size = x.shape[0]
    for _ in range(1200):
        size = size // 2 + size // 3 + size % 5 + 2
    return ops.full([size], 1, F32)


def squared_as_data(x):
    size = ops.from_sizes(x.shape[:1])
    return ops.full(ops.sizes_of(repeated(lambda n: n * n, 60)(size) & 3), 1, F32)


@pytest.mark.parametrize("function", [halved_and_thirded, squared_as_data])
def test_symbolic_extents_stay_simple(function):
    model = load_function(function, [X], "cpu")
    for x in (X, noise(7, 4), noise(20, 4)):
        assert_matches(model.run([x])["y0"], run_function(function, [x], "reference")[0])


def test_a_window_far_wider_than_its_input_costs_nothing(backend):
    def spread(x):
        w = constant(noise(2, 3, 4))
        far = ops.conv(x, w, dilation=[1 << 40], padding="same")
        return ops.pool("max", x, [(1 << 31) - 1], padding="same"), far

    model = load_function(spread, [X], backend)
    for x in (noise(1, 5, 4), noise(1, 6, 4)):
        pooled, far = model.run([x]).values()
        assert_matches(pooled, np.broadcast_to(x.max(1), x.shape))
        assert_matches(far, x @ noise(2, 3, 4)[:, 1].T)


def test_a_fraction_is_no_integer():
    with pytest.raises(ef.ModelError, match=r"0\.1 is not a value of int16"):
        run_function(lambda x: x + 0.1, [noise(3, dtype=np.int16)], "reference")


INDEXING = {
    "take": lambda x, n: ops.take(x, n, 0),
    "take_along": lambda x, n: ops.take_along(x, n, 0),
    "gather_nd": ops.gather_nd,
    "scatter_nd": lambda x, n: ops.scatter_nd(x, n, ops.slice_axis(x, 0, 0, 1)),
    "in a loop": lambda x, n: ops.loop(lambda *_: ([], [ops.take(x, n, 0)]), [], count=2)[1],
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_and_leaves_the_model_usable(name, backend):
    model = load_function(INDEXING[name], [X, np.array([[0]])], backend)
    first = model.run([X, np.array([[-3]])])["y0"]
    for index in (3, -4, 1 << 32, (1 << 63) - 1, -(1 << 63)):
        with pytest.raises(ef.InputError, match="out of range"):
            model.run([X, np.array([[index]])])
    assert_matches(model.run([X, np.array([[0]])])["y0"], first)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
def test_integer_division_never_traps(dtype, backend):
    least = np.iinfo(dtype).min
    a, b = np.array([7, 0, least, least], dtype), np.array([0, 0, 0, -1]).astype(dtype)
    results = run_function(lambda a, b: [a / b, a // b, a % b, a / 0], [a, b], backend)
    assert [y.tolist() for y in results] == [[0, 0, 0, least]] * 2 + [[0] * 4] * 2


def test_an_input_over_four_gibibytes_is_read_to_its_end():
    x = np.zeros((5, 1 << 30), np.int8)  # Pages that nothing writes take no memory.
    x[4, -2:] = 5, 9

    def last(x, n):
        return ops.take(ops.reshape(x, [-1]), n, 0), ops.slice_axis(x, 1, -2, None)

    one, column = run_function(last, [x, np.array(x.size - 1)], "cpu")
    assert (one, column[4].tolist()) == (9, [5, 9])


def test_a_virtual_tensor_is_indexed_past_32_bits(kernel_backend):
    def sampled(x, n):
        huge = ops.reshape(ops.broadcast_to(x, (1 << 31, 7)), [-1])
        return ops.slice_axis(huge, 0, 0, None, (1 << 31) + 1), ops.take(huge, n, 0)

    x, n = np.arange(7, dtype=np.int8), np.array([(1 << 33) + 1])
    strided, picked = run_function(sampled, [x, n], kernel_backend)
    assert strided.tolist() == [k * ((1 << 31) + 1) % 7 for k in range(7)]
    assert picked == n % 7


def interrupted(action, started):
    """Runs `action`, and presses Ctrl-C a little after the event `started`."""

    def press():
        started.wait()
        threading.Timer(0.05, _thread.interrupt_main).start()

    # A shell starts background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=press).start()
        with pytest.raises(KeyboardInterrupt):
            action()
    finally:
        signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_an_endless_loop(backend):
    def spin(going):
        return ops.loop(
            lambda n, c: ([c[0], n], []), [going, constant(np.int32(0))], conditional=True
        )[0][1]

    model, started = load_function(spin, [np.array(True)], backend), threading.Event()
    assert model.run([np.array(False)])["y0"] == 0
    started.set()
    interrupted(lambda: model.run([np.array(True)]), started)
    assert model.run([np.array(False)])["y0"] == 0


def test_ctrl_c_stops_a_compile():
    started = threading.Event()

    def layers(x):
        for _ in range(1 if started.is_set() else 1000):
            x = ops.softmax(x)
        started.set()
        return x

    model = load_function(layers, [X], "cpu")
    interrupted(lambda: model.run([X]), started)
    assert_matches(model.run([X])["y0"], np.exp(X) / np.exp(X).sum(1, keepdims=True))
