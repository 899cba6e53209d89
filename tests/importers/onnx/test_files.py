"""What a file may hold besides plain nodes, and what is said when it is wrong."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import edgefuse as ef
from edgefuse import limits
from tests.backends import assert_matches
from tests.importers.onnx.builder import Graph, check, normal

X = normal(2, 40)


@pytest.fixture
def split_model(tmp_path):
    """The path of a model whose weights are in a file beside it, and its feeds."""
    g = Graph()
    model = g.model(g.Add(g.MatMul(g.input(X), normal(40, 30)), normal(30)))
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    return path, g.feeds


def restate(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = value if entry.key == key else entry.value
    path.write_bytes(model.SerializeToString())


def test_external_data(quick_backend, split_model):
    check(split_model[0], quick_backend, split_model[1])


def test_a_missing_data_file_is_named(split_model):
    path, _ = split_model
    path.with_suffix(".onnx_data").unlink()
    with pytest.raises(ef.ModelError, match=r'"model\.onnx_data" is missing'):
        ef.load(path, "reference")


def test_a_data_file_that_is_cut_short(split_model):
    data = split_model[0].with_suffix(".onnx_data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ef.ModelError, match="cut short"):
        ef.load(split_model[0], "reference")


def test_external_data_needs_a_path(split_model):
    with pytest.raises(ef.ModelError, match="load the model by its path"):
        ef.load(split_model[0].read_bytes(), "reference")


@pytest.mark.parametrize("way", ["relative", "absolute", "linked file", "linked folder"])
def test_external_data_stays_inside_the_folder(split_model, tmp_path, way):
    path, _ = split_model
    outside = path.with_suffix(".onnx_data").rename(tmp_path / "outside")
    (path.parent / "file").symlink_to(outside)
    (path.parent / "folder").symlink_to(tmp_path)
    locations = {
        "relative": "../outside",
        "absolute": str(outside),
        "linked file": "file",
        "linked folder": "folder/outside",
    }
    restate(path, "location", locations[way])
    with pytest.raises(ef.ModelError, match="outside the model's folder"):
        ef.load(path, "reference")


def test_external_data_in_the_layout_of_the_hugging_face_cache(split_model, tmp_path):
    path, feeds = split_model
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    expected = ef.load(path, "reference").run(feeds)
    snapshot.mkdir(parents=True)
    for file in list(path.parent.rename(blobs).iterdir()):
        (snapshot / file.name).symlink_to(file.rename(blobs / f"blob{len(file.name)}"))
    np.testing.assert_equal(ef.load(snapshot / path.name, "reference").run(feeds), expected)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("offset", "-4", "not an offset"),
        ("offset", "99999999", "past the end"),
        ("length", "8", "take 4800 bytes"),
        ("location", "a\0b", "data file"),
        ("location", ".", "missing"),
    ],
)
def test_wrong_external_entries(split_model, key, value, message):
    restate(split_model[0], key, value)
    with pytest.raises(ef.ModelError, match=message):
        ef.load(split_model[0], "reference")


def test_an_initializer_that_is_also_an_input(quick_backend):
    g = Graph()
    x, bias = g.input(X), g.input(normal(40))
    g.constants.append(numpy_helper.from_array(normal(40, seed=1), bias))
    model = check(g.file(g.Add(x, bias)), quick_backend, {x: X}, g.feeds, {x: X})
    assert [spec.name for spec in model.inputs] == [x]


def test_a_sparse_initializer():
    g = Graph()
    model = g.model(g.Add(g.input(X), "sparse"))
    values, places = numpy_helper.from_array(normal(2), "sparse"), np.array([3, 77])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), X.shape)
    model.graph.sparse_initializer.append(sparse)
    check(model.SerializeToString(), "reference", g.feeds)


def function(name, body):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    return onnx.parser.parse_function(f"{header} {name} {body}")


def test_functions_with_attributes_and_defaults(quick_backend):
    functions = [
        function(
            "Leak", "<slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"
        ),
        function(
            "Twice",
            "<first> (x) => (y) { h = local.Leak <slope: float = @first> (x) y = local.Leak (h) }",
        ),
    ]
    g = Graph()
    source = g.file(
        g.Twice(g.input(X), domain="local", first=0.1), domains=["local"], functions=functions
    )
    check(source, quick_backend, g.feeds)


def test_a_function_that_calls_itself():
    g, endless = Graph(), function("Again", "(x) => (y) { y = local.Again (x) }")
    source = g.file(g.Again(g.input(X), domain="local"), domains=["local"], functions=[endless])
    with pytest.raises(ef.ModelError, match=f"nest over {limits.MAX_NESTING} deep"):
        ef.load(source, "reference")


def custom_model():
    g = Graph()
    y = g.Warp(g.Warp(g.input(X), domain="com.acme", gain=2.0), domain="com.acme", gain=-1.5)
    return g.file(g.Neg(g.Blur(y, domain="com.acme")), domains=["com.acme"]), g.feeds


def test_every_missing_operator_is_named():
    with pytest.raises(ef.ModelError, match=r"com\.acme\.Warp \(2 nodes.*com\.acme\.Blur \(1 node"):
        ef.load(custom_model()[0], "reference")


def test_custom_operators(quick_backend):
    source, feeds = custom_model()
    custom_ops = {
        "com.acme.Warp": lambda x, gain: ef.ops.relu(x) * gain,
        "com.acme.Blur": ef.host_op(lambda x: np.roll(x, 1)),
    }
    (y,) = ef.load(source, quick_backend, custom_ops=custom_ops).run(feeds).values()
    assert_matches(y, np.roll(np.maximum(X, 0) * 3, 1))


MALFORMED = {
    "never defined": lambda g, x: g.Add(x, "nowhere"),
    "axis 5 is out of range": lambda g, x: g.Softmax(x, axis=5),
    "do not broadcast": lambda g, x: g.Add(x, normal(3)),
    "cannot reshape": lambda g, x: g.Reshape(x, [7, -1]),
    "not a permutation": lambda g, x: g.Transpose(x, perm=[0, 0]),
    "positive numbers": lambda g, x: g.Conv(g.Unsqueeze(x, [0]), normal(1, 2, 3), strides=[0]),
    '"alpha" must be of type float': lambda g, x: g.Elu(x, alpha="one"),
    '"beta" is not supported': lambda g, x: g.Elu(x, beta=1.0),
    '"axis" is missing': lambda g, x: g.Concat(x, x),
    "cannot be missing": lambda g, x: g.MatMul(x),
    "has 3 inputs": lambda g, x: g.Add(x, x, x),
    "different types": lambda g, x: g.Add(x, [1]),
    "over the limit": lambda g, x: g.Expand(x, [1 << 40, 1, 1]),
    "cannot reshape .3,.": lambda g, x: g.QuantizeLinear(x, normal(3)),
    "does not fit shape": lambda g, x: g.Einsum(x, equation="abc->a"),
    "do not fit an input": lambda g, x: g.LSTM(g.Unsqueeze(x, [0]), X[None], X[None]),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_nodes(message):
    g = Graph()
    with pytest.raises(ef.ModelError, match=message):
        ef.load(g.file(MALFORMED[message](g, g.input(X))), "reference")


def test_a_cycle():
    g = Graph()
    y = g.Neg(g.Add(g.input(X), "later"))
    g.nodes[0].input[1] = y
    with pytest.raises(ef.ModelError, match="depends on its own output"):
        ef.load(g.file(y), "reference")


@pytest.mark.parametrize(("opset", "message"), [(6, "Add of opset 6"), (99, "newest known")])
def test_opsets_out_of_range(opset, message):
    g = Graph(opset)
    with pytest.raises(ef.ModelError, match=message):
        ef.load(g.file(g.Add(g.input(X), X)), "reference")


def test_a_file_cut_anywhere_is_refused():
    g = Graph()
    source = g.file(g.MatMul(g.input(X), normal(40, 30)))
    for length in range(0, len(source) - 30, 97):
        with pytest.raises(ef.ModelError):
            ef.load(source[:length], "reference")


def test_an_index_from_data_that_is_out_of_range(backend):
    g = Graph()
    index = g.input(np.array([1, -2]))
    model = ef.load(g.file(g.Gather(X, index)), backend)
    for wrong in (2, -3, 2**32, 2**63 - 1, -(2**63)):
        with pytest.raises(ef.InputError, match="out of range"):
            model.run({index: np.array([0, wrong])})
    np.testing.assert_array_equal(*model.run(g.feeds).values(), X[[1, 0]])
