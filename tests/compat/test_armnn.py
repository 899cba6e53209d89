"""One script runs with the system's PyArmNN and with ours, and must print the same."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import edgefuse.compat.armnn as ann
from tests.importers.tflite.builder import GraphBuilder, options

SCRIPT = str(Path(__file__).with_name("armnn_script.py"))
SYSTEM_PYTHON = "/usr/bin/python3"
NAMES = {"opencl": "GpuAcc", "cpu": "CpuAcc", "reference": "CpuRef"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Arm NN rounds in its own way, so this has only operators that do not round."""
    g = GraphBuilder()
    quantization = {"scale": 0.25, "zero_point": 9}
    pooled = g.tensor("uint8", (1, 2, 2, 2), name="pooled", **quantization)
    x = g.input(g.random((1, 4, 4, 2), "uint8"), name="image", **quantization)
    pool = options("Pool2D", stride_w=2, stride_h=2, filter_width=2, filter_height=2)
    g.add("MAX_POOL_2D", [x], pooled, pool)
    g.output(g.add("DEQUANTIZE", [pooled], g.tensor("float32", (1, 2, 2, 2), name="real")), pooled)
    path = tmp_path_factory.mktemp("armnn") / "model.tflite"
    path.write_bytes(g.build())
    return str(path)


@pytest.fixture(scope="module")
def theirs(model):
    probe = [SYSTEM_PYTHON, "-I", "-c", "import pyarmnn"]
    if not Path(SYSTEM_PYTHON).exists() or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs Debian's python3-pyarmnn and libarmnn-cpuref-backend22")
    command = [SYSTEM_PYTHON, "-I", SCRIPT, "pyarmnn", model, "CpuRef"]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def test_a_typical_script(model, theirs, backend, monkeypatch, capsys):
    if backend not in NAMES:
        pytest.skip(f"Arm NN has no name for {backend}")
    monkeypatch.setattr(sys, "argv", [SCRIPT, ann.__name__, model, NAMES[backend]])
    seen = runpy.run_path(SCRIPT)
    assert json.loads(capsys.readouterr().out) == theirs
    assert {kernel.backend for kernel in seen["optimized"].model.plan.kernels} == {backend}


def test_onnx_and_a_backend_that_is_missing(tmp_path):
    text = '<ir_version: 9, opset_import: ["" : 19]> g (float[n, 2] x) => (y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    parser, runtime = ann.IOnnxParser(), ann.IRuntime(ann.CreationOptions())
    network = parser.CreateNetworkFromBinaryFile(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").unlink()  # The parser has read it.
    preferred = [ann.BackendId("EthosNAcc"), ann.BackendId("CpuAcc")]
    optimized, messages = ann.Optimize(network, preferred, runtime.GetDeviceSpec())
    assert messages == ("EthosNAcc is not available: edgefuse has no such backend",)
    number, _ = runtime.LoadNetwork(optimized)
    data = np.array([-1, 2], np.float32)
    inputs = ann.make_input_tensors([parser.GetNetworkInputBindingInfo("x")], [data])
    outputs = ann.make_output_tensors([parser.GetNetworkOutputBindingInfo("y")])
    runtime.EnqueueWorkload(number, inputs, outputs)
    assert ann.workload_tensors_to_ndarray(outputs)[0].tolist() == [[0, 2]]
    runtime.UnloadNetwork(number)
    with pytest.raises(RuntimeError, match="no network is loaded"):
        runtime.EnqueueWorkload(number, inputs, outputs)
