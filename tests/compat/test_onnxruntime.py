"""Each script runs with `onnxruntime` and with ours, and must see the same things."""

import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as real
import pytest

import edgefuse as ef
from edgefuse.compat import onnxruntime as ours
from tests.api.files import WIDTH, perceptron, perceptron_bytes
from tests.compat.stories import assert_same
from tests.graphs import noise

CPU = "CPUExecutionProvider"
WEIGHTS_ENTRY = "session.optimized_model_external_initializers_file_name"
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


def model_of(graph, opset=19):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {graph}')


def opened(ort, model=MODEL, options=None):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers=[CPU])


def same_story(script):
    assert_same(list(script(ours)), list(script(real)))


each_package = pytest.mark.parametrize("ort", [real, ours], ids=["theirs", "ours"])


def test_what_applications_read_of_a_session(tmp_path):
    model = model_of("g (float[1, a, b] x, int64 n) => (float[1, a, b] y, int64 m) {"
                     "y = Neg(x) m = Neg(n)}")  # fmt: skip
    for info in (model.graph.input[0], model.graph.output[0]):
        for dim in info.type.tensor_type.shape.dim[1:]:
            dim.dim_param = "?"
    onnx.save(model, path := tmp_path / "model.onnx")

    def script(ort):
        session = opened(ort, path)
        yield [list(map(public, session.get_inputs())), session._model_path, session._model_bytes]
        yield [session._providers, session._provider_options, session._sess.get_providers()]
        yield session._sess.session_options.intra_op_num_threads
        y, m = session.run(None, {"x": noise(1, 2, 3), "n": np.array([16000])})
        yield [y, m.item()]

    same_story(script)


@each_package
def test_each_failure_has_the_real_class(ort, tmp_path):
    errors = ort.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.NoSuchFile):
        opened(ort, tmp_path / "absent.onnx")
    for damaged in (MODEL[:-9], b"<html>Not found</html>"):
        with pytest.raises(errors.InvalidProtobuf):
            opened(ort, damaged)
    unknown = model_of("g (float[1] x) => (float[1] y) {y = com.acme.Warp(x)}")
    unknown.opset_import.add(domain="com.acme", version=1)
    with pytest.raises(errors.Fail, match="Warp"):
        opened(ort, unknown)
    session = opened(ort)
    for names, feeds in [
        (["wide"], FEEDS),
        (None, {**FEEDS, "x": noise(2, 4)}),
        (None, {**FEEDS, "x": np.zeros((2, 3))}),
        (None, {**FEEDS, "z": noise(1)}),
    ]:
        with pytest.raises(errors.InvalidArgument):
            session.run(names, feeds)
    stop = ort.RunOptions()
    stop.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, FEEDS, stop)


@each_package
def test_a_misspelt_option_raises(ort):
    with pytest.raises(AttributeError, match="intra_op_threads"):
        ort.SessionOptions().intra_op_threads = 1
    with pytest.raises(AttributeError, match="terminated"):
        ort.RunOptions().terminated = True


def test_values():
    def script(ort):
        array = noise(2, 3)
        value = ort.OrtValue.ortvalue_from_numpy(array)
        yield [value.shape(), value.data_type(), value.element_type(), value.device_name()]
        yield [value.is_tensor(), value.has_value(), value.tensor_size_in_bytes()]
        yield value.data_ptr() == array.ctypes.data
        value.update_inplace(np.ones((2, 3), np.float32))
        yield [array, np.asarray(value), ort.OrtValue.from_dlpack(array).numpy()]
        with pytest.raises(RuntimeError):
            value.update_inplace(noise(5))
        yield ort.OrtValue.ortvalue_from_shape_and_type([4], onnx.TensorProto.INT64).data_type()
        halves = np.zeros(3, np.uint16)
        yield ort.OrtValue.ortvalue_from_numpy_with_onnx_type(halves, 16).data_type()
        session = opened(ort)
        feeds = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in FEEDS.items()}
        yield [y.numpy() for y in session.run_with_ort_values(None, feeds)]
        yield session.run(None, feeds)

    same_story(script)


