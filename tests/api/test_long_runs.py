"""Resizes, threads, processes and leaks."""

import gc
import multiprocessing
import os
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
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
    assert len(one._engine.pool.idle) <= one._engine.pool._limit <= 8


def test_stateful_runs_take_turns(backend):
    feeds = [np.ones_like(STEP), np.array([0], np.int32)]
    model = load_function(running_sum, feeds, backend)
    with ThreadPoolExecutor(8) as pool:
        totals = list(pool.map(lambda _: model.run(feeds)["y0"][0, 0], range(200)))
    assert sorted(totals) == list(range(1, 201))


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
    pool = model._engine.pool
    lent = [pool.borrow() for _ in range(pool._limit)]
    child = context.Process(target=work, daemon=True)
    child.start()
    for workspaces in lent:
        pool.give_back(workspaces)
    assert ours.poll(120)
    answer = ours.recv()
    child.join()
    if kernel_backend == "cpu":
        assert_matches(answer, FUNCTION(x))
    else:
        assert "spawn" in answer
