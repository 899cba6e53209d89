"""`Model.submit`."""

import gc
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from onnx import helper

import edgefuse as ef
from tests.api.files import WIDTH, file_of, perceptron_bytes
from tests.backends import assert_matches
from tests.graphs import noise

SOURCE, FUNCTION = perceptron_bytes()
X = noise(4, WIDTH)
TEN, PATIENCE = np.float32([10]), 60


def gated(gate):
    """A model whose runs call `gate` if their input is 0, and double it."""

    def wait(x):
        if not x.any():
            gate()
        return x

    b = ef.Builder()
    b.output("y", ef.host_op(wait)(b.input("x", (1,))) * 2)
    model = ef.load(b.graph(), "cpu")
    model.run([np.float32([1])])  # Only a run compiles it, and shows that it has no variables.
    return model


def digits(backend="cpu"):
    """A model whose state is 10 times the last one, plus its input."""
    nodes = [helper.make_node("Mul", ["past", "ten"], ["shifted"])]
    nodes += [helper.make_node("Add", ["shifted", "x"], [name]) for name in ("present", "y")]
    file = file_of(nodes, {"x": [1], "past": [1]}, {"y": [1], "present": [1]}, {"ten": TEN})
    return ef.load(file.SerializeToString(), backend, state={"past": "present"})


def test_futures_give_what_run_gives(backend):
    model, feeds, futures = ef.load(SOURCE, backend), {}, []
    inputs = [noise(4 + 30 * (n % 2), WIDTH, seed=n) for n in range(12)]
    for feeds["x"] in inputs:  # The dict may be used again at once.
        futures.append(model.submit(feeds))
    for x, future in zip(inputs, futures, strict=True):
        assert isinstance(future, Future)
        assert_matches(future.result()["y"], FUNCTION(x))


def test_out_may_be_a_tensor_that_is_also_fed(device, doubler):
    x = noise(1, 2, 3, 4)
    tensor = device.empty(x.shape, x.dtype)
    tensor.copy_from(x)
    assert doubler.submit([tensor], out={"y": tensor}).result()["y"] is tensor
    assert_matches(tensor.numpy(), x * 2 + 1)


def test_a_run_goes_on_beside_its_caller_and_beside_another():
    meeting = threading.Barrier(3, timeout=PATIENCE)
    model = gated(meeting.wait)
    futures = [model.submit([np.float32([0])]) for _ in range(2)]
    meeting.wait()
    assert [future.result()["y"] for future in futures] == [0, 0]


def test_a_model_with_variables_keeps_the_order(backend):
    model = digits(backend)
    for _ in range(20):
        futures = [model.submit([np.float32([n])]) for n in (1, 2, 3, 4, 5)]
        assert model.run([np.float32([6])])["y"] == 123456
        assert [future.result()["y"] for future in futures] == [1, 12, 123, 1234, 12345]
        model.submit([np.float32([7])])
        model.reset()


def test_a_pickle_has_the_state_after_the_submitted_runs():
    model = digits()
    for n in (1, 2, 3):
        model.submit([np.float32([n])])
    assert pickle.loads(pickle.dumps(model)).run([np.float32([4])])["y"] == 1234


def test_a_failure_goes_to_its_future_and_changes_no_variable():
    model = digits()
    feeds = [np.float32([1]), np.int32([2]), np.float32([3, 3]), np.float32([4])]
    first, typed, shaped, last = (model.submit([x]) for x in feeds)
    assert (first.result()["y"], last.result()["y"]) == (1, 14)
    for future, cause in ((typed, "float32"), (shaped, "shape")):
        assert isinstance(future.exception(), ef.InputError)
        assert cause in str(future.exception())


def test_a_callback_may_run_the_model():
    model, last = digits(), Future()
    with model._state.lock:  # No run ends before both are queued.
        first, _ = model.submit([np.float32([1])]), model.submit([np.float32([3])])
        first.add_done_callback(lambda _: last.set_result(model.run([np.float32([2])])))
    assert last.result(PATIENCE)["y"] == 12


def test_closing_lets_submitted_runs_end_and_then_their_threads():
    before, released = set(threading.enumerate()), threading.Event()
    model = gated(released.wait)
    futures = [model.submit([np.float32([n])]) for n in (0, 0, 0, 4)]
    started = {x for x in threading.enumerate() if x.name.startswith("edgefuse-run")} - before
    model.close()
    with pytest.raises(ef.InputError, match="closed"):
        model.submit([np.float32([1])])
    released.set()
    assert futures[-1].result()["y"] == 8
    gc.collect()
    for thread in started:
        thread.join(PATIENCE)
    assert started and not any(thread.is_alive() for thread in started)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_submit():
    model = ef.load(SOURCE, "cpu")

    def check():
        assert_matches(model.submit([X]).result(PATIENCE)["y"], FUNCTION(X))

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0
