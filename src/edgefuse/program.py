"""A compiled graph for one device, as plain data. Sizes are expressions of the model's symbols."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from edgefuse.dtypes import Array, DType
from edgefuse.expr import Expr

Role = Literal["user", "constant", "state", "auxiliary", "virtual"]


@dataclass(frozen=True)
class Code:
    """One printed kernel. It takes `buffers` pointers and then `symbols` integers."""

    name: str
    source: str
    preamble: tuple[str, ...]
    """Declarations that the source needs; kernels built together share one copy of each."""
    buffers: int
    symbols: int
    block: tuple[int, ...]
    wide: bool
    """Whether the integers are 64-bit. On CPUs they always are."""
    images: tuple[tuple[int, DType], ...] = ()
    """The buffers that it reads as images, each with the type of a texel's four lanes."""


@dataclass(frozen=True)
class Launch:
    code: int
    tensors: tuple[int, ...]
    symbols: tuple[Expr, ...]
    grid: tuple[Expr, ...]
    """Work-groups along each axis, or CPU tasks."""
    group: int


@dataclass(frozen=True)
class Repeat:
    """Runs `steps` until `count` rounds are done or the bool tensor `condition` is false."""

    steps: tuple[Launch | Repeat, ...]
    count: Expr | None
    condition: int | None


@dataclass(frozen=True)
class TensorRecord:
    name: str
    role: Role
    dtype: DType
    shape: tuple[Expr, ...]
    nbytes: Expr
    lifetime: tuple[int, int] | None = None
    """The first and last group that need it, for a tensor in memory."""
    parent: int | None = None
    """The tensor whose memory this one is part of."""
    start: Expr | None = None
    """Bytes from the start of the parent to the first element."""


@dataclass(frozen=True)
class GroupRecord:
    name: str
    nodes: tuple[str, ...]
    flops: Expr
    traffic: Expr
    """Bytes that the group must read and write."""
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """Tensors, as are `reads`."""


@dataclass(frozen=True)
class Program:
    codes: tuple[Code, ...]
    steps: tuple[Launch | Repeat, ...]
    tensors: tuple[TensorRecord, ...]
    groups: tuple[GroupRecord, ...]
    constants: dict[int, Array]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """Inputs and outputs are dense and row-major, and each is a different tensor."""


def link(codes: tuple[Code, ...]) -> str:
    """The kernels as one translation unit."""
    preamble = dict.fromkeys(part for code in codes for part in code.preamble)
    return "\n".join([*preamble, *(code.source for code in codes)])
