"""Each script runs with LiteRT's `Interpreter` and with ours, and must see the same things."""

from functools import partial

import numpy as np
import pytest
from ai_edge_litert import interpreter as real

import edgefuse as ef
from edgefuse.compat import litert
from tests.backends import require
from tests.compat.stories import assert_same
from tests.graphs import noise
from tests.importers.tflite.builder import GraphBuilder, options


def assert_same_story(script, backend="cpu", **arguments):
    """`script` takes an interpreter, and yields what it sees."""
    theirs = real.Interpreter(
        **arguments, experimental_op_resolver_type=real.OpResolverType.BUILTIN_REF
    )
    ours = litert.Interpreter(**arguments, backend=backend)
    assert_same(list(script(ours)), list(script(theirs)))


def failure(call, *arguments, **keywords):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call(*arguments, **keywords)
    return "ValueError" if isinstance(caught.value, ValueError) else "RuntimeError"


def dense_file():
    """A quantized layer with a dynamic batch. Its tensors are not numbered as they are used."""
    g = GraphBuilder()
    y = g.tensor("int8", (1, 3), scale=0.5, zero_point=3, name="y", shapeSignature=[-1, 3])
    weights = g.constant(g.random((3, 4), "int8", -127), scale=[0.01, 0.02, 0.03])
    hidden = g.tensor("int8", (1, 3), scale=0.5, zero_point=3, shapeSignature=[-1, 3])
    x = g.input(g.random((1, 4), "int8"), scale=0.1, zero_point=-5, shapeSignature=[-1, 4])
    g.add("FULLY_CONNECTED", [x, weights, None], hidden, options("FullyConnected"))
    g.output(g.add("RELU", [hidden], y))
    g.signature("serve", {"features": x}, {"scores": y})
    return g.build()


def infer(interpreter, seed=0):
    for detail in interpreter.get_input_details():
        data = noise(*detail["shape"], dtype=detail["dtype"], seed=seed)
        interpreter.set_tensor(detail["index"], data)
        data[...] = 0
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def test_details_resizing_and_views(backend):
    def script(interpreter):
        yield interpreter.get_tensor_details()
        for batch in (1, 5, 1):
            interpreter.resize_tensor_input(3, [batch, 4], strict=True)
            interpreter.allocate_tensors()
            yield [interpreter.get_input_details(), interpreter.get_output_details()]
            yield infer(interpreter)
        source, result = interpreter.tensor(3), interpreter.tensor(0)
        source()[0] = [100, -7, 50, 9]
        interpreter.invoke()
        yield [result().copy(), interpreter.get_tensor(3), interpreter.get_tensor(1)]

    assert_same_story(script, backend, model_content=dense_file())


def test_the_file_may_go_before_tensors_are_allocated(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(dense_file())
    interpreter = litert.Interpreter(path, backend="cpu")
    path.unlink()
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).shape == (1, 3)


def test_fixed_axes_resize_too():
    g = GraphBuilder()
    x = g.input(g.random((1, 4, 4, 2)))
    pool = options("Pool2D", stride_w=2, stride_h=2, filter_width=2, filter_height=2)
    g.output(g.add("MAX_POOL_2D", [x], g.tensor("float32", (1, 2, 2, 2)), pool))

    def script(interpreter):
        interpreter.allocate_tensors()
        yield infer(interpreter)
        yield failure(interpreter.resize_tensor_input, x, [2, 6, 8, 2], strict=True)
        interpreter.resize_tensor_input(x, [2, 6, 8, 2])
        interpreter.allocate_tensors()
        yield [interpreter.get_tensor_details(), infer(interpreter)]

    assert_same_story(script, model_content=g.build())


def test_an_output_whose_size_depends_on_data():
    g = GraphBuilder()
    x = g.input(g.random((9,)))
    positive = g.add("GREATER", [x, g.constant(np.float32(0))], g.tensor("bool", (9,)))
    g.output(g.add("WHERE", [positive], g.tensor("int64")))

    def script(interpreter):
        interpreter.allocate_tensors()
        for seed in range(3):
            yield [infer(interpreter, seed), interpreter.get_output_details()[0]["shape"]]

    assert_same_story(script, model_content=g.build())


def test_every_tensor_can_be_kept():
    def script(interpreter):
        interpreter.allocate_tensors()
        infer(interpreter)
        yield [interpreter.get_tensor(index) for index in range(4)]

    assert_same_story(script, model_content=dense_file(), experimental_preserve_all_tensors=True)


