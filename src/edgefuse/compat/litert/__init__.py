"""LiteRT's and TensorFlow Lite's interpreter: `from edgefuse.compat.litert import Interpreter`."""

from edgefuse.compat.litert.interpreter import *  # noqa: F403
from edgefuse.compat.litert.interpreter import __all__ as __all__
