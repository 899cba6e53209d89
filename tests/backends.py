"""Which backends the tests run on, and how their answers are judged."""

import os

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.runtime.discovery import drivers

BACKENDS = os.environ.get("EDGEFUSE_TEST_BACKENDS", "reference,cpu,opencl,vulkan").split(",")
EVERYTHING = bool(os.environ.get("EDGEFUSE_TEST_EVERYTHING"))
"""Whether GPUs get every case too, although their drivers are slow to build kernels."""


def require(backend):
    if backend != "reference":
        try:
            drivers(backend)
        except ef.DeviceError as error:
            pytest.skip(str(error))
    return backend


def assert_matches(actual, expected, tolerance=1e-4):
    """Integers are equal. Floats are within `tolerance` of the largest magnitude, at least 0.01."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu" or "int" in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0.01)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
