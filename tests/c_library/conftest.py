import shutil
from pathlib import Path

import pytest

import edgefuse as ef
from conformance.c_program import Program, build, missing_tools
from tests.backends import require


def require_tools(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def require_opencl():
    require("opencl")
    if not Path("/usr/include/CL/cl.h").exists():
        pytest.skip("OpenCL's headers are not installed")


@pytest.fixture(params=["host", "opencl"])
def target(request):
    """Each kind of library in turn."""
    if request.param == "opencl":
        require_opencl()
    return request.param


@pytest.fixture
def exported(tmp_path):
    """Makes a running program of a model."""

    def start(source, target="host", **options):
        module = ef.compile(source, target, **options)
        require_tools(*missing_tools(module.target))
        return Program(module, build(module, tmp_path))

    return start
