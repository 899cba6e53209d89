"""The `opencl` backend's runtime."""

from edgefuse.runtime.opencl.driver import OpenCLDriver
from edgefuse.runtime.opencl.search import drivers

__all__ = ["OpenCLDriver", "drivers"]
