"""What each pass rewrites, and what it must leave alone."""

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F16, I8, I32
from edgefuse.graph import constant
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.passes import simplify
from edgefuse.reference import run_graph
from edgefuse.target import REFERENCE
from tests.backends import assert_matches
from tests.graphs import graph_of, noise

X = noise(1, 6, 6, 4)


def simplified(function, arrays=(X,), **options):
    """The nodes that are left to run, which give the same answers as those traced."""
    before = graph_of(function, arrays)
    after = simplify(before, REFERENCE, Options(**options))
    for actual, expected in zip(run_graph(after, arrays), run_graph(before, arrays), strict=True):
        assert_matches(actual, expected)
    return [node for node in after.nodes if not node.output.is_constant]


def count(nodes, kind):
    return sum(isinstance(node.op, kind) for node in nodes)


def operations(nodes):
    roots = [node.op.expr for node in nodes if isinstance(node.op, P.Map)]
    return {part.op for part in E.postorder(roots)}


def layer(x, outputs, seed=0):
    return ops.matmul(x, constant(noise(x.shape[-1], outputs, seed=seed))) + noise(outputs)


def test_equal_nodes_are_computed_once():
    nodes = simplified(lambda x: [ops.reduce("max", x * noise(4, seed=n % 2)) for n in range(4)])
    assert count(nodes, P.Reduce) == 2


@pytest.mark.parametrize(("fill", "pads"), [(0, 0), (1, 1)])
def test_only_padding_with_zero_joins_the_window(fill, pads):
    def padded(x):
        x = ops.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], fill)
        return ops.conv(x, constant(noise(5, 3, 3, 4)), stride=(2, 2))

    assert count(simplified(padded), P.Pad) == pads


@pytest.mark.parametrize(
    ("rows", "options", "size"),
    [
        (2, {}, (3, 5)),
        (1, {}, (1, 5)),
        (6, {"dilation": (6, 4)}, (1, 3)),
        (2, {"stride": (2, 1)}, (2, 5)),
    ],
)
def test_taps_that_meet_only_padding_are_dropped(rows, options, size):
    def convolved(x):
        return ops.conv(x, constant(noise(3, 5, 5, 4)), padding="same", **options)

    nodes = simplified(convolved, [X[:, :rows]])
    assert [node.op.window.size for node in nodes if isinstance(node.op, P.Contract)] == [size]


def test_batch_norm_becomes_one_bias():
    def normed(x):
        y = ops.channels_first(layer(x, 5))
        return (y - noise(5, 1, 1)) / (abs(noise(5, 1, 1)) + 1) * 3 + 1

    assert count(simplified(normed), P.Map) == 1


def test_queries_keys_and_values_are_one_product():
    def attention(x):
        q, k, v = (layer(x, width, seed) for seed, width in enumerate((3, 3, 5)))
        return ops.matmul(ops.matmul(q / 2, ops.move_axis(k, -1, -2)), v)

    assert count(simplified(attention), P.Contract) == 3


def test_keys_without_a_bias_join_queries_that_have_one():
    def scores(x):
        k = ops.matmul(x, constant(noise(4, 3, seed=1)))
        return ops.matmul(layer(x, 3), ops.move_axis(k, -1, -2))

    assert count(simplified(scores), P.Contract) == 2


def test_products_with_quantized_weights_stay_apart():
    def scores(x):
        weights = (constant(noise(4, 3, dtype=np.int8, seed=seed)) for seed in range(2))
        q, k = (ops.matmul(x, ops.dequantize(w, 0.01)) for w in weights)
        return ops.matmul(q, ops.move_axis(k, -1, -2))

    assert count(simplified(scores), P.Contract) == 3


def test_products_with_epilogues_stay_apart():
    assert count(simplified(lambda x: ops.gelu(layer(x, 3)) * layer(x, 3, 1)), P.Contract) == 2


def test_a_function_of_a_concatenation_moves_to_its_pieces():
    nodes = simplified(lambda x: ops.relu(ops.concat([layer(x, 3), layer(x, 5)], -1)))
    assert isinstance(nodes[-1].op, P.Concat)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_costly_function_of_one_byte_becomes_one_table(dtype):
    def silu(x, other):
        gate = ops.cast(ops.table(x, noise(256, dtype=np.uint8)), I32)
        return ops.saturate(ops.rescale(gate * ops.cast(other, I32), 1 << 30, 37, double=True), I8)

    every = np.arange(256).astype(dtype)
    assert [type(node.op) for node in simplified(lambda x: silu(x, x), [every])] == [P.Gather]
    assert "rescale" in operations(simplified(silu, [every, every[::-1]]))


def test_floats_are_quantized_before_they_are_concatenated():
    def joined(x):
        return ops.quantize(ops.transpose(ops.concat([x, -x], -1)) / 0.03, 5, I8, ties="even")

    assert [n.output.dtype for n in simplified(joined) if isinstance(n.op, P.Concat)] == [I8]


@pytest.mark.parametrize(
    ("after", "divides"),
    [
        (ops.softmax, False),
        (lambda y: layer(ops.relu(y), 3) < 0, False),
        (lambda y: ops.cast(ops.transpose(y + 1), I32), True),
        (lambda y: ops.cast(y, F16), True),
        (lambda y: ops.unary("floor", y), True),
        (lambda y: ops.where(y < 1, y, 0), True),
    ],
)
def test_division_stays_where_its_last_bit_decides_something(after, divides):
    nodes = simplified(lambda x: after(x / 3))
    assert ("div" in operations(nodes[:1])) == divides


@pytest.mark.parametrize("shape", [(), (8,)], ids=["per tensor", "per channel"])
@pytest.mark.parametrize("double", [False, True])
def test_fast_math_requantizes_in_float_within_one_step(shape, double):
    rng, sums = np.random.default_rng(0), [noise(500, 8, dtype=np.int32)]
    multiplier = rng.integers(1 << 30, 1 << 31, shape, np.int32)
    shift = rng.integers(36, 41, shape, np.int32)

    def requantize(x):
        return ops.saturate(ops.rescale(x, multiplier, shift, double=double) + 3, I8)

    exact = graph_of(requantize, sums)
    assert "rescale" in operations(simplify(exact, REFERENCE, Options()).nodes)
    fast = simplify(exact, REFERENCE, Options(fast_math=True))
    assert "rescale" not in operations(fast.nodes)
    steps = run_graph(fast, sums)[0].astype(int) - run_graph(exact, sums)[0]
    assert abs(steps).max() <= 1 and np.mean(steps != 0) < 0.02


def test_fast_math_keeps_a_rescale_that_is_seen_in_32_bits():
    def scaled(x):
        return ops.rescale(x << 15, (1 << 30) + 12345, 31, double=False) + 1

    assert "rescale" in operations(simplified(scaled, [noise(99, dtype=np.int32)], fast_math=True))
