"""The native code that is not a kernel: `walker.ll` and `formulas.ll`, as one object file."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from functools import cache
from importlib.resources import files

from edgefuse.locks import once
from edgefuse.native.jit import Library, generate
from edgefuse.native.processor import host_target
from edgefuse.target import processor_target

_LINUX_MONOTONIC = 1


@cache
def machine_code(triple: str) -> bytes:
    """It uses no optional instruction, so it suits every processor of the triple."""
    source = "\n".join(
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("walker.ll", "formulas.ll")
    )
    relax = "llvm.x86.sse2.pause()" if triple.startswith("x86") else "llvm.donothing()"
    clock = _LINUX_MONOTONIC if "linux" in triple else time.CLOCK_MONOTONIC
    source = source.replace("  RELAX", f"  call void @{relax}").replace("MONOTONIC", str(clock))
    # Atomics would otherwise be calls into libgcc, which a process need not have loaded.
    features = "-outline-atomics" if triple.startswith("aarch64") else ""
    return generate(f"{source}\ndeclare void @{relax}", processor_target(triple, "", features))


@once
def library(read: Callable[[str], bytes] = machine_code) -> Library:
    """The code in this process. The first caller may `read` it from a cache."""
    loaded = Library([read(host_target().triple)])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))  # Workers run it until the process ends.
    return loaded
