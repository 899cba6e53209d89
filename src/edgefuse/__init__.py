"""edgefuse runs .tflite, .onnx, .tosa and .circle models as a few fused kernels in one arena.

Only the names here, and the modules of `edgefuse.compat`, are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgefuse.api.arena import Arena
from edgefuse.api.compiling import compile, targets
from edgefuse.api.device import Device, device, devices
from edgefuse.api.loading import load
from edgefuse.api.model import Model
from edgefuse.api.tensor import Mapping, Tensor
from edgefuse.compiler.module import Module
from edgefuse.errors import DeviceError, Error, InputError, InternalError, ModelError

if TYPE_CHECKING:
    from edgefuse import ops
    from edgefuse.sketch.builder import Builder
    from edgefuse.sketch.custom import host_op

__version__ = "0.1.0"
__all__ = [
    "Arena", "Builder", "Device", "DeviceError", "Error", "InputError", "InternalError",
    "Mapping", "Model", "ModelError", "Module", "Tensor", "compile", "device", "devices",
    "host_op", "load", "ops", "targets",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """These need the operator library, which a program that only runs models never imports."""
    if name == "ops":
        return import_module("edgefuse.ops")
    if name in ("Builder", "host_op"):
        module = import_module(
            "edgefuse.sketch.builder" if name == "Builder" else "edgefuse.sketch.custom"
        )
        return getattr(module, name)
    raise AttributeError(f"module 'edgefuse' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
