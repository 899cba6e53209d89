"""What drivers and the kernel report about hardware that is not here, as they report it."""

import errno
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import edgefuse as ef
from edgefuse.dtypes import F32
from edgefuse.native import processor
from edgefuse.runtime.cuda import versions
from edgefuse.runtime.opencl.capabilities import target_of
from edgefuse.templates.gpu.arithmetic import Arithmetic
from edgefuse.templates.gpu.ranking import ranked
from edgefuse.templates.gpu.tiles import Problem
from tests.api.devices import altered
from tests.backends import require


def gpu(platform, vendor_id, units, local_memory, extensions="", profile="FULL_PROFILE"):
    return SimpleNamespace(
        platform=SimpleNamespace(name=platform, version="OpenCL 3.0"),
        name="GPU",
        version="OpenCL 3.0",
        driver_version="1",
        profile=profile,
        type=cl.device_type.GPU,
        vendor_id=vendor_id,
        extensions=extensions,
        max_compute_units=units,
        max_work_item_sizes=[1024] * 3,
        max_work_group_size=1024,
        max_mem_alloc_size=1 << 30,
        host_unified_memory=True,
        single_fp_config=0,
        local_mem_type=getattr(cl.device_local_mem_type, local_memory),
        local_mem_size=32 << 10,
        image_support=False,
    )


@pytest.mark.parametrize(
    ("device", "units", "has_fast_local_memory"),
    [
        (gpu("rusticl", 0x5143, 9999, "GLOBAL"), 2, False),
        (gpu("rusticl", 0x13B5, 4, "GLOBAL"), 4, False),
        (gpu("rusticl", 0x1002, 12, "GLOBAL"), 12, True),
        (gpu("rusticl", 0x8086, 6, "GLOBAL"), 6, True),
        (gpu("Intel(R) OpenCL Graphics", 0x8086, 96, "LOCAL"), 6, True),
        (gpu("Intel(R) OpenCL Graphics", 0x8086, 24, "LOCAL"), 2, True),
        (gpu("QUALCOMM Snapdragon(TM)", 0x5143, 3, "LOCAL", "cl_qcom_dot_product8"), 3, False),
    ],
)
def test_a_gpu_s_size_and_family(device, units, has_fast_local_memory):
    target = target_of(device)
    assert (target.compute_units, target.fast_local_memory) == (units, has_fast_local_memory)


def test_intel_s_tiles_fit_its_128_registers():
    intel, amd = (target_of(gpu("rusticl", vendor, 6, "GLOBAL")) for vendor in (0x8086, 0x1002))
    problem = Problem(Arithmetic("fma", F32, F32), 1, 4096, 1024, 256)
    best = [ranked(problem, target)[0] for target in (intel, amd)]
    assert [tile.item_rows * tile.item_columns for tile in best] == [32, 64]


def test_a_device_without_64_bit_integers_gets_none_in_its_offsets():
    assert not target_of(gpu("rusticl", 0x14E4, 1, "GLOBAL", "", "EMBEDDED_PROFILE")).has_int64
    assert target_of(gpu("rusticl", 0, 1, "GLOBAL", "cles_khr_int64", "EMBEDDED_PROFILE")).has_int64
    b, x = ef.Builder(), np.arange(64, dtype=np.float32).reshape(8, 8)
    value = b.input("x", x.shape)
    b.output("y", ef.ops.matmul(ef.ops.matmul(value, value), value))
    model = ef.load(b.graph(), altered(ef.device(require("opencl")), has_int64=False))
    np.testing.assert_allclose(model.run([x])["y"], x @ x @ x, rtol=1e-6)
    assert not any("long" in kernel.source for kernel in model.plan.kernels)


def test_an_offline_core_is_left_out(tmp_path, monkeypatch):
    for core, text in enumerate(("1800000\n", "", "<unknown>\n")):
        (tmp_path / f"cpu{core}").mkdir()
        (tmp_path / f"cpu{core}" / "speed").write_text(text)
    read_text = Path.read_text

    def read_unless_offline(path, **options):
        if path.parent.name == "cpu1":
            raise OSError(errno.EBUSY, "Device or resource busy")
        return read_text(path, **options)

    monkeypatch.setattr(processor, "_CORES", tmp_path)
    monkeypatch.setattr(Path, "read_text", read_unless_offline)
    assert processor._of_each_core("speed") == [1800000]


def test_nvrtc_must_not_be_newer_than_the_driver():
    versions.require_match(12020, (12, 9))
    versions.require_match(13000, (12, 9))
    with pytest.raises(ef.DeviceError, match=r"CUDA 12\.6.*NVRTC 13\.0.*edgefuse\[cuda12\]"):
        versions.require_match(12060, (13, 0))


@pytest.mark.parametrize(("driver", "message"), [(11040, "CUDA 11.4.*JetPack 6"), (0, "libcuda")])
def test_a_driver_too_old_for_the_bindings_is_not_called_missing(monkeypatch, driver, message):
    pytest.importorskip("cuda.bindings")
    from edgefuse.runtime.cuda import driver as cuda_driver

    def unloadable(*_):
        raise RuntimeError("Failed to get cuGetProcAddress_v2")

    monkeypatch.setattr(cuda_driver, "call", unloadable)
    monkeypatch.setattr(versions, "driver_version", lambda: driver)
    with pytest.raises(ef.DeviceError, match=message):
        cuda_driver.find_drivers()


def test_a_gpu_too_old_for_nvrtc_is_sent_to_the_older_extra():
    pytest.importorskip("cuda.bindings")
    from edgefuse.runtime.cuda.compiler import compile_source

    with pytest.raises(ef.DeviceError, match=r"capability 3\.2.*cuda12"):
        compile_source("", 32)
