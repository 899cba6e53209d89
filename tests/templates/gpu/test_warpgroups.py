"""Products by warpgroups: on a simulated H100, and on a real GPU that has them."""

import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.dtypes import F32
from edgefuse.program import link
from edgefuse.target import NAMED, gpus, runnable_on
from tests.backends import assert_matches
from tests.gpus import GPU_BACKENDS, compile_with_nvrtc, driver_of
from tests.graphs import load_function, run_function
from tests.templates.gpu import cases
from tests.templates.gpu.cases import WARPGROUPS
from tests.templates.gpu.simulation import simulating, tiling, with_free_launches
from tests.templates.gpu.test_simulated import program_of

H100 = NAMED["h100"]


def for_case(name, target):
    return with_free_launches(target) if name == "bordered" else target


def by_warpgroups(model):
    return any("by warpgroups" in kernel.source for kernel in model.plan.kernels)


def check(name, backend, **choice):
    function, arrays = WARPGROUPS[name]
    with tiling(**choice):
        model = load_function(function, arrays, backend, precision="fp16")
        (y,) = model.run(arrays).values()
    assert_matches(y, *run_function(function, arrays, "reference"), 5e-3)
    return model


@pytest.mark.parametrize("name", WARPGROUPS)
def test_simulated(name):
    driver_of("opencl")
    with simulating(for_case(name, H100)):
        assert by_warpgroups(check(name, "opencl", kind="warpgroups", seed=len(name), largest=8))


@pytest.mark.parametrize(("kind", "other"), [("warpgroups", "sliced"), ("direct", "warpgroups")])
def test_weights_are_shared_with_a_warps_tile(kind, other):
    driver_of("opencl")
    with simulating(H100):
        check("grouped halves", "opencl", kind=kind, packed_for=other, largest=8)


def test_the_instructions_compile():
    codes = {}
    with tiling("warpgroups"):
        for name, case in WARPGROUPS.items():
            program = program_of(case, for_case(name, H100), precision="fp16")
            codes.update(dict.fromkeys(program.codes))
    for form in ("k16.f32.f16", "k8.f32.tf32", "k32.s32.s8"):
        assert re.search(rf"wgmma.mma_async.sync.aligned.m64n\d+{form}", link(tuple(codes)))
    assert compile_with_nvrtc(codes, H100).startswith(b"\x7fELF")


def half_product(rows, target=H100):
    def function(x):
        return ops.matmul(ops.cast(x, F32), cases.weights(384, 384))

    case = function, [np.zeros((rows, 384), np.float16)]
    (code,) = program_of(case, target, precision="fp16").codes
    return code


def test_only_large_products_take_them():
    assert "by warpgroups" in half_product(1500).source
    assert "by warpgroups" not in half_product(16).source


def test_a_few_work_groups_leave_no_room_for_two_on_a_compute_unit():
    assert half_product(1500).local_bytes > H100.local_memory_bytes // 2


@pytest.mark.parametrize("capability", [89, 100, 120])
def test_other_generations_have_none(capability):
    target = replace(
        H100,
        **{name: getattr(gpus.cuda_target(capability), name) for name in ("ptx", "has_warpgroups")},
    )
    assert "wgmma" not in half_product(1500, target).source
    assert runnable_on(target) == []


@pytest.mark.parametrize("name", WARPGROUPS)
def test_on_a_gpu(name):
    if "cuda" not in GPU_BACKENDS or not (driver := driver_of("cuda")).target.has_warpgroups:
        pytest.skip("there is no GPU with warpgroups here")
    with patch.object(driver, "target", for_case(name, driver.target)):
        for seed in range(6):
            assert by_warpgroups(check(name, "cuda", kind="warpgroups", seed=seed))
        assert by_warpgroups(check(name, "cuda", kind="warpgroups", packed_for="sliced"))
        check(name, "cuda", kind="direct", packed_for="warpgroups")
        check(name, "cuda", kind="staged", packed_for="warpgroups")
