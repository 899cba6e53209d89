"""How runs on `cpu` divide the cores. The kernels are Python functions that note who calls them."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgefuse.runtime.cpu import table, walker
from edgefuse.runtime.driver import Call

KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
TASKS, PATIENCE = 12, 60


@pytest.fixture(autouse=True)
def five_cores(monkeypatch):
    monkeypatch.setattr(walker, "usable_cpus", lambda: 5)
    own = walker.Walker()
    monkeypatch.setattr(table, "walker", lambda: own)


def run(*steps, threads=5):
    """Each step is a function of the task and the thread, and its number of tasks."""
    calls = [KERNEL(lambda _, task, thread, f=f: f(task, thread)) for f, _ in steps]
    kernels = [table.Kernel(ctypes.cast(call, ctypes.c_void_p).value, None) for call in calls]
    launches = [Call(n, (), (), (tasks,)) for n, (_, tasks) in enumerate(steps)]
    table.Table(kernels, launches, 0, threads).run([])


class Census:
    """Kernels whose tasks wait a little for company. A worker that falls asleep just as a kernel
    starts misses that one, so there are several."""

    def __init__(self, expected):
        self.threads, self.tasks, self._expected = set(), [], expected
        self._changed = threading.Condition()
        self.steps = [(self._note, TASKS)] * 20

    def _note(self, task, thread):
        with self._changed:
            self.threads.add(thread)
            self.tasks.append(task)
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(self.threads) >= self._expected, 0.1)

    def check(self):
        assert self.threads == set(range(self._expected))
        assert sorted(self.tasks) == sorted([*range(TASKS)] * len(self.steps))


def single(function):
    return lambda *_: function(), 1


def test_two_runs_divide_the_cores_and_the_last_gets_them_all():
    started, ended = threading.Event(), threading.Event()
    meet = single(threading.Barrier(2, timeout=PATIENCE).wait)
    first, second, alone = Census(3), Census(2), Census(5)

    def earlier():
        run(single(started.set), meet, *first.steps, meet)
        ended.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(earlier)
        started.wait(PATIENCE)
        run(meet, *second.steps, meet, single(lambda: ended.wait(PATIENCE)), *alone.steps)
        future.result()
    for census in (first, second, alone):
        census.check()


def test_a_run_never_has_more_threads_than_it_has_scratch_for():
    for threads in (5, 2, 7):
        census = Census(threads)
        run(*census.steps, threads=threads)
        census.check()
