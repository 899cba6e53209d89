"""The names by which pickles from release 0.1.0 refer to `edgefuse.sketch.values`."""

from edgefuse.sketch.values import _elementwise, _indexed, _signed

__all__ = ["_elementwise", "_indexed", "_signed"]
