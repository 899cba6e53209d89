"""Spell Kernel IR in the language of each backend."""

from __future__ import annotations

from edgefuse.kernel import ir
from edgefuse.printers import c, llvm, spirv
from edgefuse.program import Code
from edgefuse.target import Target

_PRINTERS = {
    "llvm": llvm.print_kernel,
    "opencl": c.print_kernel,
    "cuda": c.print_kernel,
    "spirv": spirv.print_kernel,
}


def print_kernel(kernel: ir.Kernel, target: Target) -> Code:
    return _PRINTERS[target.dialect](kernel, target)
