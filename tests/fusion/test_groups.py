"""Which kernels common blocks become, and that those give the reference's answer."""

from collections import Counter

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.dtypes import I8, I32
from edgefuse.graph import constant
from tests.backends import assert_matches
from tests.graphs import groups_for, noise, run_function


class Layers:
    """Layers with seeded weights, on images whose channels are on `axis`."""

    def __init__(self, axis):
        self.axis, self.count = axis, 0

    def weights(self, *shape):
        self.count += 1
        return constant(noise(*shape, seed=self.count) / np.float32(np.prod(shape[1:]) ** 0.5))

    def spatial(self, function, x):
        return ops.move_axis(function(ops.move_axis(x, self.axis, -1)), -1, self.axis)

    def conv(self, x, outputs, size=1, groups=1):
        w = self.weights(outputs, size, size, x.shape[self.axis] // groups)
        return self.spatial(lambda x: ops.conv(x, w, padding="same", groups=groups), x)

    def norm_relu(self, x):
        shape = [size if n == self.axis else 1 for n, size in enumerate(x.shape)]
        return ops.relu(x * self.weights(*shape) + self.weights(*shape))

    def unit(self, x, *sizes):
        return self.norm_relu(self.conv(x, *sizes))


def inception(net, x):
    for _ in range(2):
        pooled = net.spatial(lambda x: ops.pool("max", x, (3, 3), padding="same"), x)
        branches = [net.unit(x, 3), net.unit(net.unit(x, 4), 5, 3), net.unit(pooled, 1)]
        x = ops.concat(branches, net.axis)
    return x


def densenet(net, x):
    features = [net.conv(x, 8)]
    for _ in range(10):
        joined = ops.concat(features, net.axis)
        features.append(net.conv(net.unit(net.norm_relu(joined), 8), 4, 3))
    return net.conv(net.norm_relu(ops.concat(features, net.axis)), 8)


def shufflenet(net, x, scale=1):
    axis, x = net.axis, net.unit(x, 12)
    for _ in range(4):
        kept, changed = ops.split(x, [6, 6], axis)
        changed = net.unit(net.conv(net.unit(changed, 6), 6, 3, 6), 6)
        pairs = (*x.shape[:axis], 2, 6, *x.shape[axis + 1 :])
        joined = ops.reshape(ops.concat([kept * scale, changed], axis), pairs)
        x = ops.reshape(ops.move_axis(joined, axis, axis + 1), x.shape)
    return net.unit(x, 5)


def rescaling_shufflenet(net, x):
    return shufflenet(net, x, 0.7)


def squeeze_and_excite(net, x):
    x = ops.hard_swish(net.conv(x, 16))
    summary = ops.mean(x, [n for n in (1, 2, 3) if n != net.axis])
    return net.conv(x * ops.hard_sigmoid(net.conv(net.unit(summary, 4), 16)), 8)


def padded_shortcut(net, x):
    main = net.conv(net.unit(x, 8, 3, 8), 12)
    pooled = net.spatial(lambda x: ops.pool("max", x, (2, 2), padding="same"), x)
    return ops.relu(main + ops.pad(pooled, [(0, 4 * (n == net.axis)) for n in range(4)]))


def detector_heads(net, x):
    heads = [net.conv(x, 6), net.conv(net.unit(x, 4), 9, 3)]
    rows = [ops.reshape(ops.move_axis(head, net.axis, -1), (1, -1, 3)) for head in heads]
    return ops.unary("sigmoid", ops.concat(rows, 1))


BLOCKS = {
    inception: {"Contract": 8, "Pool": 2},
    densenet: {"Contract": 22},
    shufflenet: {"Contract": 14},
    rescaling_shufflenet: {"Contract": 14},
    squeeze_and_excite: {"Contract": 4, "Reduce": 1},
    padded_shortcut: {"Contract": 2, "Pool": 1},
    detector_heads: {"Contract": 3},
}


def assert_kernels(function, arrays, expected):
    anchors = [group.op for group in groups_for(function, arrays)]
    assert Counter(type(op).__name__ if op else "Map" for op in anchors) == expected
    results = (run_function(function, arrays, backend) for backend in ("cpu", "reference"))
    for actual, wanted in zip(*results, strict=True):
        assert_matches(actual, wanted)


@pytest.mark.parametrize("axis", [1, 3], ids=["channels first", "channels last"])
@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)
def test_blocks_run_no_copy_or_elementwise_kernel(block, axis):
    assert_kernels(lambda x: block(Layers(axis), x), [noise(1, 8, 8, 8)], BLOCKS[block])


