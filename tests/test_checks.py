"""The checks themselves can fail: each one is shown answers that are wrong in each way."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import peers
from benchmarks.shapes import bench
from conformance import onnx_models, onnx_nodes
from edgefuse.cli.compare import difference
from tests.backends import assert_matches

RIGHT = np.array([[1, -2, 3, 0]], np.float32)
WRONG = {
    "all NaN": RIGHT * np.nan,
    "one NaN": np.where(RIGHT == 0, np.nan, RIGHT),
    "an infinity": np.where(RIGHT == 3, np.inf, RIGHT),
    "too far": RIGHT + 0.01,
    "a shape that broadcasts": RIGHT[0],
    "nothing": RIGHT[:0],
}


def raises_nothing(check):
    def passes(actual, expected):
        try:
            check(actual, expected)
        except AssertionError:
            return False
        return True

    return passes


def node_test(actual, expected):
    graph = SimpleNamespace(node=[])
    case = SimpleNamespace(model=SimpleNamespace(graph=graph), rtol=1e-3, atol=1e-7)
    onnx_nodes._compare(case, actual, expected, last_bits=True)


# An error must not hide behind a right answer that comes before or after it.
CHECKS = {
    "benchmarks": lambda a, b: not peers.error([b, a, b], [b] * 3) > 1e-4,
    "changing shapes": lambda a, b: not bench.error([[b, a, b]], [[b] * 3]) > 1e-4,
    "whole models": lambda a, b: not onnx_models.error(a, b) > 1e-4,
    "node tests": raises_nothing(node_test),
    "compare": lambda a, b: difference(a, b, 1e-4, 0)["agree"],
    "tests": raises_nothing(assert_matches),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("mistake", WRONG)
def test_a_wrong_answer_fails(check, mistake):
    assert CHECKS[check](RIGHT, RIGHT)
    assert not CHECKS[check](WRONG[mistake], RIGHT)


@pytest.mark.parametrize("check", CHECKS)
def test_an_expected_infinity_does_not_excuse_the_rest(check):
    expected = WRONG["an infinity"]
    assert CHECKS[check](expected, expected)
    assert not CHECKS[check](expected + 1, expected)


@pytest.mark.parametrize("check", CHECKS)
def test_an_integer_one_step_off_fails(check):
    assert not CHECKS[check](np.array([254], np.uint8), np.array([255], np.uint8))


@pytest.mark.parametrize(("everything", "cases"), [("", 1), ("1", 3)])
def test_a_gpu_gets_every_case_when_asked(monkeypatch, everything, cases):
    script = """
from tests.importers.tflite.cases import random_input, thin_out
from tests.importers.tflite.variations import Cases
graph = Cases()
for length in (1, 2, 3):
    graph.case("ABS", [random_input(graph, [length])], "float32")
thin_out(graph, "cuda")
print(len(graph.graph.outputs))
"""
    monkeypatch.setenv("EDGEFUSE_TEST_BACKENDS", "cuda")
    monkeypatch.setenv("EDGEFUSE_TEST_EVERYTHING", everything)
    root = Path(__file__).parents[1]
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=root)) == cases
