"""Sums that are exact when taken directly, and the steps that would magnify any error in them."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.graph import Graph, constant
from edgefuse.graph import primitives as P
from edgefuse.passes.keep_exact_sums import keep_exact_sums
from tests.backends import assert_matches
from tests.graphs import graph_of, noise
from tests.importers.onnx import builder

ONES = np.ones((64, 64, 3, 3), np.float32)
TRAINED = noise(64, 64, 3, 3) / 24


def masked():
    g, mask = builder.Graph(), np.ones((1, 64, 32, 32), np.float32)
    mask[..., 5:18, 6:19] = 0
    return g, g.input(mask)


def inpainted(g, mask):
    count = g.Conv(mask, ONES, pads=[1] * 4)
    return g.Mul(g.Div(576.0, g.Add(count, 1e-8)), g.Clip(count, 0.0, 1.0))


def across_stages(g, mask):
    count = g.Conv(mask, ONES)
    places = g.NonZero(g.Greater(g.ReduceSum(count, [0, 1, 2]), 30.0 * 64 * 500))
    return g.Equal(g.Gather(count, g.Reshape(places, [-1]), axis=3), 576.0)


MODELS = {
    "partial convolution": inpainted,
    "erosion": lambda g, x: g.Equal(g.Div(g.Conv(x, ONES), 576.0), 1.0),
    "two dilations": lambda g, x: g.Sign(g.Conv(g.Clip(g.Conv(x, ONES), 0.0, 1.0), ONES)),
    "rounded down": lambda g, x: g.Floor(g.Conv(x, ONES / 64)),
    "zeros under trained weights": lambda g, x: g.Sqrt(g.Abs(g.Conv(x, TRAINED))),
    "across stages": across_stages,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_mask_with_a_hole(name):
    g, mask = masked()
    g.check("cpu", MODELS[name](g, mask))


def test_the_unfused_model_is_exact_too():
    g, mask = masked()
    source = g.file(inpainted(g, mask))
    (actual,) = ef.load(source, "cpu", fuse=False).run(g.feeds).values()
    assert_matches(actual, builder.session(source).run(None, g.feeds)[0])


def trained(x, bias=True):
    y = ops.conv(x, constant(noise(4, 3, 3, 4)), padding="same")
    return y + noise(4) if bias else y


def box(x):
    return ops.conv(x, constant(np.full((4, 3, 3, 4), 1 / 9, np.float32)), padding="same")


def sobel(x):
    weights = np.broadcast_to(np.outer([1, 2, 1], [-1, 0, 1])[..., None] / 8, (4, 3, 3, 4))
    return ops.conv(x, constant(weights.astype(np.float32)))


def silu(x):
    return x * ops.unary("sigmoid", x)


MARKS = {
    "score threshold": (lambda x: ops.unary("sigmoid", trained(silu(trained(x, False)))) > 0.5, 0),
    "logit threshold": (lambda x: trained(ops.relu(trained(x))) > 0, 0),
    "arg max": (lambda x: ops.arg_extreme("max", trained(x, False), -1), 0),
    "softmax": (lambda x: ops.log_softmax(trained(x, False)) + ops.softmax(trained(x, False)), 0),
    "norm": (lambda x: ops.normalize(trained(x, False), [1, 2], 1e-5), 0),
    "kinks": (lambda x: ops.elu(ops.leaky_relu(trained(x, False), 0.1)), 0),
    "pixels": (lambda x: ops.cast(trained(x, False) * 255, I32), 0),
    "a blur that decides nothing": (lambda x: box(x) * 2, 0),
    "a blur before trained weights": (lambda x: trained(box(x)) > 0.5, 0),
    "an opening": (lambda x: box(ops.pool("max", box(x), (3, 3))) >= 1, 2),
    "edges": (lambda x: ops.cast(abs(sobel(x)) + 5, I32), 1),
    "a sort": (lambda x: ops.argsort(box(x), 1, descending=True), 1),
    "any channel": (lambda x: ops.reduce("add", abs(trained(x, False)), [-1]) > 0, 1),
    "logarithm": (lambda x: ops.unary("log", ops.relu(trained(trained(x), False)) + 1e-6), 1),
}


def marked(graph):
    nodes = keep_exact_sums(graph).nodes
    return sum(isinstance(node.op, P.Contract) and node.op.is_exact for node in nodes)


@pytest.mark.parametrize("name", MARKS)
def test_which_convolutions_are_marked(name):
    function, count = MARKS[name]
    assert marked(graph_of(function, [noise(1, 6, 6, 4)])) == count


def test_an_output_that_is_handed_on_may_decide_anything():
    graph = graph_of(lambda x: [box(x), trained(x), trained(x, False)], [noise(1, 6, 6, 4)])
    assert marked(graph) == 0
    assert marked(Graph(graph.inputs, graph.outputs, graph.outputs)) == 2
