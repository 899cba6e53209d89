"""The operator library against NumPy."""

import itertools

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.graph import constant
from tests.backends import assert_matches
from tests.graphs import load_function, noise, run_function

A, B = noise(5, 2), noise(2, 4)
X, INDEX = noise(3, 4, 5), np.array([[2, -1], [0, 1]])


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def first_rows(x):
    return ops.slice_axis(ops.unstack(x, 0)[0], 0, 0, 2)


def scattered(x, index):
    result = x.copy()
    np.add.at(result, tuple(index.T), x[0, :2])
    return result


CASES = {
    "transpose": (lambda x, _: ops.reshape(ops.transpose(x, (2, 0, 1)), (-1, 2)),
                  lambda x, _: x.transpose(2, 0, 1).reshape(-1, 2)),
    "slice": (lambda x, _: ops.strided_slice(x, [slice(1, None), slice(None, None, -2)]),
              lambda x, _: x[1:, ::-2]),
    "pad": (lambda x, _: ops.pad(x + 1, [(1, 0), (0, -1), (2, 3)], 7),
            lambda x, _: np.pad(x[:, :3] + 1, [(1, 0), (0, 0), (2, 3)], constant_values=7)),
    **{mode: (lambda x, _, mode=mode: ops.pad_from_border(x, [(0, 0), (2, 1), (7, 12)], mode),
              lambda x, _, mode=mode: np.pad(x, [(0, 0), (2, 1), (7, 12)], mode))
       for mode in ("edge", "reflect", "symmetric", "wrap")},
    "tile": (lambda x, _: ops.tile(x, (2, 1, 3)), lambda x, _: np.tile(x, (2, 1, 3))),
    "concat": (lambda x, _: ops.concat([x, -x, x], 1), lambda x, _: np.concatenate([x, -x, x], 1)),
    "take": (lambda x, n: ops.take(x, n, 1), lambda x, n: np.take(x, n, 1)),
    "gather_nd": (ops.gather_nd, lambda x, n: x[tuple(n.T)]),
    "scatter_nd": (lambda x, n: ops.scatter_nd(x, n, first_rows(x), "add"),
                   scattered),
    "softmax": (lambda x, _: ops.softmax(x, 1), lambda x, _: softmax(x)),
    "mean": (lambda x, _: ops.mean(x, (0, 2), keepdims=False), lambda x, _: x.mean((0, 2))),
    "argmax": (lambda x, _: ops.arg_extreme("max", x, 1, keepdims=False), lambda x, _: x.argmax(1)),
    "cumsum": (lambda x, _: ops.scan("add", x, 1, reverse=True),
               lambda x, _: x[:, ::-1].cumsum(1)[:, ::-1]),
    "argsort": (lambda x, _: ops.argsort(x, 1, descending=True, count=3),
                lambda x, _: np.argsort(-x, 1)[:, :3].astype(np.int32)),
    "matmul": (lambda x, _: ops.matmul(x, ops.transpose(x, (0, 2, 1))),
               lambda x, _: x @ x.transpose(0, 2, 1)),
    "no_indices": (lambda x, n: ops.take(x, ops.slice_axis(n, 0, 0, 0), 1),
                   lambda x, n: np.take(x, n[:0], 1)),
    "folded_product": (lambda x, _: ops.transpose(ops.matmul(*map(constant, (A, B)))) + x,
                       lambda x, _: (A @ B).T + x),
    "sizes_from_data": (lambda x, n: ops.slice_axis(x, 2, 0, ops.sizes_of(n)[0]),
                        lambda x, n: x[:, :, : n[0, 0]]),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_matches_numpy(name, backend):
    ours, theirs = CASES[name]
    assert_matches(run_function(ours, [X, INDEX], backend)[0], theirs(X, INDEX))


@pytest.mark.parametrize(
    ("stride", "dilation", "before"), [(2, 1, 0), (2, 1, 1), (3, 2, 4), (1, 1, 1)]
)
def test_transposed_convolution_spreads_each_input(stride, dilation, before, backend):
    x, w = noise(1, 4, 5, 4), noise(6, 3, 2, 2)
    whole = np.zeros((1, 24, 24, 6), np.float32)
    for i, j, a, b, m in itertools.product(*map(range, (4, 5, 3, 2, 6))):
        group = x[0, i, j, m // 3 * 2 :][:2]
        whole[0, i * stride + a * dilation, j * stride + b * dilation, m] += group @ w[m, a, b]
    options = {"stride": [stride] * 2, "dilation": [dilation] * 2, "before": [before] * 2}
    (result,) = run_function(
        lambda x: ops.conv_transpose(x, constant(w), extents=(7, 9), groups=2, **options),
        [x],
        backend,
    )
    assert_matches(result, whole[:, before : before + 7, before : before + 9])


def test_loop_carries_and_stacks(backend):
    def running_sum(x):
        def step(n, carried):
            total = carried[0] + ops.take(x, n, 0, negative="clamp")
            return [total], [total * 2]

        (last,), (rows,) = ops.loop(step, [ops.full(x.shape[1:], 0, F32)], count=x.shape[0])
        return last, rows

    model = load_function(running_sum, [X], backend)
    for x in (X, noise(6, 4, 5), noise(9, 4, 5)):
        last, rows = model.run([x]).values()
        assert_matches(last, x.sum(0))
        assert_matches(rows, 2 * x.cumsum(0))


def test_loop_stops_on_its_condition(backend):
    def doublings(x):
        def step(n, carried):
            return [carried[1] * 2 < 100, carried[1] * 2, n + 1], []

        return ops.loop(step, [x < 100, x, constant(0, I32)], conditional=True)[0][1:]

    model = load_function(doublings, [np.float32(0)], backend)
    assert list(model.run([np.float32(3)]).values()) == [192, 6]
    assert list(model.run([np.float32(300)]).values()) == [300, 0]


@pytest.mark.parametrize("rows", [3, 1])
def test_branches_run_only_when_taken(rows, backend):
    def branch(x, n):
        def picked():
            return [ops.slice_axis(x + ops.take(x, n, 0), 0, 0, rows)]

        return ops.cond(n < 3, picked, lambda: [-x])

    model = load_function(branch, [X, np.int64(0)], backend)
    assert_matches(model.run([X, np.int64(1)])["y0"], (X + X[1])[:rows])
    assert_matches(model.run([X, np.int64(9)])["y0"], -X)
    with pytest.raises(ef.InputError, match="out of range"):
        model.run([X, np.int64(-9)])


def test_nested_branches_are_traced_once_each(backend):
    traced = []

    def nested(x, n, depth=10):
        traced.append(depth)
        if not depth:
            return [x]
        return ops.cond(n < depth, lambda: nested(x + 1, n, depth - 1), lambda: [-x])

    assert_matches(run_function(nested, [X, np.int64(7)], backend)[0], -(X + 3))
    assert len(traced) == 11


def test_a_branch_changes_a_variable_only_when_taken(backend):
    def count(n):
        total = ops.variable("total", np.zeros((), np.int64))

        def add():
            total.value += n
            return []

        ops.cond(n > 0, add, list)
        return total.value

    model = load_function(count, [np.int64(0)], backend)
    assert [model.run([np.int64(n)])["y0"] for n in (3, -5, 4)] == [3, 3, 7]


def test_a_size_read_from_a_sum_leaves_the_length_of_its_terms_free(kernel_backend):
    traced = []

    def repeated(counts):
        traced.append(counts.shape)
        return ops.full(ops.sizes_of(ops.reduce("add", counts)), 1, F32)

    model = load_function(repeated, [INDEX], kernel_backend)
    for length in range(3, 9):
        assert model.run([np.full(length, 2)])["y0"].shape == (2 * length,)
    assert len(traced) <= 3


def test_host_step_binds_a_size(backend):
    def positives(x):
        (kept,) = ops.host("Filter", lambda a: [a[a > 0]], [x + 1], [((None,), F32)])
        return kept * 2

    model = load_function(positives, [X], backend)
    for x in (X, X - 1, X - 2, X - 100):
        assert_matches(model.run([x])["y0"], (x + 1)[x + 1 > 0] * 2)


def test_variable_keeps_its_value_until_reset(backend):
    def accumulate(x):
        total = ops.variable("total", np.zeros(X.shape, np.float32))
        total.value += x
        return total.value

    model = load_function(accumulate, [X], backend)
    model.run([X])
    assert_matches(model.run([X])["y0"], 2 * X)
    model.reset()
    assert_matches(model.run([X])["y0"], X)


@pytest.mark.parametrize("low, high", [(-5, 5), (0, 0), (7, -7), (-(2**63) + 1, 2**63 - 1)])
def test_whether_64_bit_numbers_are_outside_a_range(backend, low, high):
    near = [n + step for n in (low, 0, high) for step in (-1, 0)]
    x = np.array([*near, -(2**63), 2**63 - 1] * 5)
    (y,) = run_function(lambda n: (n < low) | (n >= high), [x], backend)
    np.testing.assert_array_equal(y, (x < low) | (x >= high))
