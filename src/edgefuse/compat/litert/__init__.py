"""LiteRT's and TensorFlow Lite's interpreter: `from edgefuse.compat.litert import Interpreter`."""

from edgefuse.compat.litert._delegates import Delegate, load_delegate
from edgefuse.compat.litert._interpreter import Interpreter, OpResolverType, SignatureRunner

__all__ = ["Delegate", "Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
