"""Drivers that fail: each failure is a DeviceError that names it, and the model lives on."""

import numpy as np
import pyopencl as cl
import pytest

import edgefuse as ef
from edgefuse import operators as ops
from edgefuse.runtime.opencl import driver as opencl_driver
from edgefuse.runtime.opencl import native, search
from tests.gpus import driver_of
from tests.graphs import load_function, noise

X = noise(40, 8)


def relu_model(backend):
    driver_of(backend)
    return load_function(ops.relu, [X], backend)


def assert_runs(model):
    np.testing.assert_array_equal(model.run([X])["y0"], np.maximum(X, 0))


def fail_once(monkeypatch, owner, name, failure):
    real, failures = getattr(owner, name), [failure]

    def call(*args):
        return failures.pop() if failures else real(*args)

    call.__name__ = name
    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize(
    "call",
    ["clSetKernelArg", "clEnqueueWriteBuffer", "clEnqueueNDRangeKernel", "clEnqueueReadBuffer"],
)
def test_an_opencl_call_fails(monkeypatch, call):
    model = relu_model("opencl")
    fail_once(monkeypatch, native.library, call, cl.status_code.OUT_OF_RESOURCES)
    with pytest.raises(ef.DeviceError, match=f"{call} failed: OUT_OF_RESOURCES"):
        model.run([X])
    assert_runs(model)


@pytest.mark.parametrize(
    "call", ["cuMemAlloc", "cuModuleLoadData", "cuGraphInstantiate", "cuGraphLaunch"]
)
def test_a_cuda_call_fails(monkeypatch, call):
    model = relu_model("cuda")
    from edgefuse.runtime.cuda.native import api

    fail_once(monkeypatch, api, call, (api.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    with pytest.raises(ef.DeviceError, match=f"{call} failed: out of memory"):
        model.run([X])
    assert_runs(model)


def test_kernels_shrink_to_the_limit_that_the_driver_gives_them(monkeypatch):
    model = relu_model("opencl")
    monkeypatch.setattr(opencl_driver, "group_limit", lambda *_: 48)
    assert_runs(model)
    assert "reqd_work_group_size(32, 1, 1)" in model.plan.kernels[0].source


def test_a_kernel_that_fits_no_work_group_is_an_error(monkeypatch):
    model = relu_model("opencl")
    monkeypatch.setattr(opencl_driver, "group_limit", lambda *_: 0)
    with pytest.raises(ef.DeviceError, match="the driver allows it 0"):
        model.run([X])


def test_a_cpu_driver_that_builds_nothing_is_left_out(monkeypatch):
    has_gpu = driver_of("opencl").kind == "gpu"
    compile_ = cl.Program.compile
    monkeypatch.setattr(cl.Program, "compile", lambda program: compile_(program, ["-Dvoid=?"]))
    if has_gpu:
        assert {driver.kind for driver in search.drivers.__wrapped__()} == {"gpu"}
    else:
        with pytest.raises(ef.DeviceError, match=r"cannot build a kernel.*pocl-opencl-icd"):
            search.drivers.__wrapped__()
