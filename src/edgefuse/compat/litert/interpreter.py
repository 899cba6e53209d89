"""The module in which `ai_edge_litert` and `tflite_runtime` keep these names."""

from edgefuse.compat.litert._delegates import Delegate, load_delegate
from edgefuse.compat.litert._interpreter import (
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
)

__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]
