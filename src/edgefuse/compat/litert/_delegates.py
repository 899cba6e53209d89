"""A delegate becomes a choice of backends. No library is loaded."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from edgefuse.compat._backends import why_missing
from edgefuse.compat._errors import LoadError, raising
from edgefuse.compat.armnn._runtime import preferred_backends


@dataclass(frozen=True)
class Delegate:
    backends: tuple[str, ...]


def load_delegate(library: str, options: Mapping[str, str] | None = None) -> Delegate:
    """For Arm NN's delegate, with its "backends" option, and for the GPU delegate."""
    name = os.path.basename(library).lower()
    if "armnn" in name:
        names = (options or {}).get("backends", "CpuAcc").replace(" ", "").split(",")
        with raising(LoadError):
            backends, messages = preferred_backends(names)
        for message in messages:
            warnings.warn(message, stacklevel=2)
        return Delegate(tuple(backends))
    if "gpu" not in name:
        raise LoadError(
            f"edgefuse has no backend in place of the delegate {library}. Leave it out, and "
            "edgefuse picks the fastest of its own"
        )
    if reason := why_missing("opencl"):
        raise LoadError(f"{library} stands for the opencl backend, but {reason}")
    return Delegate(("opencl", "cpu"))
