"""Each script runs with `onnxruntime` and with ours, and must see the same things."""

import numpy as np
import onnx
import onnxruntime as real
import pytest

import edgefuse as ef
from edgefuse.compat import onnxruntime as ours
from tests.compat.stories import assert_same
from tests.graphs import noise

CPU = "CPUExecutionProvider"
MODEL = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 19], producer_name: "maker", producer_version: "2",
     domain: "org.example", model_version: 7, doc_string: "A model.", metadata_props: ["a" : "b"]>
    scaler (float[batch, 3] x, int64 shift, double[1] gain = {2.0})
        => (double[batch, 3] y, bool[batch, 3] negative) {
        wide = Cast<to = 11>(x)
        scaled = Mul(wide, gain)
        offset = Cast<to = 11>(shift)
        y = Add(scaled, offset)
        negative = Less(y, gain)
    }
""").SerializeToString()
FEEDS = {"x": noise(2, 3), "shift": np.array(1)}


def public(thing):
    return {name: getattr(thing, name) for name in dir(thing) if not name.startswith("_")}


def test_a_session(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(MODEL)

    def script(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(path, sess_options=options, providers=[(CPU, {})])
        yield [CPU in ort.get_available_providers(), session.get_providers()]
        yield [session.get_provider_options(), session.get_session_options().intra_op_num_threads]
        for arguments in (session.get_inputs, session.get_outputs):
            yield list(map(public, arguments()))
        yield list(map(public, session.get_overridable_initializers()))
        yield public(session.get_modelmeta())
        yield session.run(None, FEEDS)
        yield session.run(["negative", "y"], {**FEEDS, "x": noise(5, 3)}, ort.RunOptions())
        yield session.run([], {**FEEDS, "gain": np.array([-1.5])})
        yield session.run(["y"], input_feed={**FEEDS, "x": [[1, 2, 3]]})
        with pytest.raises(ValueError, match="shift"):
            session.run(None, {"x": FEEDS["x"]})

    assert_same(list(script(ours)), list(script(real)))


@pytest.mark.parametrize("ort", [real, ours], ids=["theirs", "ours"])
def test_a_missing_provider_warns_and_gives_way(ort):
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session = ort.InferenceSession(MODEL, providers=["CoreMLExecutionProvider", CPU])
    assert session.get_providers() == [CPU]


def test_it_takes_the_real_options():
    session = ours.InferenceSession(MODEL, real.SessionOptions())
    np.testing.assert_array_equal(session.run(["y"], FEEDS)[0], 2.0 * FEEDS["x"].astype(float) + 1)
    assert session.get_providers()[-1] == CPU


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["wide"], FEEDS, 'no output "wide"'),
        (None, {**FEEDS, "x": np.zeros((2, 3))}, "float32"),
        (None, {**FEEDS, "x": [[1], [2, 3]]}, "is not a tensor"),
    ],
)
def test_mistakes_are_named(names, feeds, message):
    with pytest.raises(ef.InputError, match=message):
        ours.InferenceSession(MODEL, providers=[CPU]).run(names, feeds)
