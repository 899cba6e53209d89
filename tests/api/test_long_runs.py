"""Resizes, threads, processes and leaks."""

import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.api.inspection import variables_of
from tests.api.files import WIDTH, perceptron_bytes
from tests.api.test_mixed import X as STEP
from tests.api.test_mixed import running_sum
from tests.backends import assert_matches
from tests.graphs import load_function, noise

DYNAMIC, FUNCTION = perceptron_bytes()
STATIC = perceptron_bytes(4)[0]
X = noise(4, WIDTH)


def test_a_resize_leaves_nothing_stale(backend):
    model, larger = ef.load(DYNAMIC, backend), noise(50, WIDTH)
    first = model.run([X])["y"]
    assert_matches(model.run([larger])["y"], FUNCTION(larger))
    np.testing.assert_array_equal(model.run([X])["y"], first)
    assert_matches(first, FUNCTION(X))


@pytest.mark.parametrize("shared", [True, False])
def test_threads_give_the_serial_answers(backend, shared):
    one, barrier = ef.load(DYNAMIC, backend), threading.Barrier(8)

    def work(n):
        barrier.wait()
        model = one if shared else ef.load(STATIC, backend)
        for step in range(10):
            x = noise(4 + 46 * (shared and (n + step) % 2), WIDTH, seed=n)
            assert_matches(model.run([x])["y"], FUNCTION(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


FIRST_CALLERS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import edgefuse as ef

def first_call(_):
    start.wait()
    device = ef.device(sys.argv[1])
    return device, device._sharing

start = threading.Barrier(4)
print(len(set(ThreadPoolExecutor(4).map(first_call, range(4)))))
"""


def test_threads_that_open_a_backend_together_get_one_device(kernel_backend):
    command = [sys.executable, "-c", FIRST_CALLERS, kernel_backend]
    assert subprocess.check_output(command, text=True).strip() == "1"


def test_stateful_runs_take_turns(backend):
    feeds = [np.ones_like(STEP), np.array([0], np.int32)]
    model = load_function(running_sum, feeds, backend)
    with ThreadPoolExecutor(8) as pool:
        totals = list(pool.map(lambda _: model.run(feeds)["y0"][0, 0], range(200)))
    assert sorted(totals) == list(range(1, 201))


def test_arenas_are_made_as_needed_and_no_more_than_the_bound(monkeypatch):
    monkeypatch.setattr("edgefuse.session.session.usable_cpus", lambda: 3)
    inside, most, together = [], [], threading.Barrier(3)

    def meet(x):
        if threading.current_thread() is not threading.main_thread():
            inside.append(None)
            most.append(len(inside))
            if len(most) <= 3:
                together.wait(60)
            inside.pop()
        return x

    b = ef.Builder()
    b.output("y", ef.host_op(meet)(b.input("x", X.shape) + 1))
    model = ef.load(b.graph(), "cpu")
    model.run([X])
    assert [bool(each.by_driver) for each in model._session.pool.members] == [True, False, False]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: model.run([X]), range(40)))
    assert max(most) == 3


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_an_interrupt_at_any_moment_leaves_the_model_usable():
    feeds = [np.ones_like(STEP), np.array([0], np.int32)]
    model = load_function(running_sum, feeds, "cpu")
    model.run(feeds)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for n in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, (100 + n) * 1e-6)
                for _ in range(1_000_000):
                    model.run(feeds)
            assert not any(x.lock.locked() for x in (model._state, *model._session.pool.members))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert len(np.unique(variables_of(model)["total"])) == 1


def resources():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), pages * 4096


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux's /proc")
def test_loads_and_runs_leak_nothing(tmp_path):
    """The file is large enough to be mapped, and so are its cached weights."""
    path, x = tmp_path / "model.onnx", noise(1, 384)
    path.write_bytes(perceptron_bytes(1, width=384)[0])

    def churn(loads, runs):
        for _ in range(loads):
            ef.load(path, "cpu", threads=2).run([x])
        model = ef.load(path, "cpu", threads=2)
        for _ in range(runs):
            model.run([x])

    churn(10, 10)
    files, threads, memory = resources()
    churn(200, 10_000)
    after = resources()
    assert after[0] <= files and after[1] <= threads
    assert after[2] - memory < 8 << 20


def test_many_lengths_leave_memory_flat():
    model, x = ef.load(DYNAMIC, "cpu", threads=1), noise(700, WIDTH)
    for rows in (700, 699):
        model.run([x[:rows]])
    tracemalloc.start()
    try:
        held = []
        for lengths in (range(100, 200), range(200, 700)):
            for rows in lengths:
                model.run([x[:rows]])
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 50_000


def test_a_pickle_carries_the_file_the_options_and_the_state(tmp_path, models):
    path = tmp_path / "lstm.tflite"
    path.write_bytes((models / "mnist_lstm_f32.tflite").read_bytes())
    model, x = ef.load(path, ef.device("cpu"), threads=1), np.abs(noise(1, 28, 28))
    model.run([x])
    path.unlink()
    again = pickle.loads(pickle.dumps(model))
    assert variables_of(model)
    np.testing.assert_equal(variables_of(again), variables_of(model))
    np.testing.assert_equal(again.run([x]), model.run([x]))


def test_a_spawned_process_runs_a_model(kernel_backend):
    model = ef.load(STATIC, kernel_backend)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_matches(pool.apply_async(model.run, ([X],)).get(300)["y"], FUNCTION(X))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_runs_cpu_and_refuses_a_gpu(kernel_backend):
    x = noise(4096, WIDTH)
    model = ef.load(DYNAMIC, kernel_backend, threads=2)
    model.run([x])
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def work():
        try:
            theirs.send(model.run([x])["y"])
        except ef.DeviceError as error:
            theirs.send(str(error))

    # As if other threads were in the middle of runs.
    child = context.Process(target=work, daemon=True)
    with ExitStack() as turns:
        for workspaces in model._session.pool.members:
            turns.enter_context(workspaces.lock)
        child.start()
    assert ours.poll(120)
    answer = ours.recv()
    child.join()
    if kernel_backend == "cpu":
        assert_matches(answer, FUNCTION(x))
    else:
        assert "spawn" in answer
