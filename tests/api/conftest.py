import pytest

import edgefuse as ef
from tests.api.devices import DEVICES, make_device


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    """Each device under test, and OpenCL's once more as if it had memory of its own."""
    return make_device(request.param)


@pytest.fixture(scope="session")
def doubler(device):
    """A model on `device` that takes and gives float32 tensors of four axes."""
    b = ef.Builder()
    b.output("y", b.input("x", (None,) * 4) * 2 + 1)
    return ef.load(b.graph(), device)
