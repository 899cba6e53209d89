"""The `cpu` backend: kernels from LLVM, and native threads that walk a program's steps."""

from edgefuse.runtime.cpu.driver import CpuDriver, drivers

__all__ = ["CpuDriver", "drivers"]
