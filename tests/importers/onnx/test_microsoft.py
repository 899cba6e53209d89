"""The float operators of `com.microsoft`, and files that ONNX Runtime's optimizer wrote."""

import numpy as np
import onnx
import pytest

import edgefuse as ef
from tests.importers.onnx.builder import (
    MICROSOFT,
    Graph,
    check,
    integers,
    normal,
    session,
    seven_bits,
)

X, OTHER, VECTOR = normal(2, 3, 8), normal(2, 3, 8, seed=1), normal(8)
PROJECTION = normal(8, 24) / 3, normal(24)
ENDS, FLAGS = np.array([3, 2], np.int32), np.array([[1, 1, 1], [0, 1, 1]], np.int32)
PAST, BIAS = normal(2, 2, 4, 4), normal(1, 2, 3, 3)
WORDS, TABLES = integers(np.int32, 2, 3, low=0, high=8), (normal(9, 8), normal(5, 8), normal(2, 8))
PADDED = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
BYTES = [integers(np.uint8, *x.shape) for x in (*TABLES, VECTOR, VECTOR[::-1])]
ANGLES = np.cos(normal(9, 2)), np.sin(normal(9, 2))
ONE, BEAMS = np.ones(1, np.int32), integers(np.int32, 2, 2, 4, low=0, high=1)
HEADS = {"num_heads": 2}
CASES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, VECTOR], {}),
    ("FastGelu", [X, VECTOR], {}),
    ("QuickGelu", [X], {"alpha": 1.5}),
    ("FusedConv", [X, normal(3, 3, 1), normal(3), OTHER], {"activation": "Relu"}),
    ("FusedConv", [X, normal(3, 3, 2)], {"activation": "Clip", "activation_params": [0.0, 1.0]}),
    (
        "FusedConv",
        [X, normal(3, 3, 2)],
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ),
    ("FusedGemm", [X[0], normal(8, 4)], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    ("FusedMatMul", [X, OTHER], {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [X, normal(3, 2, 5)], {"transA": 1, "transBatchA": 1}),
    ("SkipLayerNormalization", [X, OTHER, VECTOR, VECTOR * 2, VECTOR * 3], {}),
    ("SkipSimplifiedLayerNormalization", [X, OTHER[0], VECTOR], {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [WORDS, FLAGS, *TABLES, VECTOR, -VECTOR, PADDED], {"outputs": 3}),
    (
        "QEmbedLayerNormalization",
        [WORDS, FLAGS, *BYTES, PADDED, 0.1, 0.2, 0.3, 0.4, 0.5, *np.arange(100, 105, dtype="u1")],
        {"outputs": 2},
    ),
    ("Attention", [X, *PROJECTION, ENDS], HEADS),
    ("Attention", [X, *PROJECTION, np.array([3, 3, 0, 1], np.int32)], HEADS),
    ("Attention", [X, *PROJECTION, FLAGS, None, BIAS], {**HEADS, "scale": 0.3}),
    ("Attention", [X, *PROJECTION], {**HEADS, "qkv_hidden_sizes": [6, 6, 12]}),
    (
        "Attention",
        [X, *PROJECTION, None, np.stack([PAST, -PAST])],
        {**HEADS, "unidirectional": 1, "outputs": 2},
    ),
    (
        "QAttention",
        [integers(np.uint8, 2, 3, 8), seven_bits(8, 24), normal(24), 0.01, 0.01, ENDS,
         np.uint8(128), np.int8(0)],
        HEADS,
    ),
    ("MultiHeadAttention", [X, OTHER, -X, normal(24), FLAGS, BIAS], HEADS),
    ("MultiHeadAttention", [X, PAST, -PAST, normal(24)], HEADS),
    (
        "MultiHeadAttention",
        [X, OTHER, -X, None, None, None, PAST, -PAST],
        {**HEADS, "unidirectional": 1, "outputs": 3},
    ),
    ("MultiHeadAttention", [X[:, :1], PAST, -PAST, *[None] * 5, ONE, BEAMS[:1, :2]], HEADS),
    ("RotaryEmbedding", [X, np.array([2]), *ANGLES], {}),
    ("RotaryEmbedding", [X, WORDS.astype(np.int64), *ANGLES], {"interleaved": 1}),
]  # fmt: skip


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[row[0] for row in CASES])
def test_operator(quick_backend, op_type, inputs, attributes):
    g = Graph()
    results = g.microsoft(op_type, g.input(inputs[0]), *inputs[1:], **attributes)
    g.check(quick_backend, *([results] if isinstance(results, str) else results))


@pytest.mark.parametrize(
    ("tokens", "cached", "last_keys", "options"),
    [
        (3, 0, [2, 2], {"do_rotary": 1}),
        (1, 4, [4, 2], {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}),
        (1, 4, [4, 4], {"local_window_size": 2, "smooth_softmax": 1}),
        (2, 4, [5], {"scale": 0.2}),
    ],
)
def test_group_query_attention(quick_backend, tokens, cached, last_keys, options):
    g, batch = Graph(), len(last_keys)
    query, key = g.input(normal(batch, tokens, 64)), normal(batch, tokens, 32)
    past = normal(batch, 2, cached, 16)
    lengths = g.input(np.array(last_keys, np.int32)), np.int32(tokens + cached)
    angles = (np.cos(normal(9, 8)), np.sin(normal(9, 8))) if "do_rotary" in options else ()
    results = g.microsoft(
        *("GroupQueryAttention", query, key, -key, past, past * 2, *lengths, *angles),
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
        **options,
    )
    g.check(quick_backend, *results)


def attention_in_a_buffer(tokens, beams):
    """A file whose cache has room for four tokens, and its feeds for a past of any length."""
    g = Graph()
    query, key, cache = normal(4, tokens, 8), normal(4, tokens, 8, seed=1), normal(4, 2, 4, 4)
    caches, length = (g.input(cache), g.input(-cache)), g.input(ONE)
    results = g.microsoft(
        *("MultiHeadAttention", query, key, key * 2, normal(24), None, None, *caches, length),
        None if beams is None else g.input(beams),
        **HEADS,
        unidirectional=1,
        outputs=3,
    )
    return g.file(*results), lambda past: {**g.feeds, length: ONE * past}


@pytest.mark.parametrize(("tokens", "beams"), [(1, None), (2, None), (1, BEAMS), (2, BEAMS)])
def test_attention_with_a_cache_of_fixed_length(quick_backend, tokens, beams):
    pytest.importorskip("onnxruntime", "1.32", reason="older ones give another answer")
    source, feeds = attention_in_a_buffer(tokens, beams)
    check(source, quick_backend, *map(feeds, range(5 - tokens)))


@pytest.mark.parametrize(
    ("past", "beams", "cause"),
    [(4, None, "do not fit"), (-1, None, "do not fit"), (2, BEAMS + 2, "out of range")],
)
def test_a_past_outside_the_cache_is_refused(quick_backend, past, beams, cause):
    source, feeds = attention_in_a_buffer(1, beams)
    with pytest.raises(ef.Error, match=cause):
        ef.load(source, quick_backend).run(feeds(past))


def test_a_file_from_the_optimizer(quick_backend, tmp_path):
    g = Graph(17)
    x = g.Relu(g.Conv(g.input(normal(1, 3, 4, 4)), normal(4, 3, 1, 1), normal(4)))
    x = g.Reshape(x, [1, 4, 16])
    y = g.Add(g.MatMul(x, normal(16, 16) / 4), normal(16))
    y = g.Mul(g.Mul(y, g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)), 0.5)
    y = g.LayerNormalization(g.Add(x, y), normal(16), normal(16, seed=1))
    y = g.Div(g.MatMul(y, g.Transpose(x, perm=[0, 2, 1])), 4.0)
    path = tmp_path / "optimized.onnx"
    session(g.file(g.Mul(y, g.Sigmoid(y))), optimize=True, saved_as=path)
    assert sum(node.domain == MICROSOFT for node in onnx.load(path).graph.node) >= 3
    check(path, quick_backend, g.feeds)
