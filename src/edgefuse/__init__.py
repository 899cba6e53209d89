"""edgefuse runs .tflite, .onnx, .tosa and .circle models as a few fused kernels in one arena.

Only the names here, and the modules of `edgefuse.compat`, are public.
"""

from edgefuse.api.model import Model, load
from edgefuse.errors import DeviceError, Error, InputError, ModelError

__version__ = "0.1.0"
__all__ = ["DeviceError", "Error", "InputError", "Model", "ModelError", "load"]
