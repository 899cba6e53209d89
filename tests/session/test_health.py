"""The test of a driver, on drivers that are made to fail it."""

import json
import warnings

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import cli
from edgefuse.cache import open_store
from edgefuse.program import Workload
from edgefuse.runtime import discovery
from edgefuse.session import devices, health
from tests.api.devices import altered
from tests.backends import require

WRONG = """
from edgefuse.printers.c_dialects import OpenCL
OpenCL.chooser = lambda self, dtype: self.define(
    "float", "second", "bool c, float a, float b", "return b;"
)
"""
CRASHING = """
import os
from edgefuse.selftest import layers
layers.SHORT.clear()
layers.ALL = {"first": layers.Layer(lambda x: os.abort(), (3,)), "second": layers.ALL["softmax"]}
"""
HANGING = """
import time
from edgefuse.selftest import __main__ as child
child._say(running=["softmax"], total=1)
time.sleep(600)
"""


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(health, "_faults", {})
    return ef.device(require("opencl"))


def before_the_check(monkeypatch, code):
    code += "import runpy; runpy.run_module('edgefuse.selftest', run_name='__main__')"
    monkeypatch.setattr(health, "_ARGUMENTS", ("-c", code))


def doubling():
    b = ef.Builder()
    b.output("y", b.input("x", (4,)) * 2)
    return b.graph()


def test_a_sound_driver_is_checked_once(device, tmp_path, monkeypatch):
    outcomes = health.check(device._driver, open_store(tmp_path), is_short=True)
    assert [outcome.verdict for outcome in outcomes] == ["ok"] * 4
    health._faults.clear()
    monkeypatch.setattr(health.subprocess, "Popen", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ef.load(doubling(), device, cache=tmp_path)


def test_a_faulty_driver_is_passed_over_or_warned_of(device, tmp_path, monkeypatch):
    before_the_check(monkeypatch, WRONG)
    with pytest.warns(RuntimeWarning, match="gave wrong .*devices --check"):
        model = ef.load(doubling(), device, cache=tmp_path)
    assert model.run([np.ones(4, np.float32)])["y"].tolist() == [2] * 4
    assert any("known answers" in note for note in model.plan.notes)

    health._faults.clear()
    monkeypatch.setattr(health.subprocess, "Popen", None)
    gpu, real = altered(device, kind="gpu", compute_units=10_000)._driver, discovery.drivers
    monkeypatch.setattr(discovery, "may_have_gpu", lambda: True)
    monkeypatch.setattr(discovery, "drivers", lambda name: real(name) if name == "cpu" else [gpu])

    def chosen(store):
        return devices.fastest(1, lambda: Workload(10**12, 0, 1), store)

    assert chosen(None).drivers[0] is gpu
    assert [driver.backend for driver in chosen(open_store(tmp_path)).drivers] == ["cpu"]
    assert "known answers" in chosen(open_store(tmp_path)).notes[0]


def test_the_report_goes_on_after_a_crash(device, tmp_path, monkeypatch, capsys):
    before_the_check(monkeypatch, CRASHING)
    monkeypatch.setenv("EDGEFUSE_CACHE", str(tmp_path))
    monkeypatch.setattr(ef, "devices", lambda: [device])
    assert cli.main(["devices", "--check", "--json"]) == 1
    (entry,) = json.loads(capsys.readouterr().out)["devices"]
    found = [(check["name"], check["verdict"], check["detail"]) for check in entry["checks"]]
    assert found == [("first", "crashed", "SIGABRT"), ("second", "ok", "")]


def test_a_hang_is_a_fault(device, monkeypatch):
    before_the_check(monkeypatch, HANGING)
    real = health.progress.report

    def lose_patience(*args):
        monkeypatch.setattr(health, "_PATIENCE", 0.1)
        real(*args)

    monkeypatch.setattr(health.progress, "report", lose_patience)
    (outcome,) = health.check(device._driver, None, is_short=True)
    assert (outcome.verdict, outcome.is_fault) == ("hung", True)


def test_a_check_that_cannot_run_blames_no_driver(device, tmp_path, monkeypatch):
    before_the_check(monkeypatch, "raise SystemExit('no room')\n")
    store = open_store(tmp_path)
    assert health.check(device._driver, store) == [health.Outcome("starting", "not run", "no room")]
    assert health.fault_of(device._driver, store) == ""
