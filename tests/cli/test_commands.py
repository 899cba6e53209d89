"""What each command reports, and its exit status."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import edgefuse as ef
from edgefuse.cli import terminal
from edgefuse.cli.compare import difference
from edgefuse.progress import report as report_progress
from tests.backends import assert_matches
from tests.graphs import noise

CHAIN = """
    chain (float[4,4] x) => (float[4,4] y)
    <float[4,4] eye = {1,0,0,0, 0,1,0,0, 0,0,1,0, 0,0,0,1}, float big = {2048}> {
        first = Relu(x)
        raised = Add(first, big)
        mixed = MatMul(raised, eye)
        again = MatMul(mixed, eye)
        lowered = Sub(again, big)
        y = Abs(lowered)
    }
"""
MOBILENET = "mobilenet_v1_025_128_uint8.tflite"


@pytest.fixture
def chain(write_model):
    return write_model(CHAIN)


def test_run_saves_what_onnx_runtime_gives(edgefuse, chain, backend):
    np.save("x.npy", noise(4, 4))
    report = edgefuse.json("run", chain, "x.npy", "--backend", backend, "--save", "y.npy")
    (expected,) = onnxruntime.InferenceSession(chain).run(None, {"x": noise(4, 4)})
    assert_matches(np.load("y.npy"), expected)
    (output,) = report["results"][0]["outputs"]
    assert (report["backend"], output["name"], output["shape"]) == (backend, "y", [4, 4])
    assert output["max"] == pytest.approx(expected.max())


def test_run_gives_inner_tensors_and_valid_json(edgefuse, chain):
    np.save("x.npy", np.full((4, 4), np.inf))
    report = edgefuse.json("run", chain, "x.npy", "--tensor", "raised", "--tensor", "mixed")
    outputs = report["results"][0]["outputs"]
    assert [(y["name"], y["max"]) for y in outputs] == [("raised", "Infinity"), ("mixed", "NaN")]


def test_run_uses_the_labels_inside_the_model(edgefuse, models):
    status, out, _ = edgefuse("run", models / MOBILENET, models / "coffee.png", "--top", 2)
    assert (status, len(out.splitlines())) == (0, 2)
    assert out.startswith("espresso")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.onnx"], "ModelError: cannot read absent.onnx"),
        (["inspect", "labels.txt"], "ModelError: labels.txt"),
        (["run", "model.onnx", "--labels", "labels.txt"], "has 1 label, and no output"),
        (["run", "model.onnx", "--backend", "abacus"], "abacus"),
        (["run", "model.onnx", "--save", "labels.txt/y.npz"], "cannot write"),
        (["run", "model.onnx", "--shape", "x=1,2"], "(1, 2)"),
        (["run", "model.onnx", "--shape", "wide"], "is not like 1,3,224,224"),
        (["bench", "model.onnx", "--runs", "0"], "must be at least 1"),
        (["bench", "model.onnx", "--runs", "1", "--profile", "-b", "reference"], "no kernels"),
        (["export", "model.onnx", "model.tflite"], "should end in .tosa"),
        ([], "Exit status"),
        (["--json", "run", "model.onnx"], "unrecognized arguments: --json"),
    ],
)
def test_an_error_is_one_message(edgefuse, chain, arguments, message):
    Path("labels.txt").write_text("one")
    status, out, err = edgefuse(*arguments)
    assert (status, out) == (2, "")
    assert message in " ".join(err.split())


@pytest.mark.parametrize(
    "arguments",
    [
        "run model.onnx x.npy --save x.npy",
        "run model.onnx x=x.npy --save ./x.npy",
        "bench model.onnx x.npy --trace x.npy",
        "inspect model.onnx --html model.onnx",
        "export model.onnx link.tosa",
    ],
)
def test_no_command_writes_over_what_it_reads(edgefuse, chain, arguments):
    np.save("x.npy", noise(4, 4))
    link = os.link if sys.platform == "win32" else os.symlink  # There, that takes a privilege.
    link(chain, "link.tosa")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "would be lost" in edgefuse.error(*arguments.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_size_that_a_node_refuses_suggests_the_cure(edgefuse, write_model):
    path = write_model("g (float[n] x) => (float[3] y) <float[3] k = {1, 2, 3}> { y = Add(x, k) }")
    assert edgefuse.error("run", path).endswith("give them with --shape")
    assert "--shape" not in edgefuse.error("run", path, "--backend", "abacus")
    assert edgefuse("run", path, "--shape", 3).status == 0


def test_names_cannot_steer_the_terminal(edgefuse, write_model):
    name = "[red]\x1b[2J\r"
    path = write_model(
        f'g (float[2] "{name}") => (float[2] "{name}!") {{ "{name}!" = Abs("{name}") }}'
    )
    for command in (["run"], ["inspect", "--kernels"], ["compare"], ["run", "other=1"]):
        _, out, err = edgefuse(command[0], path, *command[1:])
        assert r"[red]\x1b[2J" in out + err
        assert not {"\x1b", "\r"} & set(out + err)


def test_progress_shows_on_terminals_only(capsys, monkeypatch):
    for is_terminal in (False, True):
        monkeypatch.setattr(terminal.Console, "is_terminal", is_terminal)
        monkeypatch.setenv("TERM", "xterm")
        with terminal.progress("Compiling"):
            report_progress("[bold]Tuning", 1, 4)
        out, err = capsys.readouterr()
        assert (out, "[bold]Tuning" in err, "25%" in err) == ("", is_terminal, is_terminal)


def test_compare_agrees(edgefuse, chain):
    report = edgefuse.json("compare", chain, "--backend", "cpu", "--layers")
    assert (report["agree"], report["first_difference"], len(report["layers"])) == (True, None, 6)


def test_compare_names_the_first_layer_that_differs(edgefuse, chain, write_model, monkeypatch):
    faulty, load = write_model(CHAIN.replace("Add(", "Mul("), "faulty.onnx"), ef.load

    def load_with_a_fault(source, backend, **options):
        return load(faulty if backend == "cpu" else source, backend, **options)

    monkeypatch.setattr(ef, "load", load_with_a_fault)
    status, out, _ = edgefuse("compare", chain, "--backend", "cpu")
    assert status == 1
    assert 'The first layer that differs is "raised", number 2 of 6.' in out


def test_compare_finds_what_returning_every_layer_hides(edgefuse, chain):
    """Halves near 2048 have no fractions. The first product to read stored halves goes wrong."""
    options = ("--backend", "cpu", "--precision", "fp16", "--tolerance", 1e-6)
    report = edgefuse.json("compare", chain, *options, status=1)
    assert report["first_difference"] in ("mixed", "again")


def test_compare_with_recorded_outputs(edgefuse, echo):
    echo(x="uint8[2]")
    np.savez("case.npz", in_x=np.uint8([0, 255]), out_x_out=np.uint8([2, 254]))
    command = ("compare", "echo.onnx", "case.npz", "--expect", "case.npz")
    (output,) = edgefuse.json(*command, status=1)["outputs"]
    assert output["worst"] == {"index": [0], "actual": 0, "expected": 2}
    assert [edgefuse(*command, "--steps", steps).status for steps in (1, 2)] == [1, 0]


@pytest.mark.parametrize(
    ("actual", "expected", "agree"),
    [
        ([np.nan, np.inf, 100.005], [np.nan, np.inf, 100.0], True),
        ([np.inf, 100.02], [np.inf, 100.0], False),
        ([np.nan], [1.0], False),
        ([1.0], [np.nan], False),
        ([np.inf], [-np.inf], False),
        ([5e-7], [0.0], True),
        ([2**62 + 1], [2**62], False),
        ([-(2**63)], [2**63 - 1], False),
        ([True], [False], False),
        ([1], [1.0], False),
        ([1, 1], [1], False),
    ],
)
def test_what_counts_as_a_difference(actual, expected, agree):
    assert difference(np.array(actual), np.array(expected), 1e-4, 0)["agree"] is agree


def test_bench_profiles_each_kernel(edgefuse, chain, kernel_backend):
    command = ("bench", chain, "--backend", kernel_backend, "--threads", 1, "--runs", 5)
    report = edgefuse.json(*command, "--profile")
    times = [report["ms"][key] for key in ("min", "p50", "p90", "p99", "max")]
    assert (report["runs"], times) == (5, sorted(times))
    kernels, peak = report["kernels"], report["peaks"][kernel_backend]
    assert sum(kernel["flops"] for kernel in kernels) == 2 * (2 * 4 * 4 * 4)
    for kernel in kernels:
        assert kernel["gflops"] == pytest.approx(kernel["flops"] / kernel["ms"] / 1e6)
        assert kernel["compute_share"] == pytest.approx(kernel["gflops"] / peak["float_gflops"])
    events = json.loads(Path(report["trace"]).read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert [span["name"] for span in spans] == [kernel["name"] for kernel in kernels]
    assert spans[-1]["ts"] == pytest.approx(sum(span["dur"] for span in spans[:-1]))


def test_inspect_reports_the_plan(edgefuse, chain):
    report, plan = edgefuse.json("inspect", chain, "-b", "cpu"), ef.load(chain, "cpu").plan
    assert report["operators"] == {"MatMul": 2, "Relu": 1, "Add": 1, "Sub": 1, "Abs": 1}
    assert report["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": [4, 4], "quantization": None}
    ]
    assert (len(report["kernels"]), report["arena_bytes"]) == (len(plan.kernels), plan.arena_bytes)
    assert len(edgefuse.json("inspect", chain, "-b", "cpu", "--no-fuse")["kernels"]) == 6


def test_export_writes_a_model_that_agrees(edgefuse, chain):
    edgefuse.json("run", chain, "x=1.5", "--save", "y.npy")
    np.save("x.npy", np.full((4, 4), 1.5))
    assert edgefuse.json("export", chain, "model.tosa")["saved"] == "model.tosa"
    assert edgefuse.json("inspect", "model.tosa")["format"] == "tosa"
    assert edgefuse.json("compare", "model.tosa", "x.npy", "--expect", "y.npy")["agree"]


def test_devices_accounts_for_every_backend(edgefuse):
    report = edgefuse.json("devices")
    assert [ef.device(entry["id"]) for entry in report["devices"]] == ef.devices()
    gpus = {entry["backend"] for entry in report["devices"] if entry["kind"] == "gpu"}
    assert report["missing"].keys() == {"cuda", "opencl", "vulkan"} - gpus
    assert "cpu" in edgefuse("devices").out


def test_as_a_process_with_an_ascii_terminal_a_closed_pipe_and_a_full_disk(edgefuse, write_model):
    path = write_model('g (float[2] x) => (float[2] "é") { "é" = Abs(x) }')
    command = [sys.executable, "-m", "edgefuse", "run", path, "x=-3", "-b", "reference"]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"\xe9" in subprocess.check_output(command, env=environment)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr.splitlines()) == (141, [b"Ran on reference (NumPy)."])
    if sys.platform != "linux":
        return
    with open("/dev/full", "wb") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.endswith("InputError: cannot write the results: No space left on device\n")
