"""What a device can do. The compiler sees this record and never the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Dialect = Literal["numpy", "llvm", "opencl", "cuda"]


@dataclass(frozen=True)
class Target:
    name: str
    dialect: Dialect
    version: str = ""
    """The driver or code generator, for cache keys."""
    vector_bytes: int = 16
    has_float64: bool = True
    max_allocation: int = 1 << 62
    dot4: str = ""
    """How the 8-bit dot product is spelled; empty where there is none."""

    # Processors
    triple: str = ""
    cpu: str = ""
    features: str = ""
    vector_registers: int = 16
    l2_bytes: int = 512 << 10
    uneven_cores: bool = False
    """Whether some cores are much slower than others, so that work must be cut finer."""

    # GPUs
    compute_units: int = 1
    busy_items: int = 256
    """Work-items that keep one compute unit busy. A driver that runs on a processor needs one."""
    max_group_size: int = 256
    max_group_shape: tuple[int, int, int] = (256, 256, 64)
    local_memory_bytes: int = 16 << 10
    fast_local_memory: bool = False
    """Whether local memory is on the chip, so that staging tiles through it pays."""
    has_fma: bool = True
    """Whether `fma` is an instruction. Where it is not, drivers emulate it slowly."""
    rounds_division: bool = True
    """Whether float32 division and square roots are correctly rounded."""
    max_texels: int = 0
    """The length of the longest one-dimensional image; 0 where there are no images."""
    ptx: int = 0
    """The compute capability, 86 for 8.6, where kernels may hold inline PTX."""

    @property
    def lanes(self) -> int:
        """The 32-bit elements in a vector."""
        return self.vector_bytes // 4

    @property
    def has_work_groups(self) -> bool:
        """Whether kernels run as a grid of work-items, and not as tasks on a few threads."""
        return self.dialect in ("opencl", "cuda")

    @property
    def has_dot4(self) -> bool:
        return bool(self.dot4)

    @property
    def has_tensor_cores(self) -> bool:
        """Whether there are the `mma` and `copy_async` instructions."""
        return self.ptx >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel starts while the one before it runs, and waits for it by itself."""
        return self.dialect == "cuda" and self.ptx >= 90

    def has_feature(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"


REFERENCE = Target("NumPy", "numpy")
