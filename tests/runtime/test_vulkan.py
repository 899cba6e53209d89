"""What the Vulkan driver does beyond `test_queued`, and devices that differ from lavapipe."""

import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import operators as ops
from edgefuse.runtime import hazards
from edgefuse.runtime.driver import Use
from edgefuse.runtime.vulkan import native, search, stream
from edgefuse.target import NAMED
from tests.api.devices import count_calls, page_aligned, require_import
from tests.backends import assert_matches
from tests.gpus import driver_of
from tests.graphs import load_function, noise, run_function
from tests.importers.tflite.oracle import LiteRT, assert_all_match
from tests.templates.gpu import cases
from tests.vulkan import BARE, as_if


@pytest.fixture
def driver():
    return driver_of("vulkan")


def touch(start, end, is_written=False, lifetime=None):
    return hazards.Touch(start, end, Use(is_written, None, lifetime))


def test_a_call_waits_only_for_bytes_that_it_shares_with_a_writer():
    x, a, b = touch(0, 64), touch(64, 128, True), touch(128, 192, True)
    calls = [
        (x, a),
        (x, b),
        (touch(100, 130),),
        (touch(120, 121, True),),
        (x, touch(121, 200, True)),
    ]
    assert list(hazards.waits(calls)) == [False, False, True, True, False]


def test_tensors_of_unknown_length_are_apart_while_both_are_alive():
    first, second, later = (touch(n, 999, True, (n, n + 2)) for n in (1, 2, 7))
    assert list(hazards.waits([(first,), (second,), (second,), (later,)])) == [
        False,
        False,
        True,
        True,
    ]


def branches(x):
    sides = [ops.matmul(x, cases.weights(32, n)) for n in (8, 12, 20)]
    return [ops.softmax(ops.matmul(sides[0], cases.weights(8, 4))), *sides[1:]]


def test_a_run_is_recorded_once_with_barriers_between_dependent_kernels(driver, monkeypatch):
    x = noise(16, 32)
    model = load_function(branches, [x], driver)
    counted = ("CmdDispatch", "CmdPipelineBarrier", "QueueSubmit", "BeginCommandBuffer")
    dispatches, barriers, submissions, recordings = (
        count_calls(monkeypatch, driver.device.calls, name) for name in counted
    )
    model.run([x])
    between = [call for call in barriers if call[1:3] == (stream.KERNELS, stream.KERNELS)]
    assert len(dispatches) == 5 and 2 <= len(between) <= 3
    del submissions[:], recordings[:]
    for result, expected in zip(
        model.run([-x]).values(), run_function(branches, [-x], "reference"), strict=True
    ):
        assert_matches(result, expected)
    assert (len(submissions), len(recordings)) == (1, 0)


def test_a_long_wait_polls_and_then_blocks(driver, monkeypatch):
    memory = driver.allocate(4)
    monkeypatch.setattr(driver.stream, "_polling", 1e-3)
    monkeypatch.setattr(driver.device.calls, "GetFenceStatus", lambda *_: 1)
    polls, waits = (
        count_calls(monkeypatch, driver.device.calls, x)
        for x in ("GetFenceStatus", "WaitForFences")
    )
    memory.write(0, np.int32([7]))
    assert polls and len(waits) == 1


def test_a_lost_device_is_a_device_error(driver, monkeypatch):
    model = load_function(ops.softmax, [x := noise(2, 8)], driver)
    model.run([x])
    with monkeypatch.context() as patch:
        patch.setattr(
            driver.device.calls, "QueueSubmit", lambda *_: native.check(-4, "QueueSubmit")
        )
        with pytest.raises(ef.DeviceError, match="device was lost"):
            model.run([x])
    assert_matches(model.run([x])["y0"], *run_function(ops.softmax, [x], "reference"))


def test_a_failed_allocation_is_a_device_error(driver, monkeypatch):
    monkeypatch.setattr(driver.device.calls, "AllocateMemory", lambda *_: native.check(-2, "x"))
    with pytest.raises(ef.DeviceError, match=r"4,194,304 bytes.*out of memory"):
        driver.allocate(4 << 20)


