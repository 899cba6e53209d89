"""Fixtures that every test may use."""

import os
import re
import tempfile
import zlib
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
_cache = tempfile.TemporaryDirectory(prefix="edgefuse-tests-")
os.environ["EDGEFUSE_CACHE"] = _cache.name

if any(Path("/usr/share/vulkan/explicit_layer.d").glob("*khronos_validation*")):
    os.environ.setdefault("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")

from tests.backends import BACKENDS, EVERYTHING, require  # noqa: E402

_VULKAN_TAKES_ONE_IN = 6


def pytest_collection_modifyitems(config, items):
    """lavapipe is slow. Unless backends are named, it gets a fixed sample of the tests that take
    each backend in turn, and all that are marked `every_backend`."""

    def is_left_out(item):
        cases = re.split(r"[\[\]-]", item.name)[1:]
        is_drawn = zlib.crc32(item.nodeid.encode()) % _VULKAN_TAKES_ONE_IN == 0
        return "vulkan" in cases and not is_drawn and not item.get_closest_marker("every_backend")

    if not EVERYTHING and "EDGEFUSE_TEST_BACKENDS" not in os.environ:
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test fails if Vulkan's validation layer, which also runs spirv-val, prints a complaint. One
    that names a single GPU is skipped if its model needs float64 operations that this lacks."""
    report = yield
    if (
        report.failed
        and call.excinfo
        and call.excinfo.typename == "DeviceError"
        and "has no float64" in (reason := str(call.excinfo.value))
    ):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, reason)
    printed = "".join(text for name, text in report.sections if name.endswith(report.when))
    if report.passed and (complaint := re.search("Validation (Error|Warning).*", printed)):
        report.outcome, report.longrepr = "failed", complaint[0]
    return report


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
