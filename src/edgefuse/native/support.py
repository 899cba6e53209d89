"""The native code that is not a kernel: `walker.ll` and `formulas.ll`, as one object file."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.resources import files

from edgefuse.locks import once
from edgefuse.native.jit import Library, generate
from edgefuse.native.processor import host_target
from edgefuse.target import Target, processor_target

POOL_WORDS = 64 + 8 * 2048
"""Of a pool of threads, with a claim for each of a kernel's tasks."""
_LINUX_MONOTONIC, _MACOS_MONOTONIC = 1, 6


def source_for(triple: str) -> str:
    names = "walker.ll", "formulas.ll", "windows.ll" if "windows" in triple else "posix.ll"
    source = "\n".join(files(__package__).joinpath(x).read_text(encoding="utf-8") for x in names)
    relax = "llvm.x86.sse2.pause()" if triple.startswith("x86") else "llvm.donothing()"
    clock = _MACOS_MONOTONIC if "apple" in triple else _LINUX_MONOTONIC
    source = source.replace("  RELAX", f"  call void @{relax}").replace("MONOTONIC", str(clock))
    return f"{source}\ndeclare void @{relax}"


def baseline(triple: str) -> Target:
    """It uses no optional instruction, so its code suits every processor of the triple."""
    # Atomics would otherwise be calls into libgcc, which a process need not have loaded.
    return processor_target(triple, "", "-outline-atomics" if triple.startswith("aarch64") else "")


@cache
def machine_code(triple: str) -> bytes:
    return generate(source_for(triple), baseline(triple))


@once
def library(read: Callable[[str], bytes] = machine_code) -> Library:
    """The code in this process. The first caller may `read` it from a cache."""
    loaded = Library([read(host_target().triple)])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))  # Workers run it until the process ends.
    return loaded
