"""Kernels generated for GPUs that are not here: checked for bounds and races under Oclgrind, run
on the OpenCL device at hand, and compiled with NVRTC."""

import math
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.dtypes import F32, I32
from edgefuse.graph import constant
from edgefuse.kernel import substitutes
from edgefuse.options import Options
from edgefuse.program import link
from edgefuse.target import NAMED, costs
from edgefuse.target.gpus import cuda_target
from tests import gpus
from tests.backends import assert_matches
from tests.graphs import graph_of, load_function, noise, run_function
from tests.templates.gpu import cases
from tests.templates.gpu.simulation import simulating, tiling

PHONES = ["mali-g610", "mali-g52", "adreno-6xx", "rusticl"]


def program_of(case, target, **options):
    return compile_graph(graph_of(*case), target, Options(**options))


@pytest.mark.parametrize("name", [*PHONES, "opencl-desktop", "h100"])
def test_under_oclgrind(name, tmp_path):
    if not shutil.which("oclgrind"):
        pytest.skip("oclgrind is not installed")
    target, log = NAMED[name], tmp_path / "log"
    # The stand-ins for warp instructions need some local memory of their own.
    local = target.local_memory_bytes + (8 << 10) * bool(target.ptx)
    limits = ["--max-wgsize", str(target.max_group_size), "--local-mem-size", str(local)]
    checks = ["--data-races", "--uniform-writes", "--log", str(log)]
    command = [sys.executable, "-m", "tests.templates.gpu.grind", name]
    result = subprocess.run(
        ["oclgrind", *limits, *checks, *command],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "PYOPENCL_NO_CACHE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-200:] + result.stderr[-3000:]
    assert "Oclgrind" in result.stdout
    assert log.read_text()[:3000] == ""


@pytest.mark.parametrize(
    ("name", "case", "kind", "precision"),
    [
        ("mali-g610", "separable", "best", "fp32"),
        ("mali-g610", "grouped", "image", "fp32"),
        ("mali-g52", "int8", "image", "fp32"),
        ("adreno-6xx", "uint8", "best", "fp32"),
        ("adreno-6xx", "stem", "image", "fp16"),
        ("rusticl", "norm", "best", "fp32"),
    ],
)
def test_on_the_device_at_hand(name, case, kind, precision):
    gpus.driver_of("opencl")
    with simulating(NAMED[name]), tiling(kind, largest=8):
        (result,) = run_function(*cases.CASES[case], "opencl", precision=precision)
    (expected,) = run_function(*cases.CASES[case], "reference")
    assert_matches(result, expected, 1e-4 if precision == "fp32" else 5e-3)


def test_a_recorded_grid_is_rounded_up_and_its_last_groups_do_nothing(monkeypatch):
    grids, kind = [], type(gpus.driver_of("opencl").launches([]))
    set_grid = kind.set_grid
    monkeypatch.setattr(kind, "set_grid", lambda *args: (grids.append(args[2]), set_grid(*args)))
    x = noise(300, 256)
    with simulating(replace(NAMED["opencl-desktop"], records_grids=True)):
        model = load_function(ops.softmax, [x], "opencl", declared=[("rows", 256)])
        for rows in range(260, 300):
            np.testing.assert_allclose(model.run([x[:rows]])["y0"].sum(1), 1, atol=1e-5)
    assert 1 <= len(grids) <= 2


@pytest.mark.parametrize("capability", [75, 87, 90])
def test_cuda_kernels_compile(capability):
    target = replace(cuda_target(capability), compute_units=132, local_memory_bytes=48 << 10)
    codes = {}
    with tiling("staged", largest=8):
        for name in ("residual", "separable", "uint8", "self-attention", "one query"):
            program = program_of(cases.CASES[name], target, precision="fp16")
            codes.update(dict.fromkeys(program.codes))
    source = link(tuple(codes))
    for word in ("m16n8k16", "m16n8k32", "m16n8k8", "cp.async", "ldmatrix"):
        assert (word in source) == (capability >= 80)
    assert ("griddepcontrol" in source) == (capability >= 90)
    assert gpus.compile_with_nvrtc(codes, target).startswith(b"\x7fELF")


def test_the_quick_erf_of_a_half_product_is_good_to_six_places():
    x = np.append(np.linspace(-6, 6, 508), [-6e4, -1e-4, 0, 6e4]).astype(np.float16).reshape(-1, 16)

    def function(x):
        return ops.unary("erf", ops.matmul(ops.cast(x, F32), constant(np.eye(16, dtype="f"))))

    assert "erf" not in link(program_of((function, [x]), NAMED["h100"], precision="fp16").codes)
    assert "erf" in link(program_of((function, [x]), NAMED["h100"]).codes)
    gpus.driver_of("opencl")
    with simulating(NAMED["h100"]):
        (y,) = run_function(function, [x], "opencl", precision="fp16")
    np.testing.assert_allclose(y, np.vectorize(math.erf)(x.astype(float)), rtol=0, atol=1e-6)


def test_launch_bounds_leave_room_for_the_sums():
    def bounds(batch):
        case = lambda x: cases.layer(x, 512, 1), [np.zeros((batch, 28, 28, 256), np.float32)]
        (code,) = program_of(case, NAMED["h100"], precision="fp16").codes
        return re.search(r"__launch_bounds__\((.*)\)", code.source)[1].split(", ")

    assert len(bounds(1)) == 2
    assert len(bounds(32)) == 1


def bottleneck(x):
    y = cases.layer(cases.layer(x, 128, 1), 128, 3, groups=128)
    return cases.layer(cases.layer(y, 64, 1), 64, 3)


LARGE = bottleneck, [noise(1, 56, 56, 64)]


@pytest.mark.parametrize("name", PHONES)
def test_phones_get_register_tiles_and_vectors(name):
    target = NAMED[name]
    codes = [x for x in program_of(LARGE, target).codes if not x.name.startswith("border")]
    assert len(codes) == 4
    for code in codes:
        assert "__local" not in code.source
        assert "float4" in code.source
        assert code.block[0] <= target.max_group_size
        assert (" mad(" in code.source) != target.has_fma


def test_desktops_stage_large_tiles_and_slice_small_ones():
    large = program_of(
        (lambda x: cases.layer(x, 256, 3), [noise(8, 28, 28, 256)]), NAMED["opencl-desktop"]
    )
    small = program_of(
        (lambda x: cases.layer(x, 64, 3), [noise(1, 3, 3, 256)]), NAMED["opencl-desktop"]
    )
    assert "stages" in large.codes[0].source
    assert "slices" in small.codes[0].source


@pytest.mark.parametrize(
    ("name", "word"),
    [("opencl-desktop", "dot_4x8packed"), ("mali-g52", "arm_dot"), ("adreno-6xx", "qcom_dot8")],
)
def test_each_gpu_uses_its_dot_product(name, word):
    assert word in link(program_of(cases.CASES["int8"], NAMED[name]).codes)


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        ("separable", ["conv", "depthwise_conv"]),
        ("quantized separable", ["depthwise", "conv"]),
        ("shifted separable", ["depthwise", "conv"]),
        ("attention", ["attention"]),
        ("self-attention", ["matmul", "attention"]),
        ("scores", ["matmul", "rows"]),
        ("scores read twice", ["matmul", "rows"]),
    ],
)
def test_which_anchors_share_a_kernel(case, kernels):
    program = program_of(cases.CASES[case], NAMED["h100"])
    assert [group.name for group in program.groups] == kernels


