"""ONNX Runtime's inference API: `import edgefuse.compat.onnxruntime as ort`."""

from edgefuse.compat.onnxruntime import _names, capi
from edgefuse.compat.onnxruntime._names import *  # noqa: F403
from edgefuse.compat.onnxruntime._process import VERSION

__version__ = version = VERSION
package_name, cuda_version = "onnxruntime", ""
__all__ = ["capi", "cuda_version", "package_name", "version"]
__all__ += _names.__all__
