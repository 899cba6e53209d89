import pytest

from tests.backends import BACKENDS, require


@pytest.fixture(params=[name for name in BACKENDS if name not in ("opencl", "vulkan")] or BACKENDS)
def quick_backend(request):
    """For tests of what the importer builds, which is the same for every backend.

    Most of their time on OpenCL or Vulkan would go to the driver's compiler, so they run there only
    when no other backend is under test.
    """
    return require(request.param)
