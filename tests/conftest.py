"""Fixtures that every test may use."""

import os
import tempfile
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
_cache = tempfile.TemporaryDirectory(prefix="edgefuse-tests-")
os.environ["EDGEFUSE_CACHE"] = _cache.name

from tests.backends import BACKENDS, require  # noqa: E402


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each backend under test in turn."""
    return require(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name != "reference"])
def kernel_backend(request):
    """Each backend under test that generates kernels."""
    return require(request.param)


@pytest.fixture(scope="session")
def models():
    """The folder of real model files."""
    folder = os.environ.get("EDGEFUSE_MODELS")
    if not folder:
        pytest.skip("set EDGEFUSE_MODELS to the folder of real models")
    return Path(folder)