def test_bindings():
    def script(ort):
        session, x, y = opened(ort), noise(2, 3), np.zeros((2, 3))
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("shift", np.array(1))
        binding.bind_output("negative")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.DOUBLE, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        first, held = binding.copy_outputs_to_cpu(), binding.get_outputs()[0]
        x *= -1
        session.run_with_iobinding(binding, ort.RunOptions())
        yield [first, y.copy(), held.numpy().copy()]
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(noise(4, 3)))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
        binding.clear_binding_outputs()
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        yield binding.copy_outputs_to_cpu()
        with pytest.raises(RuntimeError, match="nothing"):
            binding.bind_ortvalue_input("nothing", ort.OrtValue.ortvalue_from_numpy(x))

    same_story(script)


def test_values_stay_on_a_device(kernel_backend):
    """`past` and `present` are one value. How many are positive is known only after a run."""
    model = model_of("""g (float[n] past, float[n] x) => (float[n] present, float[n] twice,
        int64[1, k] positive) {
        present = Add(past, x) twice = Add(x, x) on = Relu(present) positive = NonZero(on)}""")
    provider = {"cpu": CPU, "opencl": "OpenCLExecutionProvider", "cuda": "CUDAExecutionProvider"}
    provider["vulkan"] = "VulkanExecutionProvider"
    session = ours.InferenceSession(model.SerializeToString(), providers=[provider[kernel_backend]])
    state = ours.OrtValue.ortvalue_from_numpy(np.float32([-1, -3, -5]), kernel_backend, 0)
    address, binding = state.data_ptr(), session.io_binding()
    binding.bind_ortvalue_input("past", state)
    binding.bind_cpu_input("x", np.full(3, 2, np.float32))
    binding.bind_ortvalue_output("present", state)
    for name in ("twice", "positive"):
        binding.bind_output(name, kernel_backend)
    for step in (1, 2, 3):
        session.run_with_iobinding(binding)
        results = [y.tolist() for y in binding.copy_outputs_to_cpu()]
        assert results == [[2 * step - n for n in (1, 3, 5)], [4] * 3, [list(range(step))]]
    assert state.data_ptr() == address
    assert {y.device_name() for y in binding.get_outputs()} == {kernel_backend}


def test_runs_in_the_background():
    def script(ort):
        options, answers = ort.SessionOptions(), queue.Queue()
        options.intra_op_num_threads = 2
        session = opened(ort, options=options)
        for feeds in (FEEDS, wrong := {**FEEDS, "x": noise(2, 4)}):
            session.run_async(["y"], feeds, lambda *answer: answers.put(answer), feeds is wrong)
            results, is_wrong, error = answers.get(timeout=60)
            yield [results, is_wrong, bool(error)]

    same_story(script)


def test_free_dimensions_are_built_in():
    model = model_of("g (float[batch, width] x) => (float[batch, width] y) {y = Neg(x)}")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"

    def session(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("batch", 2)
        options.add_free_dimension_override_by_denotation("DATA_FEATURE", 5)
        return opened(ort, model, options)

    same_story(lambda ort: [session(ort).get_inputs()[0].shape])
    assert {x.nbytes for x in session(ours).model.plan.tensors} == {2 * 5 * 4}


@pytest.mark.parametrize("how", ["initializer", "external", "file", "folder"])
def test_weights_from_the_options(how, tmp_path):
    model, weights = model_of("g (float[300] x) => (float[300] y) {y = Mul(x, w)}"), noise(300)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    path, other = tmp_path / "model.onnx", weights[::-1].copy()
    onnx.save(model, path, save_as_external_data=how != "initializer", location="w.bin")

    def script(ort):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(other)
        if how == "initializer":
            options.add_initializer("w", value)
        elif how == "external":
            options.add_external_initializers(["w"], [value])
        elif how == "file":
            options.add_external_initializers_from_files_in_memory(["w.bin"], [other], [1200])
        else:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(tmp_path))
        (y,) = opened(ort, path.read_bytes(), options).run(None, {"x": np.ones(300, np.float32)})
        np.testing.assert_array_equal(y, weights if how == "folder" else other)
        yield y

    same_story(script)


