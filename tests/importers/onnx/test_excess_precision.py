"""Files in float16 and bfloat16: what is rounded between operators, and what is not."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import edgefuse as ef
from tests.backends import assert_matches
from tests.importers.onnx.builder import Graph, normal, session

HALF = np.float16


def layer_norm(dtype, x, square):
    g = Graph(17)
    x = g.MatMul(g.input(x.astype(dtype)), np.eye(x.shape[-1]).astype(dtype))
    centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    squares = g.Mul(centred, centred) if square == "Mul" else g.Pow(centred, np.array(2, dtype))
    variance = g.ReduceMean(g.Transpose(squares), axes=[0])
    spread = g.Sqrt(g.Add(g.Transpose(variance), np.array(2**-14, dtype)))
    return g.file(g.Div(centred, spread)), g.feeds


@pytest.mark.parametrize(
    ("dtype", "square", "fuse"),
    [(HALF, "Pow", True), (HALF, "Mul", False), (ml_dtypes.bfloat16, "Mul", True)],
)
def test_a_written_out_layer_norm_rounds_only_its_result(backend, dtype, square, fuse):
    x = normal(4, 64).astype(dtype).astype(np.float32)
    x[1, 0] = 400
    source, feeds = layer_norm(np.float32, x, square)
    (expected,) = session(source).run(None, feeds)
    source, feeds = layer_norm(dtype, x, square)
    (actual,) = ef.load(source, backend, fuse=fuse, cache=False).run(feeds).values()
    assert actual.dtype == dtype
    # Float16 tensors between kernels are rounded too.
    step = float(ml_dtypes.finfo(dtype).eps) * (1.5 if dtype is HALF else 0.51)
    np.testing.assert_allclose(actual.astype(np.float32), expected, rtol=step, atol=1e-5)


def test_a_cast_in_the_file_rounds(backend):
    g = Graph()
    x = g.input(np.float32([400, 1.0004, 1 / 3]))
    narrow = g.Cast(g.Mul(x, x), to=TensorProto.FLOAT16)
    y = g.Cast(g.Mul(narrow, np.array(0.25, HALF)), to=TensorProto.FLOAT)
    (actual,) = ef.load(g.file(y), backend, cache=False).run(g.feeds).values()
    with np.errstate(over="ignore"):
        expected = np.square(g.feeds[x]).astype(HALF).astype(np.float32) / 4
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_row_that_the_least_half_masks_whole(backend, fuse):
    g = Graph()
    mask = np.zeros((4, 8), HALF)
    mask[1], mask[2, 3:] = np.finfo(HALF).min, np.finfo(HALF).min
    scores = g.MatMul(g.input(np.ones((4, 2), HALF)), np.full((2, 8), -20, HALF))
    source = g.file(g.Softmax(g.Add(scores, g.input(mask))))
    (actual,) = ef.load(source, backend, fuse=fuse, cache=False).run(g.feeds).values()
    assert_matches(actual, session(source).run(None, g.feeds)[0], 2**-10)


def test_selections_and_moves_pass_values_on_unrounded(quick_backend):
    g = Graph()
    x = g.input(np.array([[400, -300, 2]], HALF))
    moved = g.Pad(g.Concat(g.Mul(x, x), np.ones((1, 1), HALF), axis=1), [0, 1, 0, 0])
    chosen = g.Where(np.array([True, False, True]), g.Gather(moved, [2, 0, 1], axis=1), x)
    (actual,) = ef.load(g.file(g.Sqrt(g.Abs(chosen))), quick_backend).run(g.feeds).values()
    np.testing.assert_array_equal(actual, np.sqrt([[300**2, 300, 400**2]]).astype(HALF))


def attention(dtype):
    g = Graph()
    x = g.input(normal(2, 24, 32).astype(dtype))
    scores = g.Mul(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), np.array(0.125, dtype))
    y = g.MatMul(g.Softmax(scores), x)
    for seed in range(2):
        y = g.Relu(g.MatMul(y, (normal(32, 32, seed=seed) / 6).astype(dtype)))
    model = ef.load(g.file(y), "cpu", cache=False)
    model.run(g.feeds)
    return model.plan


def test_halves_fuse_as_floats_do_and_are_stored_as_halves():
    short, full = attention(HALF), attention(np.float32)
    assert [k.name for k in short.kernels] == [k.name for k in full.kernels]
    stored = [[x.nbytes for x in plan.tensors if x.role == "auxiliary"] for plan in (short, full)]
    # Each of the first two kernels leaves one tensor. The rest is scratch.
    assert stored[0].count(2 * 24 * 32 * 2) == stored[1].count(2 * 24 * 32 * 4) == 2
