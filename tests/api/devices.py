"""Devices for tests, some of them altered to be like hardware that is not present."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import edgefuse as ef
from tests.backends import BACKENDS, require

DEVICES = [name for name in BACKENDS if name != "reference"] + ["discrete"] * ("opencl" in BACKENDS)


def altered(device, **changes):
    """The device with other attributes of its driver, or of its target."""
    for opening in ("queue", "device"):  # Now, so that both share it.
        getattr(device._driver, opening, None)
    driver = copy.copy(device._driver)
    driver.sharing = None
    for name in [name for name in changes if hasattr(driver, name)]:
        setattr(driver, name, changes.pop(name))
    driver.target = replace(driver.target, **changes)
    return ef.Device(driver)


def make_device(name):
    if name != "discrete":
        return ef.device(require(name))
    device = ef.device(require("opencl"))
    if "host" not in device.imports:
        pytest.skip("the OpenCL device has memory of its own already")
    return altered(device, shares_host_memory=False)


def require_import(device, kind):
    if kind not in device.imports:
        pytest.skip(f"{device.name} does not import {kind} memory")


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def tensor_of(device, array, **options):
    tensor = device.empty(array.shape, array.dtype, **options)
    tensor.copy_from(array)
    return tensor


def page_aligned(array):
    """A copy that every device that imports host memory can take."""
    raw = np.empty(array.nbytes + 8192, np.uint8)
    copy = raw[-raw.ctypes.data % 4096 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def count_calls(monkeypatch, owner, name):
    """A list that gains the arguments of each call of the method."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args), real(*args))[1])
    return calls
