"""`ef.compile`: modules for devices that are not here, and the caches that they fill."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import progress
from edgefuse.compiler.pipeline import compile_graph, trace_stages
from edgefuse.native import jit
from edgefuse.options import Options
from edgefuse.source.origin import Origin
from edgefuse.target import NAMED, processor_target, runnable_on
from tests.api.devices import altered, count_calls
from tests.api.files import WIDTH, perceptron_bytes
from tests.backends import assert_matches, require
from tests.graphs import noise
from tests.importers.onnx.builder import Graph
from tests.templates.cpu.processors import EmulatedDriver, driver_for

DYNAMIC, FUNCTION = perceptron_bytes()
X = noise(5, WIDTH)


@pytest.mark.parametrize("target", ef.targets())
def test_every_target_has_a_plan(target):
    module = ef.compile(DYNAMIC, target, shapes={"x": X.shape}, cache=False)
    assert isinstance(module, ef.Module) and [x.name for x in module.inputs] == ["x"]
    plan, backend = module.plan, NAMED[target].backend if target in NAMED else "cpu"
    assert [node for kernel in plan.kernels for node in kernel.nodes] == ["one", "rectify", "two"]
    assert all(
        kernel.backend == backend and kernel.name in kernel.source for kernel in plan.kernels
    )
    assert plan.arena_bytes >= plan.peak_live_bytes >= X.nbytes


def test_a_general_plan_says_which_sizes_it_is_for():
    plan = ef.compile(DYNAMIC, "cortex-a76", cache=False).plan
    assert "suit every size" in plan.notes[-1] and f"(1, {WIDTH})" in plan.notes[-1]
    for kernel in plan.kernels:  # Each builds by itself.
        assert jit.generate(kernel.source, NAMED["cortex-a76"]).startswith(b"\x7fELF")


def test_no_device_is_opened(tmp_path):
    (tmp_path / "m.onnx").write_bytes(DYNAMIC)
    code = """
import sys, edgefuse as ef
from edgefuse.runtime import discovery
del discovery.drivers
for target in ("mali-g610", "h100", "cortex-a76"):
    assert ef.compile("m.onnx", target).plan.kernels
assert not {"pyopencl", "cuda"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_bad_arguments():
    with pytest.raises(ef.InputError, match=r"no target 'a76'; there are host, .*cortex-a76"):
        ef.compile(DYNAMIC, "a76")
    b = ef.Builder()
    b.output("y", ef.host_op(np.unique)(b.input("x", (4,))))
    with pytest.raises(ef.InputError, match='"unique" needs Python and a run'):
        ef.compile(b.graph())
    g = Graph()
    with pytest.raises(ef.InputError, match="cannot be compiled before a run"):
        ef.compile(g.file(g.Neg(g.input(X, None))))


def test_compiling_leaves_the_trace_as_it_was():
    (stage,) = trace_stages(Origin(DYNAMIC).open(), [NAMED["h100"]], None, fixed=False).stages
    symbols = stage.work.inputs[0].shape[0].symbols
    guards, nodes = list(symbols.guards), list(stage.work.nodes)
    first, _, again = (
        compile_graph(stage.work, NAMED[name], Options()) for name in ("h100", "mali-g52", "h100")
    )
    assert (list(symbols.guards), stage.work.nodes) == (guards, nodes)
    assert (first.codes, first.steps) == (again.codes, again.steps) and first.conditions


def load_without_compiling(monkeypatch, backend, folder, **options):
    def refuse(*_):
        raise AssertionError("it compiled")

    monkeypatch.setattr(jit, "prepare", refuse)
    with progress.watching(lambda text, *_: text.startswith("checking") or refuse()):
        return ef.load(DYNAMIC, backend, cache=folder, **options)


def test_the_host_uses_what_was_compiled_for_it(tmp_path, monkeypatch):
    ef.compile(DYNAMIC, cache=tmp_path)
    model = load_without_compiling(monkeypatch, "cpu", tmp_path)
    assert_matches(model.run([X])["y"], FUNCTION(X))
    assert not any("cache held" in note for note in model.plan.notes)


def test_a_device_uses_the_best_named_target_that_it_can_run(tmp_path, monkeypatch):
    names = runnable_on(ef.device("cpu").target)
    if len(names) < 2:
        pytest.skip("this processor runs fewer than two named targets")
    for name in (*names[-2:], "mali-g52"):
        ef.compile(DYNAMIC, name, cache=tmp_path)
    built = count_calls(monkeypatch, jit, "prepare")
    ef.load(DYNAMIC, "cpu", cache=tmp_path, threads=5, fast_math=True)
    assert built
    model = load_without_compiling(monkeypatch, "cpu", tmp_path, threads=2)
    x = noise(3000, WIDTH)
    assert_matches(model.run([x])["y"], FUNCTION(x))
    assert any(f'"{names[-2]}", with up to 4 threads' in note for note in model.plan.notes)
    with pytest.raises(AssertionError, match="it compiled"):
        load_without_compiling(monkeypatch, "cpu", tmp_path, threads=5)


@pytest.mark.parametrize(("cpu", "dot"), [("cortex-a76", "+"), ("cortex-a72", "-")])
def test_a_board_uses_a_cache_from_a_workstation(cpu, dot, tmp_path, monkeypatch):
    """The boards are an RK3588, whose kernels run in QEMU, and one that lacks the dot product."""
    driver_for("cortex-a76", tmp_path)
    features = f"+neon,+fp-armv8,{dot}lse,{dot}fullfp16,{dot}dotprod,-i8mm,-sve"
    board = processor_target("aarch64-unknown-linux-gnu", cpu, features)
    driver = EmulatedDriver(replace(board, version="20.1", uneven_cores=True), tmp_path)
    ef.load(DYNAMIC, "cpu", cache=False)  # Sizes are computed here, by the host's code.
    ef.compile(DYNAMIC, "cortex-a76", cache=tmp_path / "cache")
    if dot == "-":
        with pytest.raises(AssertionError, match="it compiled"):
            load_without_compiling(monkeypatch, ef.Device(driver), tmp_path / "cache")
        return
    model = load_without_compiling(monkeypatch, ef.Device(driver), tmp_path / "cache")
    assert_matches(model.run([X])["y"], FUNCTION(X))


def test_a_gpu_builds_the_source_that_the_cache_holds(tmp_path, monkeypatch):
    named = NAMED["rusticl"]
    device = altered(ef.device(require("opencl")), costs=named.costs)
    ef.compile(DYNAMIC, "rusticl", cache=tmp_path)
    ef.load(DYNAMIC, "cpu", cache=False)
    model = load_without_compiling(monkeypatch, device, tmp_path)
    assert_matches(model.run([X])["y"], FUNCTION(X))
    assert any('"rusticl"' in note for note in model.plan.notes)
