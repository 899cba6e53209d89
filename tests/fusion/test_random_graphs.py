"""Fused, unfused and reference results agree on random graphs, with no stray access."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends import BACKENDS, require
from tests.random_graphs import Recipe, check

ROOT = Path(__file__).parents[2]
# GPU drivers take seconds to build what LLVM builds in a tenth of one.
CASES = [
    (name, seed)
    for name in BACKENDS
    if name != "reference"
    for seed in (range(30) if name == "cpu" else range(1, 4))
]


def python(*arguments, under=()):
    command = [*under, sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize(("name", "seed"), CASES)
def test_agrees_with_the_reference(name, seed, fuse):
    check(Recipe.of(seed), require(name), fuse=fuse)


def test_cpu_kernels_touch_no_guard_page():
    result = python("-m", "tests.random_graphs", "100", "110", "isolated-cpu")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("at_end", "offset"), [(True, 100), (False, -1)])
def test_guard_pages_catch_one_stray_byte(at_end, offset):
    code = f"""
import ctypes
from edgefuse.target import REFERENCE
from tests.isolation import GuardedDriver
memory = GuardedDriver(REFERENCE, at_end={at_end}).allocate(100)
print(len(ctypes.string_at(memory.pointer, 100)), flush=True)
ctypes.string_at(memory.pointer + {offset}, 1)
"""
    result = python("-c", code)
    assert (result.stdout, result.returncode) == ("100\n", -signal.SIGSEGV)


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")
def test_oclgrind_finds_no_stray_access_or_race(tmp_path):
    log = tmp_path / "log"
    under = ["oclgrind", "--data-races", "--uniform-writes", "--log", log]
    result = python("-m", "tests.random_graphs", "1", "3", "isolated-opencl", under=under)
    assert result.returncode == 0, result.stdout + result.stderr
    assert log.read_text() == ""
