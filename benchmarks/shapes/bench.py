"""What every measurement shares: the settings, the check of the answers, and the tables."""

import contextlib
import math
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import edgefuse as ef
from benchmarks.shapes.models import Missing, Models
from benchmarks.shapes.runtimes import Edgefuse, OnnxRuntime
from conformance import onnx_models

_TOLERANCES = {"piper": 2e-3}
"""A Piper voice magnifies rounding in every runtime: see `conformance/speech_rounding.py`."""


def error(actual, expected):
    """The largest over the outputs of all runs. Anything but floats must be equal."""
    errors = [0.0]
    for ours, theirs in zip(actual, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            if b.dtype.kind == "f":
                errors.append(onnx_models.error(a, b))
            elif not np.array_equal(a, b):
                errors.append(math.inf)
    return np.max(errors)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


@contextlib.contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@dataclass(frozen=True)
class Failures:
    failures: list = field(default_factory=list, kw_only=True)

    @contextlib.contextmanager
    def measuring(self, name):
        """Lets the other measurements go on if this one cannot be made."""
        try:
            yield
        except Missing as reason:
            row(name, f"skipped: {reason}")
        except (ef.Error, subprocess.CalledProcessError) as failure:
            row(name, "FAILED")
            self.failures.append(f"{name}: {failure}")


@dataclass(frozen=True)
class Bench(Failures):
    models: Models
    ours: Edgefuse
    theirs: OnnxRuntime
    quick: bool

    def check(self, name, actual, expected):
        """The error, as a table shows it."""
        found = error(actual, expected)
        if found <= _TOLERANCES.get(name, onnx_models.TOLERANCE):
            return f"{found:.0e}"
        self.failures.append(f"{name}: an answer is {found:.1e} from ONNX Runtime's")
        return f"WRONG: {found:.0e}"
