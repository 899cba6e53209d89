"""Drop-ins for other runtimes' Python packages: `litert`, `onnxruntime` and `armnn`."""

from edgefuse.compat._takeover import install

__all__ = ["install"]
