"""`edgefuse compile`, and `inspect` with `--target` and `--dump`."""

import pytest

import edgefuse as ef
from edgefuse import progress
from edgefuse.cache import Store
from tests.api.files import perceptron_bytes

STEPS = ("graph", "groups", "ir", "source")


@pytest.fixture
def model(edgefuse, tmp_path):
    (tmp_path / "m.onnx").write_bytes(perceptron_bytes()[0])
    return "m.onnx"


def test_compile_fills_the_cache_that_a_load_reads(edgefuse, model, tmp_path):
    report = edgefuse.json("compile", model, "--cache", "warm", "--fast-math")
    assert (report["target"], report["kernels"]) == ("host", 2)
    assert report["cache"] == str(tmp_path / "warm")
    with progress.watching(lambda *report: pytest.fail(f"the load reported {report}")):
        ef.load(model, "cpu", cache="warm", fast_math=True)
    assert "2 kernels for mali-g52" in edgefuse("compile", model, "--target", "mali-g52").out


def test_compile_fails_if_the_cache_is_not_written(edgefuse, model, monkeypatch):
    monkeypatch.setattr(Store, "write", lambda store, *_: setattr(store, "trouble", "disk full"))
    assert "was not written: disk full" in edgefuse.error("compile", model, "--cache", "full")


def test_inspect_for_a_target(edgefuse, model):
    report = edgefuse.json("inspect", model, "--target", "mali-g610")
    assert (report["backend"], report["device"]) == ("opencl", "mali-g610")
    assert "no --backend" in edgefuse.error("inspect", model, "--target", "h100", "-b", "cpu")
    assert "no target 'mali'" in edgefuse.error("inspect", model, "--target", "mali")


def test_the_graph_and_its_groups(edgefuse, model):
    graph, groups = (edgefuse("inspect", model, "--dump", x, "-b", "cpu").out for x in STEPS[:2])
    assert graph.startswith('s0 is axis 0 of "x"') and "input x: float32[s0, 32]" in graph
    assert "hidden: float32[s0, 32] = max(product, 0)  # rectify" in graph
    first, second = groups.split("group 1: contract")
    assert "# rectify" in first and "stores hidden" in first and "reads hidden" in second


@pytest.mark.parametrize(
    ("target", "start"), [("cortex-a53", "define void"), ("mali-g52", "__kernel")]
)
def test_the_kernels(edgefuse, model, target, start):
    options = "--target", target, "--shape", "8,32"
    ir, source = (
        edgefuse.json("inspect", model, "--dump", x, *options)["lines"] for x in STEPS[2:]
    )
    names = [line.split()[1].partition("(")[0] for line in ir if line.startswith("kernel ")]
    assert len(names) == 2 and any("fma(" in line for line in ir)
    assert all(name in "\n".join(source) for name in names) and start in "\n".join(source)
    plan = ef.compile(model, target, shapes={"x": (8, 32)}).plan
    assert all(set(kernel.source.splitlines()) <= set(source) for kernel in plan.kernels)


@pytest.mark.parametrize("step", STEPS)
def test_loops_and_sizes_from_data_are_shown_and_names_stay_text(edgefuse, write_model, step):
    path = write_model("""m (float[n] x, int64 count) => (int64[1, ?] y) {
        total = Loop(count, , x) <body = b (int64 i, bool go, float[n] a) => (bool on, float[n] z) {
            on = Identity(go)  z = Add(a, a) }>
        ["\x1b[2Jfind"] y = NonZero(total) }""")
    status, out, _ = edgefuse("inspect", path, "--dump", step, "--target", "x86-64-v3")
    assert status == 0 and "\x1b" not in out
    assert ("the host reads" in out) == (step != "source")
    assert ("loop" in out and r"\x1b[2Jfind" in out) or step in ("ir", "source")
