"""One program for every size: what a new shape costs, and what it may not change."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import operators as ops
from edgefuse import progress
from edgefuse.dtypes import F32
from edgefuse.templates import context
from tests.api.devices import DEVICES, altered, count_calls, make_device
from tests.api.files import WIDTH, perceptron_bytes
from tests.backends import assert_matches
from tests.graphs import load_function, noise
from tests.memory.peaks import in_arena
from tests.memory.test_planner import assert_apart

DYNAMIC, FUNCTION = perceptron_bytes()


@pytest.fixture(params=DEVICES)
def device(request):
    return make_device(request.param)


def refuse(*report):
    raise AssertionError(f"a run reported {report}")


def test_smaller_shapes_allocate_and_rebuild_nothing(device, monkeypatch):
    model = ef.load(DYNAMIC, device)
    for rows in (3000, 2999, 1, 2, 0, 0):  # Both sets of launches, with each choice of kernels.
        model.run([noise(rows, WIDTH)])
    names = [n for n in ("allocate", "staging", "record", "launches") if hasattr(device._driver, n)]
    work = [count_calls(monkeypatch, device._driver, name) for name in names]
    with progress.watching(refuse):
        for rows in (7, 1, 0, 2000, 33, 1024, 3000, 7):
            x = noise(rows, WIDTH)
            assert_matches(model.run([x])["y"], FUNCTION(x))
    assert not any(work)


def uneven(a, b):
    """Which of its tensors is the largest depends on the sizes."""
    p, q = ops.scan("add", a, 0), ops.scan("add", b, 0)
    r, s = ops.scan("max", p, 0), ops.scan("max", ops.concat([q, p], 0), 0)
    return ops.scan("min", ops.concat([s, r, q], 0), 0)


@pytest.mark.parametrize("cap", [1 << 40, 1 << 16])
def test_the_arena_is_placed_anew_for_each_size(device, cap):
    driver = altered(device, max_allocation=min(cap, device.target.max_allocation))._driver
    model = load_function(uneven, [noise(1)] * 2, driver, general=True)
    for m, n in ((5, 7000), (7000, 3), (0, 9), (4000, 4000), (1, 0)):
        a, b = np.abs(noise(m)), np.abs(noise(n, seed=1))
        p, q = np.cumsum(a, dtype=np.float32), np.cumsum(b, dtype=np.float32)
        parts = [np.maximum.accumulate(x) for x in (np.concatenate([q, p]), p)]
        expected = np.minimum.accumulate(np.concatenate([*parts, q]))
        assert_matches(model.run([a, b])["y0"], expected)
        plan, tensors = model.plan, [t for t in in_arena(model.plan) if t.nbytes]
        assert_apart(*([getattr(t, k) for t in tensors] for k in ("lifetime", "nbytes", "offset")))
        # On a GPU, each of the tensors that are alive together takes whole steps of 4 KiB.
        padding = 4 * 4096 if driver.target.has_work_groups else 256
        assert plan.arena_bytes <= 1.5 * plan.peak_live_bytes + padding


def test_a_size_from_data_that_no_memory_holds_is_refused(device):
    def square(side):
        (n,) = ops.sizes_of(side)
        return ops.scan("add", ops.full((n, n, n), 1, F32), 2)

    model = load_function(square, [np.int64([2])], device._driver)
    assert model.run([np.int64([2])])["y0"].sum() == 12
    for side in (2**31 - 1, 2**21, 2**62):
        with pytest.raises(ef.Error):
            model.run([np.int64([side])])
    assert model.run([np.int64([3])])["y0"].sum() == 54


def test_tensors_too_large_for_32_bit_indices_get_wide_kernels(device, monkeypatch):
    if not device.target.has_work_groups:
        pytest.skip("a processor's indices are always wide")
    monkeypatch.setattr(context, "_HUGE", 1 << 16)
    model = ef.load(DYNAMIC, device, cache=False)
    for rows, wide in ((4, False), (600, True), (900, True), (4, False)):
        x = noise(rows, WIDTH)
        assert_matches(model.run([x])["y"], FUNCTION(x))
        assert {code.wide for code in model._latest[0].module.codes(0)} == {wide}
    assert len(model._session._modules) == 1 and "compiled the model again" in model.plan.notes[-1]


def test_a_load_reports_its_progress_and_shows_it_on_a_terminal(monkeypatch, capsys):
    reports = []
    with progress.watching(lambda *report: reports.append(report)):
        ef.load(DYNAMIC, "cpu", cache=False)
    assert reports == [("tracing", 0, 1), ("compiling", 0, 2), ("compiling", 1, 2)]
    ef.load(DYNAMIC, "cpu", cache=False)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    ef.load(DYNAMIC, "cpu", cache=False)
    out, err = capsys.readouterr()
    assert not out and "edgefuse: compiling" in err
