"""What goes through `edgefuse.system`, on whichever system runs the tests."""

import os
import subprocess
import sys

import pytest

import edgefuse as ef
from edgefuse.native import jit
from tests.api.devices import count_calls
from tests.backends import assert_matches
from tests.importers.onnx.builder import Graph, normal, session


def test_two_threads_the_cache_and_a_file_that_is_removed(edgefuse, monkeypatch):
    """The file is large enough to be mapped, and its name is not ASCII."""
    g = Graph()
    source = g.file(g.Tan(g.MatMul(g.input(normal(300, 600) / 99), normal(600, 600))))
    with open("modèle.onnx", "wb") as file:
        file.write(source)
    assert "Ran on cpu" in edgefuse("run", "modèle.onnx", "-b", "cpu", "--threads", "2").err
    built = count_calls(monkeypatch, jit, "prepare")
    model = ef.load("modèle.onnx", "cpu", threads=2)
    os.remove("modèle.onnx")
    assert not built
    assert_matches(*model.run(g.feeds).values(), *session(source).run(None, g.feeds))


def test_exec_gives_the_status_of_its_command():
    script = "import onnxruntime as o, sys; sys.exit(7 * ('edgefuse' in o.__file__))"
    command = [sys.executable, "-m", "edgefuse", "exec", "--"]
    assert subprocess.run([*command, sys.executable, "-c", script]).returncode == 7
    assert subprocess.run([*command, "no-such-program"], capture_output=True).returncode == 127


def test_a_template_runs_in_a_process_with_limits():
    pytest.importorskip("jinja2")
    from edgefuse.cli.language.chat import render

    assert render("{{ messages[0].content }}\n!", {}, "né", None) == "né\n!"
