"""The names by which pickles from release 0.1.0 refer to `edgefuse.sketch.builder`."""

from edgefuse.sketch.builder import Sketch, _Call, _Number, _Step

__all__ = ["Sketch", "_Call", "_Number", "_Step"]