@pytest.mark.parametrize("opset", [13, 19])
def test_sequences(opset):
    model = model_of("""g (seq(float[n, 2]) parts, float[m, 2] x)
        => (seq(float[k, 2]) longer, int64 count, seq(float[2]) rows) {
        longer = SequenceInsert(parts, x)
        count = SequenceLength(parts)
        rows = SplitToSequence<keepdims = 0>(x)}""", opset)  # fmt: skip

    def script(ort):
        session = opened(ort, model)
        yield [(x.name, x.type) for x in (*session.get_inputs(), *session.get_outputs())]
        for sizes in ([3, 1], [2, 0], [4]):
            yield session.run(None, {"parts": [noise(n, 2) for n in sizes], "x": noise(2, 2)})

    same_story(script)


def test_an_optional_input_may_be_left_out():
    model = model_of("g (optional(float[2]) x) => (bool has) {has = OptionalHasElement(x)}")

    def script(ort):
        session = opened(ort, model)
        yield list(map(public, session.get_inputs()))
        yield [session.run(None, feeds) for feeds in ({}, {"x": noise(2)}, {"x": None})]

    same_story(script)


def test_a_profile(tmp_path):
    def script(ort):
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / ort.__name__)
        session = opened(ort, options=options)
        yield [session.run(None, FEEDS) for _ in range(2)]
        events = json.loads(Path(session.end_profiling()).read_text())
        nodes = [event for event in events if event["name"].endswith("_kernel_time")]
        yield [event["name"] for event in events].count("model_run")
        yield [sorted(nodes[0]), {(x["cat"], x["args"]["provider"]) for x in nodes}]
        yield [session.get_profiling_start_time_ns() > 0, opened(ort).end_profiling()]

    same_story(script)


def test_the_optimized_model_can_be_loaded(tmp_path):
    def script(ort):
        options = ort.SessionOptions()
        options.optimized_model_filepath = path = str(tmp_path / f"{ort.__name__}.onnx")
        opened(ort, options=options)
        yield opened(ort, path).run(None, FEEDS)

    same_story(script)


def test_the_optimized_model_s_weights_may_have_a_file_of_their_own(tmp_path):
    """The second model is saved from the first, and must outlive it."""
    (source, _), feeds = perceptron_bytes(), {"x": np.ones((2, WIDTH), np.float32)}

    def script(ort):
        folder, path = tmp_path / ort.__name__, source
        for name in ("first", "second"):
            (folder / name).mkdir(parents=True)
            options = ort.SessionOptions()
            options.optimized_model_filepath = str(folder / name / "model.onnx")
            options.add_session_config_entry(WEIGHTS_ENTRY, "weights")
            opened(ort, path, options=options)
            path = options.optimized_model_filepath
            yield (folder / name / "weights").stat().st_size
        (folder / "first" / "weights").unlink()
        yield opened(ort, path).run(None, feeds)

    same_story(script)


def test_saving_spares_the_weights_of_the_model_itself(tmp_path):
    path, options = str(tmp_path / "model.onnx"), ours.SessionOptions()
    onnx.save(perceptron()[0], path, save_as_external_data=True, location="weights")
    options.optimized_model_filepath = str(tmp_path / "other.onnx")
    options.add_session_config_entry(WEIGHTS_ENTRY, "weights")
    with pytest.raises(ef.Error, match="would overwrite"):
        opened(ours, path, options=options)


def test_a_session_pickles():
    session = opened(ours)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), session.run(None, FEEDS))
