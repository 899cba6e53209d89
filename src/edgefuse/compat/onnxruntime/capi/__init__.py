"""The real package's inner modules, from which applications import exceptions and classes.

They define nothing, so it does no harm that `onnxruntime.capi` is a second import of these files.
"""

from edgefuse.compat.onnxruntime.capi import (
    _pybind_state,
    onnxruntime_inference_collection,
    onnxruntime_pybind11_state,
)

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