def test_small_allocations_share_a_block_that_goes_with_the_last(driver, monkeypatch):
    gc.collect()
    made, freed = (
        count_calls(monkeypatch, driver.device.calls, x) for x in ("AllocateMemory", "FreeMemory")
    )
    memories = [driver.allocate(2000) for _ in range(5000)]
    assert 2 <= len(made) <= 3
    del memories
    assert len(freed) >= len(made)


def test_copies_longer_than_the_relay_go_in_pieces(driver, monkeypatch):
    monkeypatch.setattr(stream, "_RELAY", 1000)
    data, found = noise(12_345, dtype=np.uint8), np.zeros(12_340, np.uint8)

    def copy():
        memory = driver.allocate(data.nbytes + 3)
        memory.write(3, data)
        memory.read(8, found)

    thread = threading.Thread(target=copy)
    thread.start()
    thread.join()
    np.testing.assert_array_equal(found, data[5:])


def test_imported_pages_are_let_go_with_their_array(driver, monkeypatch):
    device = ef.Device(driver)
    require_import(device, "host")
    tensor = device.wrap(page_aligned(noise(64)))
    kept = tensor._open()[1].address.memory  # As a recording would.
    gc.collect()
    freed = count_calls(monkeypatch, driver.device.calls, "FreeMemory")
    del tensor
    assert len(freed) == 1 and kept.nbytes == 256


def test_a_long_grid_is_folded_into_two_axes(driver):
    folding = as_if(driver, longest_grid=16)
    for declared in (None, [("rows", 300)]):
        model = load_function(ops.softmax, [x := noise(700, 300)], folding, declared=declared)
        assert_matches(model.run([x])["y0"], *run_function(ops.softmax, [x], "reference"))


def test_float64_functions_go_to_the_next_backend(driver):
    def function(x):
        return ops.unary("exp", ops.matmul(x, x))

    x = noise(4, 4).astype(np.float64)
    with pytest.raises(ef.DeviceError, match="has no float64"):
        load_function(function, [x], driver).run([x])
    b = ef.Builder()
    given = b.input("x", x.shape, "float64")
    b.output("y", ef.ops.exp(ef.ops.matmul(given, given)))
    model = ef.load(b.graph(), ["vulkan", "cpu"])
    assert_matches(model.run([x])["y"], np.exp(x @ x), 1e-14)
    assert model.plan.kernels[-1].backend == "cpu"
    assert any("has no float64" in note for note in model.plan.notes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mlperf_kws_int8", BARE),
        ("ds_cnn_kws_int16x8", BARE),
        ("micro_speech_lstm_int8", BARE),
        ("mlperf_resnet8_int8", vars(NAMED["vulkan-adreno"])),
    ],
    ids=["int8", "int16", "lstm", "adreno"],
)
def test_quantized_models_are_exact_on_lesser_devices(driver, models, name, changes):
    data = (models / f"{name}.tflite").read_bytes()
    model = ef.load(data, ef.Device(as_if(driver, **changes)))
    feeds = {x.name: noise(*(n or 1 for n in x.shape), dtype=x.dtype) for x in model.inputs}
    assert_all_match(model.run(feeds), LiteRT(data).run(feeds, None), 0)
    source = "".join(kernel.source for kernel in model.plan.kernels)
    assert "8BitAccess" not in source and ("Int64" in source) == (changes is not BARE)


def test_causes_and_cures(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "hardware", list)
    assert "no GPU device node" in search.diagnose(tmp_path)
    (tmp_path / "mali0").touch()
    assert "mesa-vulkan-drivers" in search.diagnose(tmp_path)
    monkeypatch.setattr("os.access", lambda *_: False)
    assert "may not open" in search.diagnose(tmp_path)
    monkeypatch.setattr(search, "hardware", lambda: [SimpleNamespace(shortcoming="it is old")])
    assert "it is old. Update it" in search.diagnose(tmp_path)


def test_a_missing_loader_is_named(monkeypatch):
    monkeypatch.setattr("edgefuse.system.VULKAN_LOADER", "libnothing.so.1")
    with pytest.raises(ef.DeviceError, match=r"loader \(libnothing.so.1\) is not installed"):
        search.hardware.__wrapped__()
