"""edgefuse runs .tflite, .onnx, .tosa and .circle models as a few fused kernels in one arena.

Only the names here, and the modules of `edgefuse.compat`, are public.
"""

from edgefuse.api.arena import Arena
from edgefuse.api.device import Device, device, devices
from edgefuse.api.loading import load
from edgefuse.api.model import Model
from edgefuse.api.tensor import Mapping, Tensor
from edgefuse.errors import DeviceError, Error, InputError, ModelError

__version__ = "0.1.0"
__all__ = [
    "Arena", "Device", "DeviceError", "Error", "InputError", "Mapping", "Model", "ModelError",
    "Tensor", "device", "devices", "load",
]  # fmt: skip
