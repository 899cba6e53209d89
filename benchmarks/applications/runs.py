"""Runs a job on either runtime, and compares results."""

import os
import pickle
import re
import subprocess
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
TOLERANCE = 1e-4
"""Of a float result's largest magnitude. Other results must be equal."""


class Failure(Exception):
    pass


def run(python, job, folder, seconds, backend=None):
    """The record of one job in a new process: under `edgefuse exec`, if there is a backend."""
    output = folder / f"{job}-{backend}.pickle"
    command = [python, "-m", "benchmarks.applications.jobs", job, folder, str(seconds), output]
    if backend:
        command = [python, "-m", "edgefuse", "exec", "--backend", backend, "--", *command]
    environment = {**os.environ, "EDGEFUSE_CACHE": str(folder / "caches" / f"{job}-{backend}")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"it failed on {backend or 'the peer'}:\n{done.stderr[-3000:]}")
    places = set(re.findall("^edgefuse: .* runs on (.*)", done.stderr, re.MULTILINE))
    if bool(backend) != bool(places):
        raise Failure("it ran on the wrong runtime")
    return {**pickle.loads(output.read_bytes()), "places": places}


def difference(actual, expected, steps=0):
    """The largest error of a float result. Any result that is wrong raises."""
    worst = 0.0
    if len(actual) != len(expected):
        raise Failure(f"it gave {len(actual)} results, not {len(expected)}")
    for ours, theirs in zip(map(np.array, actual), map(np.array, expected), strict=True):
        if not theirs.size:
            raise Failure("the peer found nothing, so there is nothing to compare")
        if ours.shape != theirs.shape:
            raise Failure(f"a result has shape {ours.shape}, not {theirs.shape}")
        if theirs.dtype.kind == "f":
            error = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 0.01)
            worst, is_right = max(worst, error), error <= TOLERANCE
        elif theirs.dtype.kind == "i":
            error = np.abs(ours - theirs).max()
            is_right = error <= steps
        else:
            error, is_right = f"{ours} for {theirs}", (ours == theirs).all()
        if not is_right:
            raise Failure(f"a result differs: {error}")
    return worst
