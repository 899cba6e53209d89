"""Runs Kernel IR on the GPU backends, and checks it for GPUs that are not present."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse import expr as E
from edgefuse.kernel import ir
from edgefuse.kernel.legalize import legalize
from edgefuse.printers import print_kernel
from edgefuse.program import link
from edgefuse.runtime.discovery import drivers
from edgefuse.runtime.driver import Call, Port
from tests.backends import BACKENDS, require

GPU_BACKENDS = [name for name in BACKENDS if name in ("opencl", "cuda", "vulkan")]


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
    return driver.load([driver.compile(codes)], codes)


def run_kernel(driver, kernel, arrays):
    """Runs one work-group. The arrays of writable parameters are filled."""
    if driver.backend == "vulkan":  # C has more of its own, and is tested without help.
        kernel = legalize(kernel, driver.target)
    run_code(driver, print_kernel(kernel, driver.target), kernel.parameters, arrays)


def run_code(driver, code, parameters, arrays):
    pairs = enumerate(zip(parameters, arrays, strict=True))
    ports = [Port(n, array.nbytes, buffer.writable) for n, (buffer, array) in pairs]
    call = Call(0, tuple(ports), (), (1,))
    replay = driver.record(driver.load([driver.compile((code,))], (code,)), [call], ports, 1)
    replay.run([np.ascontiguousarray(array) for array in arrays])


def compile_with_nvrtc(codes, target):
    pytest.importorskip("cuda.bindings")
    from edgefuse.runtime.cuda.compiler import compile_source, nvrtc_version

    try:
        nvrtc_version()
    except ef.DeviceError as error:
        pytest.skip(str(error))
    return compile_source(link(tuple(codes)), target.ptx)
