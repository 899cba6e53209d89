"""`edgefuse exec` and `edgefuse.compat.install`, in processes of their own."""

import os
import signal
import subprocess
import sys
import venv

import onnx
import pytest

import edgefuse as ef
from edgefuse.compat import onnxruntime as ort
from edgefuse.compat._takeover import STAND_INS
from tests.backends import require

EXEC = [sys.executable, "-m", "edgefuse", "exec"]
MODEL = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 19]>
    g (float[2] x) => (float[2] y) {y = Neg(x)}""").SerializeToString()
FAMILY = """
import multiprocessing, subprocess, sys

def who():
    import onnxruntime
    return onnxruntime.InferenceSession.__module__.split(".")[0]

if __name__ == "__main__":
    {before}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(who(), pool.apply(who), flush=True)
    subprocess.run([sys.executable, "-c", "import family; print(family.who())"], check=True)
"""


def started(command, folder=None, text="", **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(
        command, input=text, cwd=folder, env=environment, text=True, capture_output=True
    )


def test_streams_and_status_pass_through():
    done = started([*EXEC, "--", "sh", "-c", 'cat; echo "$1" >&2; exit 7', "sh", "--"], text="in")
    assert (done.stdout, done.stderr, done.returncode) == ("in", "--\n", 7)


def test_signals_have_their_usual_effect():
    """Python ignores this one, and a command would inherit that."""
    assert started([*EXEC, "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--", "/no/such/program"], 127, "cannot run /no/such/program"),
        (["--backend", "vulkano", "--", "true"], 2, "no backend 'vulkano'"),
        ([], 2, "name a command"),
    ],
)
def test_mistakes_are_named(words, status, message):
    done = started([*EXEC, *words])
    assert done.returncode == status
    assert message in done.stderr


@pytest.mark.parametrize("inside", [False, True], ids=["exec", "install"])
def test_children_get_the_drop_ins(inside, tmp_path):
    before = "import edgefuse.compat; edgefuse.compat.install()" if inside else "pass"
    (tmp_path / "family.py").write_text(FAMILY.format(before=before))
    done = started([*([] if inside else EXEC), sys.executable, "family.py"], tmp_path)
    assert done.stdout.split() == ["edgefuse"] * 3, done.stderr


def test_the_packages_look_installed(tmp_path):
    """Of these, onnxruntime and ai_edge_litert really are."""
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    script = """if True:
        from importlib import import_module, metadata, util
        for name in ("onnxruntime", "tflite_runtime", "ai_edge_litert", "pyarmnn"):
            assert util.find_spec(name)
            assert metadata.version(name) == import_module(name).__version__
            assert util.find_spec(name).name == name
        assert metadata.version("onnxruntime-gpu")
        import edgefuse.compat.litert as litert, edgefuse.compat.onnxruntime as ort
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
        assert NoSuchFile is ort.capi.onnxruntime_pybind11_state.NoSuchFile
        import tflite_runtime.interpreter as tflite
        from ai_edge_litert.interpreter import Interpreter
        assert Interpreter is tflite.Interpreter is litert.Interpreter
        from onnxruntime.datasets import get_example
    """
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = started(
        [*EXEC, sys.executable, "-u", "-c", script], PYTHONPATH=path, PYTHONUNBUFFERED="1"
    )
    assert (done.returncode, done.stdout) == (0, "customized\n" * 2), done.stderr


def test_a_python_without_edgefuse_says_so(tmp_path):
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin" / "python"
    script = "try: import onnxruntime\nexcept ImportError: print('refused')"
    done = started([python, "-c", script], tmp_path, PYTHONPATH=STAND_INS)
    assert done.stdout == "refused\n"
    assert f"{python} cannot import edgefuse" in done.stderr


def test_it_is_too_late_after_the_real_import():
    import onnxruntime  # noqa: F401

    with pytest.raises(ef.InputError, match="onnxruntime has been imported already"):
        ef.compat.install()


def test_the_environment_overrides_the_application(monkeypatch, capsys):
    monkeypatch.setenv("EDGEFUSE_BACKEND", require("opencl"))
    monkeypatch.setenv("EDGEFUSE_PRECISION", "fp16")
    session = ort.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    for _ in range(2):
        assert session.run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]
    assert {kernel.backend for kernel in session.model.plan.kernels} == {"opencl"}
    assert session.get_providers() == ["CPUExecutionProvider"]
    place = f"opencl ({ef.device('opencl').name})"
    assert capsys.readouterr().err == f"edgefuse: the model runs on {place}, in fp16\n"


def test_the_override_reaches_every_drop_in(models, monkeypatch, capsys):
    from edgefuse.compat import armnn, litert

    monkeypatch.setenv("EDGEFUSE_BACKEND", "reference")
    path = str(models / "mlperf_anomaly_int8.tflite")
    litert.Interpreter(path, backend="cpu").allocate_tensors()
    network = armnn.ITfLiteParser().CreateNetworkFromBinaryFile(path)
    armnn.Optimize(network, ["CpuAcc"], armnn.IDeviceSpec())
    assert capsys.readouterr().err.count("runs on reference") == 2


@pytest.mark.parametrize(
    ("name", "text"), [("BACKEND", "gpu"), ("PRECISION", "8"), ("THREADS", "x")]
)
def test_a_wrong_variable_is_named(name, text, monkeypatch):
    monkeypatch.setenv(f"EDGEFUSE_{name}", text)
    with pytest.raises(ef.InputError, match=f"EDGEFUSE_{name}: .*{text}"):
        ort.InferenceSession(MODEL)
