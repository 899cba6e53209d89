"""The order of a tensor's axes in memory, and the copies that change it."""

import pytest

from edgefuse import operators as ops
from edgefuse.fusion import Chaining, choose_storage, fuse
from edgefuse.options import Options
from edgefuse.program import leaves
from edgefuse.target import NAMED
from tests.backends import assert_matches
from tests.graphs import graph_of, noise, run_function
from tests.templates.gpu.cases import conv, weights

AVX2 = NAMED["x86-64-v3"]


def storage_of(function, x, target=AVX2):
    assert_matches(*(run_function(function, [x], backend)[0] for backend in ("cpu", "reference")))
    unchained = Chaining(lambda *_: False, lambda _: 0)
    return choose_storage(
        fuse(graph_of(function, [x]), target, Options(), unchained), target, Options()
    )


def test_channels_stay_innermost_when_an_image_is_cut_into_patches():
    def function(x):
        image = ops.channels_first(conv(x, 16, 1))
        patches = ops.transpose(ops.reshape(image, (64, 2, 4, 2)), (0, 2, 1, 3))
        tokens = ops.reshape(
            ops.transpose(ops.reshape(patches, (1, 16, 16, 4)), (0, 3, 2, 1)), (4, 16, 16)
        )
        tokens += ops.matmul(ops.normalize(tokens, [-1], 1e-5), weights(16, 16))
        return ops.matmul(ops.normalize(tokens, [-1], 1e-5), weights(16, 16))

    storage = storage_of(function, noise(1, 8, 8, 3))
    stored = [y for group in leaves(storage.fused.steps) for y in group.stored]
    tokens = [y for y in stored if y.shape == (4, 16, 16)]
    assert len(tokens) >= 3
    assert {storage.order(y)[-1] for y in tokens} == {2}


@pytest.mark.parametrize(
    ("target", "side", "options", "copies"),
    [
        ("x86-64-v3", 9, {"size": 3, "groups": 12}, 1),
        ("x86-64-v3", 9, {"size": 3}, 0),
        ("x86-64-v3", 16, {"size": 1}, 1),
        ("x86-64-v4", 16, {"size": 1}, 0),
    ],
)
def test_a_planar_input_is_transposed_first_where_that_pays(target, side, options, copies):
    def function(x):
        return conv(ops.channels_last(x), 48, **options)

    steps = storage_of(function, noise(1, 48, side, side), NAMED[target]).fused.steps
    assert [bool(group.anchors) for group in steps] == [False] * copies + [True]
