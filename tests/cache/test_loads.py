"""Whole models through the cache: whatever has happened to it, the answers are right."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import edgefuse as ef
from edgefuse.cache import keys
from edgefuse.compiler import pipeline
from edgefuse.source.origin import Origin
from tests.api.devices import altered, count_calls
from tests.api.files import WIDTH, file_of, perceptron, perceptron_bytes
from tests.backends import assert_matches
from tests.graphs import noise

X = noise(4, WIDTH)
FILE, FUNCTION = perceptron_bytes(4)


@pytest.fixture
def compiles(monkeypatch):
    return count_calls(monkeypatch, pipeline, "compile_graph")


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_second_load_parses_and_compiles_nothing(kernel_backend, tmp_path, compiles, monkeypatch):
    source, function = perceptron_bytes()
    plans = []
    for lengths in ((4, 9), (4, 21)):
        model = ef.load(source, kernel_backend, cache=tmp_path)
        for rows in lengths:
            x = noise(rows, WIDTH)
            assert_matches(model.run([x])["y"], function(x))
        model.run([X])
        plans.append((model.inputs, model.plan))
        monkeypatch.setattr(Origin, "open", None)
    assert len(compiles) == 1 and plans[0] == plans[1]
    assert {path.parent.name for path in entries(tmp_path)} == {"code", "programs", "weights"}


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_at_the_same_path(tmp_path, external):
    path = tmp_path / "model.onnx"
    for seed in (0, 1, 0):
        model, function = perceptron(4, seed)
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=external, location="data")
        for each in tmp_path.iterdir():
            os.utime(each, (0, 0))
        assert_matches(ef.load(path, "cpu", cache=tmp_path / "cache").run([X])["y"], function(X))
    if external:
        (tmp_path / "data").unlink()
        with pytest.raises(ef.ModelError, match="missing"):
            ef.load(path, "cpu", cache=tmp_path / "cache")


def test_keys_cover_the_options_the_device_and_the_build(tmp_path, compiles, monkeypatch):
    cpu = ef.device("cpu")
    changes = [
        {}, {"fast_math": True}, {"fuse": False}, {"precision": "fp16"}, {"outputs": ["hidden"]},
        {"backend": altered(cpu, version="next")}, {"backend": altered(cpu, features="")},
    ]  # fmt: skip
    generated = count_calls(monkeypatch, changes[5]["backend"]._driver, "prepare")
    for change in changes * 2:
        ef.load(FILE, **{"backend": cpu, "cache": tmp_path, **change})
    assert len(compiles) == len(changes) and len(generated) == 2  # Each layer's kernel.
    monkeypatch.setattr(keys, "build", lambda: "another")
    ef.load(FILE, cpu, cache=tmp_path)
    assert len(compiles) == len(changes) + 1


def test_each_damaged_or_missing_entry_is_rebuilt(tmp_path, compiles):
    ef.load(FILE, "cpu", cache=tmp_path)
    written = entries(tmp_path)
    for path in written:
        for damage in (lambda p: p.write_bytes(p.read_bytes()[:70]), lambda p: p.unlink()):
            damage(path)
            assert_matches(ef.load(FILE, "cpu", cache=tmp_path).run([X])["y"], FUNCTION(X))
            before = len(compiles)
            ef.load(FILE, "cpu", cache=tmp_path)
            assert len(compiles) == before and entries(tmp_path) == written


def test_a_cache_that_cannot_be_written(tmp_path, compiles, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    ef.load(FILE, "cpu", cache=tmp_path)
    for name in ("utime", "mkdir", "replace", "unlink"):  # Permissions would not stop root.
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(type(tmp_path), "mkdir", refuse)
    assert_matches(ef.load(FILE, "cpu", cache=tmp_path).run([X])["y"], FUNCTION(X))
    assert len(compiles) == 1
    other, function = perceptron_bytes(4, 1)
    model = ef.load(other, "cpu", cache=tmp_path)
    assert_matches(model.run([X])["y"], function(X))
    assert "Read-only file system" in model.plan.notes[-1]


def test_the_folder_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFUSE_CACHE", str(tmp_path))
    ef.load(FILE, "cpu", cache=False)
    assert not entries(tmp_path)
    ef.load(FILE, "cpu")
    assert entries(tmp_path)


def test_host_steps_and_sizes_from_data(tmp_path, compiles):
    nodes = [
        helper.make_node("Relu", ["x"], ["positive"]),
        helper.make_node("NonZero", ["positive"], ["places"]),
        helper.make_node("Cast", ["places"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    source, counts = file_of(nodes, {"x": [6]}, {"y": [1, None]}).SerializeToString(), []
    for starts in ((-2, -1, 0, -9), (-2, 1, -9, -3)):
        model = ef.load(source, "cpu", cache=tmp_path)
        for start in starts:
            x = np.arange(start, start + 6, dtype=np.float32)
            assert_matches(model.run([x])["y"], np.array(np.nonzero(x > 0), np.float32))
        counts.append(len(compiles))
    assert counts[0] == counts[1]


def test_custom_operators_are_never_taken_from_the_cache(tmp_path):
    node = helper.make_node("Scale", ["x"], ["y"], domain="acme")
    source = file_of([node], {"x": X.shape}, {"y": X.shape}).SerializeToString()
    for gain in (2.0, 3.0):
        custom_ops = {"acme.Scale": lambda x, gain=gain: x * gain}
        model = ef.load(source, "cpu", cache=tmp_path, custom_ops=custom_ops)
        assert_matches(model.run([X])["y"], X * gain)


PROCESS = """
import os, sys, numpy as np, edgefuse as ef
from edgefuse.cache import keys
keys.build = lambda: "fixed"
if sys.argv[2] == "killed":
    os.replace = lambda *_: os.kill(os.getpid(), 9)
if sys.argv[2] == "c":
    import llvmlite.binding
    del llvmlite.binding.create_pass_builder
model = ef.load(sys.argv[1], "cpu", cache=sys.argv[1] + ".cache")
np.save(sys.argv[1] + sys.argv[2], model.run([np.ones((4, 32), "float32")])["y"])
unneeded = ("google.protobuf", "pyopencl", "edgefuse.graph", "edgefuse.compiler.plan")
print(*(name for name in unneeded if name in sys.modules))
"""


def test_processes_that_are_killed_that_race_and_that_follow(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(FILE)

    def start(name):
        command = [sys.executable, "-c", PROCESS, path, name]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    with start("killed") as killed:
        assert killed.wait() == -9
    for process in [start("a"), start("b")]:
        process.communicate()
    with start("c") as cached:
        assert (cached.stdout.read().strip(), cached.wait()) == ("", 0)
    for name in "abc":
        assert_matches(np.load(f"{path}{name}.npy"), FUNCTION(np.ones_like(X)))
