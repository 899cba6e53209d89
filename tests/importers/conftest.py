import pytest

from tests.backends import BACKENDS, require


@pytest.fixture(params=[name for name in BACKENDS if name != "opencl"] or BACKENDS)
def quick_backend(request):
    """For tests of what the importer builds, which is the same for every backend.

    Most of their time on OpenCL would go to the driver's compiler, so they run there only when it
    is the one backend under test.
    """
    return require(request.param)
