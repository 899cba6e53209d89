"""The names by which pickles from release 0.1.0 refer to `edgefuse.sketch.custom`."""

from edgefuse.sketch.custom import HostOp, call_custom

__all__ = ["HostOp", "call_custom"]
