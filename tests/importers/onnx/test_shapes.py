"""After a few shapes, a new one compiles nothing and still gives the right answer."""

import numpy as np
import pytest

import edgefuse as ef
from benchmarks import networks
from conformance.onnx_models import sentence, uniform
from edgefuse import progress
from tests.backends import assert_matches
from tests.importers.onnx.builder import Graph, check, normal, session


def assert_stays_symbolic(source, first, later):
    model, oracle = check(source, "cpu", *first), session(source)
    compiled = []
    with progress.watching(lambda text, *_: compiled.append(text)):
        for feeds in later:
            for pair in zip(model.run(feeds).values(), oracle.run(None, feeds), strict=True):
                assert_matches(*pair)
    assert not compiled


def test_sentence_lengths():
    feeds = [sentence(length) for length in (9, 12, 3, 17, 32, 65)]
    assert_stays_symbolic(networks.encoder("tokens"), feeds[:2], feeds[2:])


def test_image_sizes(models):
    sizes = (64, 96), (128, 160), (96, 96), (160, 64), (224, 320)
    feeds = [{"input": uniform(1, 3, *size) * 255} for size in sizes]
    assert_stays_symbolic(models / "yunet_dynamic.onnx", feeds[:2], feeds[2:])


def test_a_growing_key_value_cache():
    g = Graph(23)
    x = g.input(normal(1, 1, 32))
    keys, values = (g.input(normal(1, 2, 3, 8), [1, 2, "past", 8]) for _ in range(2))
    parts = [g.MatMul(x, normal(32, width, seed=n) / 6) for n, width in enumerate((32, 16, 16))]
    options = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "outputs": 3}
    source = g.file(*g.Attention(*parts, None, keys, values, **options))
    feeds = [
        {**g.feeds, keys: normal(1, 2, past, 8), values: normal(1, 2, past, 8, seed=1)}
        for past in range(3, 70)
    ]
    assert_stays_symbolic(source, feeds[:2], feeds[2:])


def extent(g, x, axis):
    return g.Gather(g.Shape(x), axis)


HEADS = {
    "resize to a multiple": lambda g, x: g.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode="linear"),
    "resize to a size": lambda g, x: g.Resize(x, None, None, [1, 2, 6, 6], mode="cubic"),
    "transposed convolution": lambda g, x: g.ConvTranspose(x, normal(2, 3, 3, 3), strides=[2, 2]),
    "pooling": lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "average": lambda g, x: g.AveragePool(
        x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
    ),
    "reflection": lambda g, x: g.Pad(x, [0, 0, 2, 2] * 2, mode="reflect"),
    "grid sample": lambda g, x: g.GridSample(x, g.Transpose(x, perm=[0, 2, 3, 1])),
    "top k": lambda g, x: g.TopK(g.Flatten(x), [3], outputs=2)[1],
    "einsum": lambda g, x: g.Einsum(x, x, equation="bchw,bdhw->cd"),
    "range of floats": lambda g, x: g.Add(x, g.Range(0.0, g.Cast(extent(g, x, 3), to=1), 1.0)),
    "causal mask": lambda g, x: g.Trilu(g.CumSum(x, 2), upper=0),
    "non-zero": lambda g, x: g.GatherND(x, g.Transpose(g.NonZero(g.Greater(x, 0.0)))),
}


@pytest.mark.parametrize("name", HEADS)
def test_operators_of_detection_and_segmentation(name):
    g = Graph()
    x = g.input(normal(1, 2, 8, 8), [1, 2, "height", "width"])
    sizes = (8, 9), (10, 13), (6, 11), (15, 7), (12, 12), (21, 34)
    feeds = [{x: normal(1, 2, *size)} for size in sizes]
    assert_stays_symbolic(g.file(HEADS[name](g, x)), feeds[:3], feeds[3:])


def test_a_sum_over_a_changing_length_that_sets_a_size():
    g = Graph()
    durations = g.input(np.ones(3, np.int64), ["phonemes"])
    source = g.file(g.Range(0, g.ReduceSum(durations, keepdims=0), 1))
    feeds = [{durations: np.arange(length)} for length in (4, 5, 6, 8, 11)]
    assert_stays_symbolic(source, feeds[:3], feeds[3:])


def test_several_sizes_from_data_become_symbols_together():
    g = Graph()
    x = g.input(np.ones(3, np.int64), ["length"])
    source = g.file(*(g.NonZero(g.Greater(x, least)) for least in range(5)))
    feeds = [{x: np.arange(length)} for length in range(10, 17)]
    assert_stays_symbolic(source, feeds[:3], feeds[3:])


def test_one_program_serves_a_range_with_any_step(quick_backend):
    g = Graph()
    names = [g.input(np.int64(1)) for _ in range(3)]
    ranges = (0, 5, 1), (0, 9, 2), (5, 0, -1), (9, 0, -2), (3, 3, 1), (0, 5, -1), (-7, 1, 3)
    feeds = [dict(zip(names, map(np.array, bounds), strict=True)) for bounds in ranges]
    model = check(g.file(g.Range(*names)), quick_backend, *feeds)
    assert not [note for note in model.plan.notes if "compiled" in note]
    with pytest.raises(ef.InputError, match="step 0"):
        model.run([np.array(n) for n in (0, 5, 0)])
