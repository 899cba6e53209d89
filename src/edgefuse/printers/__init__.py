"""Spell Kernel IR in the language of each backend."""

from __future__ import annotations

from edgefuse.kernel import ir
from edgefuse.printers import c, llvm
from edgefuse.program import Code
from edgefuse.target import Target


def print_kernel(kernel: ir.Kernel, target: Target) -> Code:
    printer = c.print_kernel if target.has_work_groups else llvm.print_kernel
    return printer(kernel, target)