def test_a_result_is_stored_before_it_is_widened():
    def pooled(x):
        y = ops.saturate(ops.conv(x, constant(noise(8, 1, 1, 4, dtype=np.int8))) >> 8, I8)
        return ops.reduce("add", (ops.cast(y, I32) - 3) * 5, [1, 2])

    x = noise(1, 30, 30, 4, dtype=np.int8)
    assert [y.dtype for group in groups_for(pooled, [x]) for y in group.stored] == [I8, I32]
    assert_kernels(pooled, [x], {"Contract": 1, "Reduce": 1})


def test_a_recurrence_updates_its_state_in_place():
    def lstm(x):
        def step(n, carried):
            gates = ops.matmul(carried[0], constant(noise(8, 24))) + ops.take(
                x, n, 0, negative="clamp"
            )
            keep, new, show = (ops.unary("tanh", gate) for gate in ops.split(gates, [8] * 3, 1))
            cell = carried[1] * keep + new
            return [cell * show, cell], [cell * show]

        return ops.loop(step, [ops.full((2, 8), 0, x.dtype)] * 2, count=5)[1][0] * 2

    # The two first states, the counter's start and step, the gates, and the doubling.
    assert_kernels(lstm, [noise(5, 2, 24)], {"Contract": 1, "Map": 6})


def mean(x, keepdims=True):
    result = ops.mean(x, [-1], keepdims=keepdims)
    return result if keepdims else ops.expand_dims(result, [-1])


def rsqrt(x):
    return 1 / ops.unary("sqrt", x + 1e-5)


def keras_layer_norm(x):
    scale = rsqrt(mean((x - mean(x)) * (x - mean(x)))) * noise(48)
    return x * scale + (noise(48, seed=1) - mean(x) * scale)


def group_norm(x):
    groups = ops.normalize(ops.reshape(x, (4, 3, -1)), [2], 1e-5)
    return ops.reshape(groups, x.shape) * noise(33, 1) + noise(33, 1, seed=1)


def softmax_of_flat_sums(x):
    powers = ops.unary("exp", x - ops.expand_dims(ops.reduce("max", x, [2], keepdims=False), [2]))
    return powers / ops.expand_dims(ops.reduce("add", powers, [2], keepdims=False), [2])


def expanded_layer_norm(x):
    centered = x - ops.broadcast_to(mean(x), x.shape)
    return centered * ops.broadcast_to(rsqrt(mean(centered * centered)), x.shape)


SPELLINGS = {
    "layer norm": lambda x: ops.normalize(x + 1, [-1], 1e-5) * noise(48) + noise(48),
    "keras layer norm": keras_layer_norm,
    "raw moments": lambda x: (x - mean(x)) * rsqrt(mean(x * x) - mean(x) * mean(x)),
    "dropped axes": lambda x: (x - mean(x, False)) * rsqrt(mean((x - mean(x, False)) * x, False)),
    "expanded": expanded_layer_norm,
    "group norm": group_norm,
    "rms norm": lambda x: noise(48) * (x * rsqrt(mean(ops.binary("pow", x, 2)))),
    "softmax": lambda x: ops.softmax(x * 0.125 + noise(4, 1, 48)),
    "softmax between transposes": lambda x: ops.transpose(ops.softmax(ops.transpose(x), 1)),
    "softmax of flat sums": softmax_of_flat_sums,
    "log softmax": lambda x: ops.log_softmax(x, 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_norms_and_softmax_are_one_kernel(name):
    assert_kernels(SPELLINGS[name], [noise(4, 33, 48)], {"Reduce": 1})


@pytest.mark.parametrize(
    "gelu",
    [
        lambda x: x * (ops.unary("erf", x / 2**0.5) + 1) * 0.5,
        lambda x: 0.5 * x * (1 + ops.unary("tanh", 0.8 * (x + 0.045 * ops.binary("pow", x, 3)))),
        lambda x: x * ops.unary("sigmoid", 1.702 * x),
    ],
)
def test_gelu_joins_the_product_before_it(gelu):
    def feed_forward(x):
        hidden = gelu(ops.matmul(x, constant(noise(8, 24))) + noise(24))
        return ops.matmul(hidden, constant(noise(24, 8))) + x

    assert_kernels(feed_forward, [noise(2, 40, 8)], {"Contract": 2})
