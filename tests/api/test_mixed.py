"""Several backends in one model, and host steps between a device's stages."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import operators
from edgefuse.api.inspection import profile, variables_of
from tests.api.devices import altered, count_calls
from tests.backends import assert_matches
from tests.graphs import load_function, noise

X = noise(4, 8)


@pytest.fixture(scope="module")
def gpu(device):
    if device.backend == "cpu":
        pytest.skip("the processor has every type")
    return altered(device, has_float64=False)


def split_sketch():
    b = ef.Builder()
    left, right = ef.ops.split(ef.ops.relu(b.input("x", (None, 8))) + 1, [3, 5])
    exact = ef.ops.cast(left, "float64") * (1 + 1e-12)
    back = ef.ops.cast(ef.ops.sum(exact, axis=1, keepdims=True), "float32")
    b.output("exact", exact)
    b.output("scaled", right * back)
    b.output("shifted", right + back)
    return b.graph()


def check_split(model, x):
    left, right = np.split(np.maximum(x, 0) + 1, [3], axis=1)
    exact = left.astype(np.float64) * (1 + 1e-12)
    back = exact.sum(axis=1, keepdims=True).astype(np.float32)
    results = model.run([x])
    np.testing.assert_array_equal(results["exact"], exact)
    assert_matches(results["scaled"], right * back)
    assert_matches(results["shifted"], right + back)


@pytest.mark.parametrize("second", ["cpu", "reference"])
def test_a_split_whose_parts_go_to_different_backends(gpu, second, monkeypatch):
    model = ef.load(split_sketch(), [gpu, second])
    for x in (X, noise(6, 8)):
        check_split(model, x)
    plan, shared = model.plan, gpu._sharing.is_unified
    backends = [kernel.backend for kernel in plan.kernels]
    assert backends[0] == backends[-1] == gpu.backend and second in backends
    assert any(second in note and "no float64" in note and "cast" in note for note in plan.notes)
    assert plan.copies == (1 if shared else 2)
    assert [entry.kernel.name for entry in profile(model, [x])] == [k.name for k in plan.kernels]

    moved = [count_calls(monkeypatch, gpu._driver, name) for name in ("send", "fetch")]
    model.run([x])
    assert sum(map(len, moved)) <= plan.copies + 3  # The input, and the GPU's two outputs.


def test_one_backend_alone_says_what_it_lacks(gpu):
    with pytest.raises(ef.Error, match="float64"):
        ef.load(split_sketch(), gpu).run([X])


def test_a_tensor_crosses_once_however_many_stages_read_it(device, monkeypatch):
    b = ef.Builder()
    first = ef.host_op(np.flipud)(b.input("x", X.shape) * 2)
    second = ef.host_op(np.fliplr)(first + 1)
    b.output("y", first * second)
    model = ef.load(b.graph(), device)
    assert_matches(model.run([X])["y"], np.flipud(X * 2) * np.fliplr(np.flipud(X * 2) + 1))
    hosted = [kernel.name for kernel in model.plan.kernels if kernel.backend == "host"]
    assert hosted == ["flipud", "fliplr"]
    if device.backend == "cpu":
        assert model.plan.copies == 0
    elif not device._sharing.is_unified:
        moved = [count_calls(monkeypatch, device._driver, name) for name in ("send", "fetch")]
        model.run([X])
        assert sum(map(len, moved)) - 2 <= model.plan.copies == 4


def running_sum(x, index):
    total = operators.variable("total", np.zeros(X.shape, np.float32))
    total.value = total.value + x
    return operators.take(total.value, index, 0)


def test_state_stays_on_the_device_and_survives_a_failed_run(device, monkeypatch):
    good, bad = np.array([1], np.int32), np.array([9], np.int32)
    model = load_function(running_sum, [X, good], device._driver)
    for _ in range(2):
        model.run([X, good])
    profile(model, [X, good])  # It works on a copy of the state.
    allocations = count_calls(monkeypatch, device._driver, "allocate")
    with pytest.raises(ef.InputError, match="out of range"):
        model.run([X, bad])
    assert_matches(model.run([X, good])["y0"], 3 * X[1:2])
    assert allocations == []
    assert_matches(variables_of(model)["total"], 3 * X)
    assert ("total", "state") in [(t.name, t.role) for t in model.plan.tensors]
    assert_matches(model.clone().run([X, good])["y0"], X[1:2])
    model.reset()
    assert_matches(model.run([X, good])["y0"], X[1:2])
