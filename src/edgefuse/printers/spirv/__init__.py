"""Prints a kernel as SPIR-V for Vulkan, in the text form that `spirv-as` reads."""

from edgefuse.printers.spirv.assembler import assemble
from edgefuse.printers.spirv.memory import PUSHED
from edgefuse.printers.spirv.statements import print_kernel

__all__ = ["PUSHED", "assemble", "print_kernel"]
