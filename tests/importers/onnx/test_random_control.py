"""Random nests of branches, loops and selections over a matrix with any number of rows."""

import random

import numpy as np
import pytest

from tests.importers.onnx.builder import Graph, check, normal
from tests.importers.onnx.test_control import loop_body, sub_graph
from tests.importers.onnx.test_general_control import length_of, row_at

STEPS = [
    lambda g, x: g.Concat(x, g.Neg(x), axis=0),
    lambda g, x: g.Compress(x, g.Greater(g.Gather(x, 1, axis=1), 0.0), axis=0),
    lambda g, x: g.Slice(x, [1], [99], [0]),
    lambda g, x: g.Slice(x, [-2], [99], [0]),
    lambda g, x: g.Add(x, g.ReduceSum(x, [0])),
    lambda g, x: g.ReduceSum(x, [0]),
    lambda g, x: g.Gather(x, g.Reshape(g.NonZero(g.Less(g.Gather(x, 0, axis=1), 0.5)), [-1])),
    lambda g, x: g.Identity(np.float32([[1, -2, 3], [0, 1, 0]])),
    lambda g, x: g.Identity(np.zeros((0, 3), np.float32)),
]


def branch(g, x, rng, depth):
    least = rng.randrange(3)
    conditions = [
        lambda: g.Equal(length_of(g, x), least),
        lambda: g.Greater(length_of(g, x), least),
        lambda: g.Greater(g.ReduceSum(x), least - 0.9),
    ]
    then, otherwise = (sub_graph(lambda b: [chain(b, x, rng, depth - 1)]) for _ in range(2))
    return g.If(rng.choice(conditions)(), then_branch=then, else_branch=otherwise)


def loop(g, x, rng, depth):
    length, stops = rng.choice([1, 1, 2]), rng.random() < 0.5

    def step(b, number, going, rows):
        piece = b.Neg(row_at(b, x, number, length))
        going = b.Less(b.ReduceSum(piece), 2.1) if stops else going
        return going, b.Concat(rows, piece, axis=0)

    return g.Loop(length_of(g, x), True, np.float32([[1, 0, -1]]), body=loop_body(step))


def chain(g, x, rng, depth):
    for _ in range(rng.randint(1, 2)):
        kind = rng.choice([None, None, loop, *[branch] * 2 * depth])
        x = kind(g, x, rng, depth) if kind else rng.choice(STEPS)(g, x)
    return x


@pytest.mark.parametrize("seed", range(6))
def test_answers_equal_onnx_runtimes(quick_backend, seed):
    g, rng = Graph(), random.Random(seed)
    x = g.input(normal(2, 3), ["rows", 3])
    feeds = [{x: np.rint(normal(n, 3, seed=seed) * 4) / 4} for n in (3, 0, 1, 2, 6, 5)]
    check(g.file(branch(g, x, rng, 2 - seed % 2)), quick_backend, *feeds)
