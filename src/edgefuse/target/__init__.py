"""What a device can do, as data. The compiler sees a `Target` and never the device."""

from edgefuse.target.capabilities import REFERENCE, Dialect, MatrixShape, Target
from edgefuse.target.named import NAMED, runnable_on
from edgefuse.target.processors import processor_target

__all__ = [
    "NAMED",
    "REFERENCE",
    "Dialect",
    "MatrixShape",
    "Target",
    "processor_target",
    "runnable_on",
]
