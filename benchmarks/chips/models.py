"""Finds a model by its name or its path."""

import os
import sys
from pathlib import Path

from benchmarks import cpu


def locate(name, scratch):
    """A name is one of `benchmarks.cpu`'s, or the stem of a file in the folder EDGEFUSE_MODELS."""
    if name in cpu.FLOAT or name in cpu.INTEGER:
        found = cpu.locate(name, scratch)
    else:
        folder = os.environ.get("EDGEFUSE_MODELS", ".")
        paths = [Path(name), *(Path(folder, f"{name}.{kind}") for kind in ("tflite", "onnx"))]
        found = next(filter(Path.is_file, paths), None)
    return found or sys.exit(f"{name}: give its path, or set EDGEFUSE_MODELS to its folder")
