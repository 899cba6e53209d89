"""The OpenCL and CUDA runtimes, through the interface that every driver has."""

import multiprocessing
import os
import weakref
from dataclasses import replace

import numpy as np
import onnx
import pyopencl as cl
import pytest

import edgefuse as ef
from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder
from edgefuse.printers.c import print_kernel
from edgefuse.program import Loop
from edgefuse.runtime.driver import Call, Port
from edgefuse.runtime.memory import Address
from edgefuse.runtime.opencl import OpenCLDriver
from edgefuse.runtime.opencl.search import diagnose
from tests.api.devices import count_calls
from tests.backends import assert_matches
from tests.gpus import GPU_BACKENDS, driver_of, kernel_of, load_kernel
from tests.graphs import load_function, noise

pytestmark = pytest.mark.every_backend


@pytest.fixture(params=GPU_BACKENDS)
def driver(request):
    return driver_of(request.param)


def adder():
    """`y[0] = x[0] + amount`"""
    builder, amount = Builder(), E.var("amount")
    x, y = ir.Buffer("x", I32), ir.Buffer("y", I32, writable=True)
    builder.store(y, 0, ir.load(x, 0) + amount.cast(I32))
    return kernel_of(builder, (x, y), symbols=(amount,))


def add(source, destination, amount):
    return Call(0, (source, destination), (amount,), (1,))


def number(value=0):
    return np.array(value, np.int32)


PORTS = (Port(0, 4, False), Port(1, 4, True))


@pytest.mark.parametrize(
    ("count", "conditional", "left"),
    [(3, False, 6), (1500, False, -1491), (None, True, 0), (4, True, 5), (50, True, 0)],
)
def test_cycles(driver, count, conditional, left):
    arena = driver.allocate(64)
    a, b = Address(arena, 16), Address(arena, 32)
    cycle = Loop((add(a, b, 2), add(b, a, -3)), count, a if conditional else None)
    calls = [add(PORTS[0], a, 0), cycle, add(a, PORTS[1], 0)]
    replay, result = driver.record(load_kernel(driver, adder()), calls, PORTS, 1), number()
    replay.run([number(9), result])
    assert result == left
    seconds = replay.profile([number(9), result := number()])
    assert result == left
    assert len(seconds) == 4
    assert min(seconds) > 0


def test_ports_move_between_host_and_device(driver):
    replay = driver.record(load_kernel(driver, adder()), [add(*PORTS, 1)], PORTS, 1)
    memory, result = driver.upload(np.arange(16, dtype=np.int32)), number()
    for source, expected in [(number(40), 41), (Address(memory, 16), 5), (number(7), 8)]:
        replay.run([source, result])
        assert result == expected
        replay.run([source, Address(memory, 48)])
        memory.read(48, stored := number())
        assert stored == expected


def watch_binding(driver, monkeypatch, watcher):
    """Has `watcher` told the number of each call whose arguments are about to be set."""
    kind = type(driver.launches([]))
    bind = kind.bind

    def watched(launches, number, *arguments):
        watcher(number)
        bind(launches, number, *arguments)

    monkeypatch.setattr(kind, "bind", watched)


def test_ports_that_alternate_are_bound_once(driver, monkeypatch):
    bound, middle = [], Address(driver.allocate(16))
    watch_binding(driver, monkeypatch, bound.append)
    calls = [add(PORTS[0], middle, 1), add(middle, PORTS[1], 2)]
    replay, result = driver.record(load_kernel(driver, adder()), calls, PORTS, 1), number()
    sources = [Address(driver.upload(number(10 * n))) for n in range(3)]
    for n in (0, 1, 0, 1, 1, 0, 2, 0, 2):
        replay.run([sources[n], result])
        assert result == 10 * n + 3
    assert bound == [0, 1, 0, 1, 0]


def test_a_growing_length_seldom_changes_a_launch(driver, monkeypatch):
    def weighted(x):
        return x * ops.reduce("max", ops.softmax(x) - ops.reduce("min", x, [1]), [0])

    x, bound, changing = noise(4, 600), [], 0
    model = load_function(weighted, [x], driver.backend, declared=[(4, "length")])
    reference = load_function(weighted, [x], "reference", declared=[(4, "length")])
    watch_binding(driver, monkeypatch, bound.append)
    for length in range(400, 600):
        feeds = [x[:, :length].copy()]
        result = model.run(feeds)["y0"]
        changing += bool(bound)
        bound.clear()
        if length % 40 == 0:
            assert_matches(result, reference.run(feeds)["y0"], 1e-5)
    assert model.plan.arena_bytes > x.nbytes * 0.99
    assert 1 <= changing <= 8


