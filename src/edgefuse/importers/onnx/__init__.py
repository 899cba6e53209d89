"""The ONNX importer."""

from edgefuse.importers.onnx.model import open_model

__all__ = ["open_model"]
