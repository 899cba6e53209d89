import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzzing.seeds import FORMATS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer's caps need Linux")


def fuzz(*arguments, preamble=""):
    script = f"from tests.fuzzing import campaign, trial\n{preamble}\nexit(campaign.main())"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def test_a_short_run_finds_nothing():
    result = fuzz("--cases", "2000")
    assert result.returncode == 0, result.stdout + result.stderr
    for kind in FORMATS:
        for outcome in ("reference +refused at load", "reference +ran", "cpu +ran"):
            assert re.search(f"{kind} +{outcome}", result.stdout), result.stdout


def test_each_kind_of_fault_is_reported():
    preamble = """
import os
def faulty(rng, data, backend):
    if data[4:8] == b"TFL3":
        os.abort()
    if data[4:8] == b"CIR0":
        return bytearray(2 * trial.MEMORY_BYTES)
    while data[4:8] == b"TOSA":
        pass
    return {}[0]
trial._load_and_run, trial.CPU_SECONDS = faulty, 1
campaign.mutate = lambda rng, kind, seed: seed
"""
    result = fuzz("--cases", "4", preamble=preamble)
    assert result.returncode == 1
    for fault in ("crash: SIGABRT", "MemoryError", "hang", "KeyError"):
        assert fault in result.stdout, result.stdout + result.stderr


def test_a_bug_in_an_importer_is_no_clean_refusal():
    preamble = """
from edgefuse.importers.onnx import tracer
tracer.Tracer._attributes = lambda self, node, scope: node.misspelt
campaign.mutate = lambda rng, kind, seed: seed
"""
    result = fuzz("--cases", "4", preamble=preamble)
    assert result.returncode == 1
    assert "AttributeError in importers/onnx/tracer.py" in result.stdout, result.stdout
