"""The record of a device's capabilities. Its `repr` is part of every cache key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from edgefuse.target.costs import Costs, processor_costs

Dialect = Literal["numpy", "llvm", "opencl", "cuda", "spirv"]
DotSigns = Literal["s8s8", "u8s8", "u8u8"]


class MatrixShape(NamedTuple):
    """A product of `rows` x `depth` by `depth` x `columns` that a subgroup computes as one."""

    element: str
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class Target:
    name: str
    dialect: Dialect
    """The language that kernels are printed in. It chooses the printer, and nothing else."""
    version: str = ""
    """The driver or code generator, for cache keys. A named target has none."""

    # How kernels run
    has_work_groups: bool = False
    """Whether kernels run as a grid of work-groups, and not as tasks on a few threads."""
    compute_units: int = 1
    """For a named processor, its usual number of cores."""
    overlaps_launches: bool = False
    """Whether a kernel starts while the one before it runs, and waits for it by itself."""
    records_grids: bool = False
    """Whether a grid is part of a recording, which costs more to change than idle groups do."""
    costs: Costs = processor_costs(16)  # noqa: RUF009 (it is frozen)

    # Memory
    shares_host_memory: bool = True
    """Whether the device works in the host's memory, and not in separate memory of its own."""
    max_allocation: int = 1 << 62
    index_bits: int = 64
    """The width of an index, unless a kernel's tensors are too large for it."""

    # Types and arithmetic
    vector_bytes: int = 16
    has_float16: bool = False
    """Whether there are conversions between float16 and float32."""
    has_half_arithmetic: bool = False
    """Whether float16 can be multiplied and added as it is, at twice the rate of float32."""
    has_float64: bool = True
    has_float64_functions: bool = True
    """Whether `exp`, `sin`, the remainder and the like take float64 too, if the device has it."""
    has_int64: bool = True
    """Where it is missing, kernels compute on pairs of words."""
    has_fast_int64: bool = True
    """Whether 64-bit products and sums, which addresses are made of too, cost little."""
    has_math_library: bool = False
    """Whether the language has float32 `exp`, `tanh` and the like, fast enough to use."""
    has_fma: bool = True
    """Whether `fma` is an instruction. Where it is not, drivers emulate it slowly."""
    rounds_division: bool = True
    """Whether float32 division and square roots are correctly rounded."""
    dot4: str = ""
    """How the 8-bit dot product is spelled; empty where there is none."""
    dot_signs: tuple[DotSigns, ...] = ("s8s8",)
    """The kinds of bytes for which a GPU's dot product is one instruction."""

    # Processors, in LLVM's names
    triple: str = ""
    cpu: str = ""
    features: str = ""
    """For SPIR-V, some of `gpus.SPIRV_FEATURES`."""
    vector_registers: int = 16
    l2_bytes: int = 512 << 10
    uneven_cores: bool = False
    """Whether some cores are much slower than others, so that work must be cut finer."""

    # Work-groups
    max_group_size: int = 256
    max_group_shape: tuple[int, int, int] = (256, 256, 64)
    longest_grid: int = 0
    """A power of two. A grid of more work-groups is folded into two axes. 0 where none is."""
    busy_items: int = 256
    """Work-items that keep one compute unit busy. A driver that runs on a processor needs one."""
    local_memory_bytes: int = 16 << 10
    """The most that one work-group may have."""
    fast_local_memory: bool = False
    """Whether local memory is on the chip, so that staging tiles through it pays."""
    has_async_copies: bool = False
    """Whether a copy into local memory can go on while the work-item that started it computes."""
    max_texels: int = 0
    """The length of the longest one-dimensional image; 0 where there are no images."""

    # Subgroups: the work-items that run in step, which NVIDIA calls a warp
    subgroup_size: int = 1
    has_shuffles: bool = False
    """Whether the work-items of a subgroup can read one another's registers."""
    matrix_shapes: tuple[MatrixShape, ...] = ()
    has_warpgroups: bool = False
    """Whether four subgroups, a *warpgroup*, can multiply matrices that lie in local memory."""
    ptx: int = 0
    """The compute capability, 86 for 8.6, where kernels may hold inline PTX."""

    @property
    def backend(self) -> str:
        """The name of the backend that builds and runs its dialect."""
        named = {"numpy": "reference", "llvm": "cpu", "spirv": "vulkan"}
        return named.get(self.dialect, self.dialect)

    @property
    def runs_everything(self) -> bool:
        return self.has_float64 and self.has_float64_functions

    @property
    def label(self) -> str:
        return self.backend if self.dialect == "numpy" else f"{self.backend} ({self.name})"

    @property
    def lanes(self) -> int:
        """The 32-bit elements in a vector."""
        return self.vector_bytes // 4

    @property
    def unit_local_bytes(self) -> int:
        """What the work-groups of a compute unit share. Only CUDA lets one of them have it all."""
        return self.local_memory_bytes * (1 if self.dialect == "cuda" else 4)

    @property
    def has_dot4(self) -> bool:
        return bool(self.dot4)

    @property
    def has_tensor_cores(self) -> bool:
        return bool(self.matrix_shapes)

    def has_feature(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"


REFERENCE = Target("NumPy", "numpy")
