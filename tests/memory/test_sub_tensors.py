"""Concatenations and splits as sub-tensors: the right answers, and no kernel that only copies."""

import numpy as np
import pytest

import edgefuse as ef
from tests.importers.onnx.builder import Graph, normal


def conv(g, x, inputs, outputs, size=1, groups=1):
    weights = normal(outputs, inputs // groups, size, size, seed=len(g.nodes)) / (2 * size)
    return g.Conv(x, weights, pads=[size // 2] * 4, group=groups)


def unit(g, x, inputs, outputs, size=1):
    return g.Relu(conv(g, x, inputs, outputs, size))


def several_concats(g, x):
    a, b = unit(g, x, 8, 3), unit(g, x, 8, 5)
    joined = [g.Concat(*parts, axis=1) for parts in ((a, b), (b, a), (a, a))]
    return [*joined, conv(g, joined[2], 6, 2)]


def outputs_read_later(g, x):
    t = conv(g, x, 8, 4)
    return [t, g.Add(g.Relu(t), 1.0), x, g.Identity(t), g.Identity(t)]


def odd_offsets(g, x):
    joined = g.Concat(*(unit(g, x, 8, channels) for channels in (3, 5, 1)), axis=1)
    first, second, third = g.Split(conv(g, joined, 9, 9, 3), [3, 5, 1], axis=1, outputs=3)
    return [conv(g, first, 3, 2), conv(g, second, 5, 2), third]


@pytest.mark.parametrize("case", [several_concats, outputs_read_later, odd_offsets])
def test_aliasing(backend, case):
    g = Graph()
    model = g.check(backend, *case(g, g.input(normal(1, 8, 5, 7))))
    results = list(model.run(g.feeds).values())
    for n, y in enumerate(results):
        assert not any(np.shares_memory(y, other) for other in (*results[:n], *g.feeds.values()))


def inception(g, x):
    pooled = g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    three, five = (unit(g, unit(g, x, 16, 6), 6, n, size) for n, size in ((12, 3), (5, 5)))
    return g.Concat(unit(g, x, 16, 7), three, five, unit(g, pooled, 16, 8), axis=1), 32


def dense_block(g, x):
    features = [x]
    for channels in (16, 22, 28):
        joined = g.Concat(*features, axis=1)
        scaled = g.Relu(g.Mul(joined, normal(channels, 1, 1)))
        features.append(conv(g, unit(g, scaled, channels, 12), 12, 6, 3))
    return g.Concat(*features, axis=1), 34


def shuffle_units(g, x):
    for _ in range(2):
        kept, changed = g.Split(x, [8, 8], axis=1, outputs=2)
        changed = unit(g, conv(g, unit(g, changed, 8, 8), 8, 8, 3, groups=8), 8, 8)
        pairs = g.Reshape(g.Concat(kept, changed, axis=1), [1, 2, 8, 8, 8])
        x = g.Reshape(g.Transpose(pairs, perm=[0, 2, 1, 3, 4]), [1, 16, 8, 8])
    return x, 16


def between_convolutions(block):
    g = Graph()
    y, channels = block(g, unit(g, g.input(normal(1, 3, 8, 8)), 3, 16))
    return g, conv(g, y, channels, 4)


@pytest.mark.parametrize("block", [inception, dense_block, shuffle_units])
def test_blocks_run_no_copy_kernel(block):
    g, y = between_convolutions(block)
    plans = [
        g.check("cpu", y).plan,
        *(ef.compile(g.file(y), gpu, cache=False).plan for gpu in ("mali-g610", "h100")),
    ]
    for plan in plans:
        for kernel in plan.kernels:
            assert any(node.startswith(("Conv", "MaxPool")) for node in kernel.nodes), kernel.nodes
            assert "copy" not in kernel.name


def test_the_plan_shows_a_concatenation_s_parts_inside_it():
    g, y = between_convolutions(inception)
    tensors = ef.load(g.file(y), "cpu").plan.tensors
    (whole,) = (t for t in tensors if t.name.startswith("Concat"))
    parts = sorted(t.offset - whole.offset for t in tensors if t.parent == whole.id)
    assert parts == [4 * channel for channel in (0, 7, 19, 24)]