def test_integer_layers_share_a_kernel_where_launches_are_dear():
    target = replace(NAMED["h100"], costs=costs.DESKTOP)
    program = program_of(cases.CASES["quantized separable"], target)
    assert [group.name for group in program.groups] == ["depthwise_conv"]


@pytest.mark.parametrize(
    ("rows", "length", "items"), [(100_000, 21, 4), (100_000, 384, 32), (100, 21, 16)]
)
def test_many_short_rows_get_small_teams(rows, length, items):
    case = ops.softmax, [np.zeros((rows, length), np.float32)]
    (code,) = program_of(case, NAMED["h100"]).codes
    assert f" {items} work-items each" in code.source


def test_a_long_row_is_shared_among_work_groups():
    program = program_of(cases.CASES["long softmax"], NAMED["opencl-desktop"])
    assert [launch.grid[0].value for launch in program.steps] == [8, 8, 8]


@pytest.mark.parametrize("case", ["small weights", "small weights by row"])
def test_quantized_weights_stay_small(case):
    program = program_of(cases.CASES[case], NAMED["mali-g610"])
    assert [data.dtype for data in program.constants.values()] == [np.int8]


def test_ties_survive_a_driver_whose_division_is_inexact(monkeypatch):
    refined, spoiled = substitutes._refined, set()

    def roughly(x, target):
        spoiled.add(x.op)
        rough = E.make(x.op, F32, x.args, "rough")
        return E.substitute(refined(x, target), {rough: E.bitcast(E.bitcast(rough, I32) - 2, F32)})

    monkeypatch.setattr(substitutes, "_refined", roughly)
    halves, steps = np.arange(64, dtype=np.float32) + 0.5, np.arange(3, 67, dtype=np.float32)
    with simulating(NAMED["adreno-6xx"]):
        results = run_function(
            lambda a, b, c: (a / b, ops.unary("sqrt", c)),
            [halves * steps, steps, halves**2],
            "opencl",
        )
    assert spoiled == {"div", "sqrt"}
    np.testing.assert_array_equal(results, [halves, halves])
