"""Runs Kernel IR on the GPU backends, and checks it for GPUs that are not present."""

from dataclasses import replace

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import expr as E
from edgefuse.kernel import ir
from edgefuse.printers.c import print_kernel
from edgefuse.program import link
from edgefuse.runtime.discovery import drivers
from edgefuse.runtime.driver import Call, Port
from edgefuse.target import Target
from tests.backends import BACKENDS, require

GPU_BACKENDS = [name for name in BACKENDS if name in ("opencl", "cuda")]


def driver_of(backend):
    return drivers(require(backend))[0]


def kernel_of(builder, parameters, items=1, symbols=()):
    return ir.Kernel(
        "test",
        "A test",
        parameters,
        symbols,
        tuple(builder.arrays),
        (E.ONE,),
        (items,),
        builder.body,
    )


def load_kernel(driver, kernel):
    codes = (print_kernel(kernel, driver.target),)
    return driver.load(driver.compile(codes), codes)


def run_kernel(driver, kernel, arrays):
    """Runs one work-group. The arrays of writable parameters are filled."""
    pairs = enumerate(zip(kernel.parameters, arrays, strict=True))
    ports = [Port(n, array.nbytes, buffer.writable) for n, (buffer, array) in pairs]
    call = Call(0, tuple(ports), (), (1,))
    replay = driver.record(load_kernel(driver, kernel), [call], ports, 1)
    replay.run([np.ascontiguousarray(array) for array in arrays])


def compile_with_nvrtc(codes, target):
    pytest.importorskip("cuda.bindings")
    from edgefuse.runtime.cuda.compiler import compile_source, nvrtc_version

    try:
        nvrtc_version()
    except ef.DeviceError as error:
        pytest.skip(str(error))
    return compile_source(link(tuple(codes)), target.ptx)


_PHONE = Target(
    "", "opencl", has_float64=False, max_allocation=1 << 30, local_memory_bytes=32 << 10,
    max_texels=1 << 16,
)  # fmt: skip
MALI_G610 = replace(_PHONE, name="Mali-G610", dot4="khr", compute_units=4)
MALI_G52 = replace(_PHONE, name="Mali-G52", dot4="arm", compute_units=2, rounds_division=False)
ADRENO = replace(
    _PHONE, name="Adreno", dot4="qcom", compute_units=2, has_fma=False, rounds_division=False
)
RUSTICL = replace(
    _PHONE, name="Mesa rusticl", max_group_size=64, max_group_shape=(64, 64, 64),
    local_memory_bytes=16 << 10, has_fma=False, rounds_division=False, max_texels=0,
)  # fmt: skip
DESKTOP = Target(
    "Desktop", "opencl", dot4="khr", compute_units=32, busy_items=512, local_memory_bytes=64 << 10,
    fast_local_memory=True,
)  # fmt: skip
HOPPER = replace(
    DESKTOP, name="Hopper", max_group_size=512, dialect="cuda", dot4="ptx", compute_units=132,
    local_memory_bytes=48 << 10, ptx=90,
)  # fmt: skip
