"""Circle files: real ones with recorded outputs, and its own operators against ONNX Runtime's."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import edgefuse as ef
from tests.backends import assert_matches
from tests.importers.tflite.builder import GraphBuilder, serialize

OPERATORS = {
    "INSTANCE_NORM": (-2, 254),
    "GRU": (-5, 251),
    "RMS_NORM": (-6, 250),
    "ROPE": (-7, 249),
    "ATTENTION": (-9, 247),
}
"""The number of each operator, and of its options."""


@pytest.mark.parametrize(
    "name",
    ["onevscode_test_onnx", "tico_cnn_f32", "tico_instancenorm_f32", "tico_rmsnorm_attn_f32"],
)
def test_real_files_give_their_recorded_outputs(models, backend, name):
    model = ef.load(models / "circle" / f"{name}.circle", backend)
    with np.load(models / "circle" / f"{name}.npz") as recorded:
        outputs = model.run({x.name: recorded[f"in_{x.name}"] for x in model.inputs})
        assert {f"out_{y}" for y in outputs} == {k for k in recorded if k.startswith("out_")}
        for y, data in outputs.items():
            assert_matches(data, recorded[f"out_{y}"])


class Fields:
    """A table of scalars, each given as flatbuffers' name for its type and a value."""

    def __init__(self, *fields):
        self.fields = fields

    def Pack(self, builder):
        builder.StartObject(len(self.fields))
        for slot, (kind, value) in enumerate(self.fields):
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return builder.EndObject()


def load(g, operator, inputs, backend, *fields, dtype="float32", **declared):
    g.case(operator, inputs, dtype, **declared)
    code, node = g.model.operatorCodes[-1], g.graph.operators[-1]
    code.builtinCode, node.builtinOptionsType = OPERATORS[operator]
    code.deprecatedBuiltinCode, code.customCode = code.builtinCode, None
    node.builtinOptions = Fields(*fields)
    return ef.load(serialize(g.model, b"CIR0"), backend)


def run(operator, arrays, backend, *fields):
    g = GraphBuilder()
    inputs = [None if x is None else g.input(np.ascontiguousarray(x)) for x in arrays]
    (y,) = load(g, operator, inputs, backend, *fields).run(g.feeds).values()
    return y


def onnx(operator, *arrays, **attributes):
    """The first output of one ONNX node. An input may be None."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(arrays)]
    feeds = {name: np.ascontiguousarray(x) for name, x in zip(names, arrays, strict=True) if name}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(operator, names, ["y"], **attributes)
    graph = helper.make_graph([node], "one", inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def random(*shapes):
    g = GraphBuilder()
    return [g.random(shape, low=-1, high=1) for shape in shapes]


def test_instance_norm(backend):
    x, gamma, beta = random((2, 3, 4, 5), 5, 5)
    expected = onnx("InstanceNormalization", x.transpose(0, 3, 1, 2), gamma, beta, epsilon=0.01)
    actual = run("INSTANCE_NORM", [x, gamma, beta], backend, ("Float32", 0.01), ("Int8", 1))
    assert_matches(actual, np.maximum(expected.transpose(0, 2, 3, 1), 0))
    rows = x.reshape(2, 5, 12)
    actual = run("INSTANCE_NORM", [rows, gamma, beta], backend, ("Float32", 0.01))
    assert_matches(actual, onnx("InstanceNormalization", rows, gamma, beta, epsilon=0.01))


def test_rms_norm(backend):
    x, gamma = random((2, 3, 7), 7)
    actual = run("RMS_NORM", [x, gamma], backend, ("Float32", 0.01))
    assert_matches(actual, onnx("RMSNormalization", x, gamma, epsilon=0.01))


def test_a_quantized_norm_is_the_float_one_rounded():
    g = GraphBuilder()
    x, gamma = g.random((2, 3, 7), "uint8"), g.random((7,), "uint8")
    inputs = [g.input(x, scale=0.5, zero_point=100), g.constant(gamma, scale=2**-7)]
    model = load(g, "RMS_NORM", inputs, "reference", dtype="uint8", scale=0.05, zero_point=120)
    real = onnx("RMSNormalization", (x - np.float32(100)) / 2, gamma / np.float32(128), epsilon=0.0)
    assert_matches(*model.run(g.feeds).values(), (np.round(real / 0.05) + 120).astype(np.uint8))


def tables(angles, interleaved=False):
    """The sines and the cosines, each repeated for both channels of its pair."""
    parts = np.sin(angles), np.cos(angles)
    return [np.repeat(x, 2, -1) if interleaved else np.concatenate([x, x], -1) for x in parts]


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rope(backend, interleaved):
    x, angles = random((1, 2, 3, 8), (1, 3, 4))
    expected = onnx("RotaryEmbedding", x, np.cos(angles), np.sin(angles), interleaved=interleaved)
    actual = run("ROPE", [x, *tables(angles[None], interleaved)], backend, ("Int32", interleaved))
    assert_matches(actual, expected)


@pytest.mark.parametrize("sequences", [False, True])
def test_gru(backend, sequences):
    x, w, bias, r, recurrent_bias, state = random((4, 2, 3), (15, 3), 15, (15, 5), 15, (2, 5))
    biases = np.concatenate([bias * sequences, recurrent_bias])[None]
    arguments = x, w[None], r[None], biases, None, state[None]
    expected = onnx("GRU", *arguments, hidden_size=5, linear_before_reset=1)[:, 0]
    inputs = [x, w, bias if sequences else None, r, recurrent_bias, state]
    actual = run("GRU", inputs, backend, ("Int8", 0), ("Bool", sequences))
    assert_matches(actual, expected if sequences else expected[-1:])


@pytest.mark.parametrize("groups", [4, 2])
def test_attention_decodes_token_by_token(backend, groups):
    length, depth, capacity = 3, 6, 5
    narrow = (groups * depth, 24)
    x, angles, *weights = random(
        (1, length, 24), (1, length, 3), (24, 24), narrow, narrow, (24, 24)
    )
    q, k, v = (x @ w.T for w in weights[:3])
    q, k = (
        onnx("RotaryEmbedding", y, np.cos(angles), np.sin(angles), num_heads=heads)
        for y, heads in ((q, 4), (k, groups))
    )
    mixed = onnx("Attention", q, k, v, q_num_heads=4, kv_num_heads=groups, is_causal=1)

    def feeds(n):
        sin, cos = tables(angles[:, n : n + 1])
        mask = np.where(np.arange(capacity) <= n, 0, -np.inf).astype(np.float32)
        return [x[:, n : n + 1], cos, sin, mask.reshape(1, 1, 1, -1), np.array([n], np.int64)]

    g = GraphBuilder()
    token, cos, sin, mask, position = map(g.input, feeds(0))
    caches = [g.variable("float32", (1, capacity, groups, depth)) for _ in range(2)]
    inputs = [token, *map(g.constant, weights), cos, sin, mask, *caches, position]
    model = load(g, "ATTENTION", inputs, backend)
    decoded = [y for n in range(length) for y in model.run(feeds(n)).values()]
    assert_matches(np.concatenate(decoded, 1), mixed @ weights[3].T)
    with pytest.raises(ef.InputError, match="outside the cache"):
        model.run([*feeds(0)[:-1], np.array([capacity], np.int64)])
