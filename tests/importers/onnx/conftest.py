import pytest

from tests.backends import BACKENDS, require


@pytest.fixture(params=[name for name in BACKENDS if name != "opencl"])
def quick_backend(request):
    """For tests of what the importer builds, which is the same for every backend.

    It leaves out OpenCL, where most of the time would go to the driver's compiler.
    """
    return require(request.param)