def test_a_replay_keeps_no_ports_memory(driver):
    replay = driver.record(load_kernel(driver, adder()), [add(*PORTS, 1)], PORTS, 1)
    for n in range(5):
        memory = driver.upload(number(n))
        replay.run([Address(memory), result := number()])
        assert result == n + 1
        memory = weakref.ref(memory)
        assert memory() is None


def test_an_interrupt_leaves_no_call_half_bound(driver, monkeypatch):
    def interrupt(number):
        if number == 1:
            raise KeyboardInterrupt

    ports = (*PORTS, Port(2, 4, True))
    calls = [add(ports[0], ports[1], 1), add(ports[0], ports[2], 2)]
    replay, results = (
        driver.record(load_kernel(driver, adder()), calls, ports, 1),
        [number(), number()],
    )
    sources = [Address(driver.upload(number(10 * n))) for n in range(3)]
    for source in sources[:2]:
        replay.run([source, *results])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watch_binding(driver, patch, interrupt)
        replay.run([sources[2], *results])
    for n in (0, 2):
        replay.run([sources[n], *results])
        assert results == [10 * n + 1, 10 * n + 2]


def test_failures_are_device_errors(driver):
    code = print_kernel(adder(), driver.target)
    if driver.backend != "vulkan":  # Its drivers need not check what they are given.
        with pytest.raises(ef.DeviceError, match="no_such_name"):
            driver.compile((replace(code, source=code.source.replace("x[0]", "no_such_name")),))
    with pytest.raises(ef.DeviceError):
        driver.allocate(1 << 50)
    assert driver.allocate(16).nbytes == 16


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_spawn(driver):
    def child():
        try:
            driver.allocate(16)
        except ef.DeviceError as error:
            os._exit(7 if "spawn" in str(error) else 1)

    driver.allocate(16)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 7


def test_the_callers_queue_is_used():
    queue = cl.CommandQueue(cl.Context([driver_of("opencl").device]))
    memory, result = OpenCLDriver(queue).upload(number(5)), number()
    cl.enqueue_copy(queue, result, memory.buffer)
    assert result == 5


@pytest.mark.parametrize(
    ("platforms", "node", "advice"),
    [
        ([], None, "/etc/OpenCL/vendors"),
        (["rusticl"], None, "RUSTICL_ENABLE"),
        (["ARM Platform"], None, "found no hardware"),
        (["ARM Platform"], "mali0", "mali0. Join the group"),
    ],
)
def test_why_there_is_no_opencl_device(tmp_path, monkeypatch, platforms, node, advice):
    monkeypatch.delenv("RUSTICL_ENABLE", raising=False)
    if node:
        (tmp_path / node).touch()
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert advice in diagnose(platforms, tmp_path)


def test_small_and_large_ports_cross_through_pinned_memory(driver, monkeypatch):
    monkeypatch.setattr(driver, "shares_host_memory", False, raising=False)
    counts = [1, 0, 300_000, 5, 3, 40_000, 1]
    arrays = [np.arange(count, dtype=np.int32) + 10 * n for n, count in enumerate(counts)]
    ports = [Port(n, array.nbytes, n > 3) for n, array in enumerate(arrays)]
    calls = [add(ports[0], ports[4], 1), add(ports[2], ports[5], 2), add(ports[3], ports[6], 3)]
    driver.record(load_kernel(driver, adder()), calls, ports, 1).run(arrays)
    assert [array[0] for array in arrays[4:]] == [1, 22, 33]


def test_a_cache_gets_no_memory_for_copies_from_the_host(driver, monkeypatch, tmp_path):
    text = """<ir_version: 9, opset_import: ["" : 19]>
    cache (float[n, 512] x, float[m, 512] past) => (float[1, 512] y, float[k, 512] present) {
        present = Concat<axis = 0>(past, x)
        first = Constant<value_ints = [0]>()
        y = ReduceMax(present, first)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "cache.onnx")
    model = ef.load(tmp_path / "cache.onnx", driver.backend, state={"past": "present"})
    x = noise(64, 512)
    model.run([x[:2]])
    staged = count_calls(monkeypatch, driver, "staging")
    for n in range(2, 64, 2):
        np.testing.assert_array_equal(model.run([x[n : n + 2]])["y"][0], x[: n + 2].max(0))
    assert not staged
