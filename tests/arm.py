"""Arm's TOSA reference model, which gives the expected values of TOSA graphs."""

import json
import os
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from conformance.tosa_suite import Tools
from edgefuse.importers.tosa.parsing import parse


@cache
def arm_tools():
    folder = os.environ.get("EDGEFUSE_TOSA_TOOLS")
    if not folder:
        pytest.skip("set EDGEFUSE_TOSA_TOOLS to the bin folder of an environment with tosa-tools")
    return Tools(Path(folder))


def run_in_arm(data, runs):
    """The outputs of a TOSA file, in order, for each list of inputs. Variables carry over.

    The reference model also refuses a graph that breaks a rule of the specification.
    """
    tools, main = arm_tools(), parse(memoryview(data), "the file")["main"]
    kept = [name for name, tensor in main.tensors.items() if tensor.variable]
    sides = {"ifm": main.inputs, "ofm": main.outputs, "variable": kept}
    files = {side: [f"{side}{n}.npy" for n in range(len(sides[side]))] for side in sides}
    description = {"tosa_file": "graph.tosa"}
    for side, names in sides.items():
        description |= {f"{side}_name": names, f"{side}_file": files[side]}
    with tempfile.TemporaryDirectory() as scratch:
        folder, results = Path(scratch), []
        (folder / "graph.tosa").write_bytes(data)
        (folder / "desc.json").write_text(json.dumps(description))
        for number, inputs in enumerate(runs):
            for file, array in zip(files["ifm"], inputs, strict=True):
                np.save(folder / file, as_signed(array))
            tools.run(
                "tosa_reference_model",
                *("--test_desc", folder / "desc.json"),
                f"--initialize_variable_tensor_from_numpy={int(number > 0 and bool(kept))}",
            )
            results.append([np.load(folder / file) for file in files["ofm"]])
    return results


def as_signed(array):
    """TOSA holds unsigned integers in the bits of signed ones."""
    array = np.asarray(array)
    return array.view(f"i{array.itemsize}") if array.dtype.kind == "u" else array