def test_mistakes_raise_what_scripts_catch():
    def script(interpreter):
        yield failure(interpreter.invoke)
        yield failure(interpreter.set_tensor, 3, np.zeros((1, 4), np.int8))
        interpreter.allocate_tensors()
        yield failure(interpreter.set_tensor, 3, np.zeros((1, 4), np.float32))
        yield failure(interpreter.set_tensor, 3, np.zeros((4,), np.int8))
        yield failure(interpreter.get_tensor, 99)
        yield failure(interpreter.get_signature_runner, "other")
        yield failure(interpreter.get_signature_runner(), other=np.zeros((1, 4), np.int8))
        yield failure(type(interpreter), model_content=b"not a model at all")
        yield failure(type(interpreter), model_path="absent.tflite")
        yield failure(type(interpreter))

    assert_same_story(script, model_content=dense_file())


def test_signatures_share_variables():
    def handle(g):
        table = options("VarHandle", container="", shared_name="kept")
        return g.add("VAR_HANDLE", [], g.tensor("resource"), table)

    store = GraphBuilder()
    start = store.subgraph()
    start.add("ASSIGN_VARIABLE", [handle(start), start.constant(start.random((3,)))], [])
    once = options("CallOnce", init_subgraph_index=start.index)
    store.add("CALL_ONCE", [], [], once)
    x = store.input(store.random((3,)))
    store.add("ASSIGN_VARIABLE", [handle(store), x], [])
    store.output(echo := store.add("NEG", [x], store.tensor("float32", (3,))))
    store.signature("store", {"value": x}, {"negated": echo})
    scale = store.subgraph()
    scale.add("CALL_ONCE", [], [], once)
    factor = scale.input(scale.random((1, 1)), shapeSignature=[-1, 1])
    kept = scale.add("READ_VARIABLE", [handle(scale)], scale.tensor("float32", (3,)))
    y = scale.add("MUL", [kept, factor], scale.tensor("float32", (1, 3)), options("Mul"))
    scale.output(y)
    scale.signature("scale", {"factor": factor}, {"product": y})

    def script(interpreter):
        yield interpreter.get_signature_list()
        storing, scaling = map(interpreter.get_signature_runner, ("store", "scale"))
        yield [scaling.get_input_details(), scaling.get_output_details()]
        for seed in (1, 2):
            yield storing(value=noise(3, seed=seed))
            yield scaling(factor=noise(seed, 1))

    assert_same_story(script, model_content=store.build())


def test_state_lasts_until_it_is_reset(models):
    def script(interpreter):
        interpreter.allocate_tensors()
        yield [infer(interpreter), infer(interpreter)]
        interpreter.reset_all_variables()
        yield infer(interpreter)

    assert_same_story(script, model_path=str(models / "mnist_lstm_f32.tflite"))


def test_shapes_that_the_file_leaves_out(models):
    def script(interpreter):
        interpreter.allocate_tensors()
        yield interpreter.get_output_details()

    path = str(models / "ssd_mobilenet_v1_uint8.tflite")
    assert_same_story(script, "reference", model_path=path)


def test_delegates_choose_backends():
    armnn = partial(litert.load_delegate, "/usr/lib/libarmnnDelegate.so")
    with pytest.warns(UserWarning, match="EthosNAcc is not available"):
        delegate = armnn({"backends": "EthosNAcc,CpuRef"})
    interpreter = litert.Interpreter(model_content=dense_file(), experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    assert interpreter._main._model.plan.kernels[0].backend == "reference"
    with pytest.raises(ValueError, match="no backend in place of") as caught:
        litert.load_delegate("libedgetpu.so.1")
    assert isinstance(caught.value, ef.Error)
    require("opencl")
    assert armnn({"backends": "GpuAcc,CpuAcc"}).backends == ("opencl", "cpu")


def test_what_model_tools_read():
    def script(interpreter):
        interpreter.allocate_tensors()
        yield [interpreter._get_ops_details(), interpreter._get_full_signature_list()]
        yield [interpreter._get_tensor_details(1, 0), interpreter.get_tensor_details()]

    brief = {"experimental_compress_quantization_zero_points": True}
    assert_same_story(script, model_content=dense_file(), **brief)


@pytest.mark.parametrize("package", [real, litert], ids=["theirs", "ours"])
def test_a_misspelt_option_raises(package):
    with pytest.raises(TypeError, match="experimental_delegate"):
        package.Interpreter(model_content=dense_file(), experimental_delegate=[])
