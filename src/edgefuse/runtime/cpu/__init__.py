"""The `cpu` backend: LLVM code generation, and native threads that walk a program's steps."""

from edgefuse.runtime.cpu.driver import CpuDriver, HostMemory, drivers

__all__ = ["CpuDriver", "HostMemory", "drivers"]
