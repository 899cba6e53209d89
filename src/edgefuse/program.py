"""A compiled graph for one device, as plain data. Sizes are expressions of the model's symbols."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from edgefuse.dtypes import Array, DType
from edgefuse.expr import Expr, variables

if TYPE_CHECKING:
    from edgefuse.graph import Graph

Role = Literal["user", "constant", "state", "auxiliary", "virtual"]
Work = TypeVar("Work")
Count = TypeVar("Count")
Flag = TypeVar("Flag")


@dataclass(frozen=True)
class Code:
    """One printed kernel. It takes `buffers` pointers and then `symbols` integers.

    On a GPU the integers, if there are any, are behind one more pointer, 64 bits apart.
    """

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
    local_bytes: int = 0
    """Local memory that the source does not declare, and that each launch must ask for."""


@dataclass(frozen=True, kw_only=True)
class Interpreted(Code):
    """For `reference`: a kernel that has a graph in place of source."""

    graph: Graph
    variables: tuple[Expr, ...]
    """The symbols that it takes."""


@dataclass(frozen=True)
class Launch:
    code: int
    tensors: tuple[int, ...]
    symbols: tuple[Expr, ...]
    grid: tuple[Expr, ...]
    """Work-groups along each axis, or CPU tasks. A launch with none is skipped."""
    group: int
    may_overrun: bool = False
    """Whether work-groups past the end of the grid's first axis do nothing."""


@dataclass(frozen=True)
class Loop(Generic[Work, Count, Flag]):
    """Runs `steps` until `count` rounds are done, or the bool tensor `condition` is false.

    The loop of the graph keeps this shape to the end. Only what it repeats changes: groups, then
    launches, then a driver's calls.
    """

    steps: Sequence[Work | Loop[Work, Count, Flag]]
    count: Count | None
    condition: Flag | None


def leaves(steps: Iterable[Work | Loop[Work, Any, Any]]) -> Iterator[Work]:
    """The steps that are not loops, those inside loops included, each once."""
    for step in steps:
        if isinstance(step, Loop):
            yield from leaves(step.steps)  # type: ignore[misc]
        else:
            yield step


Step: TypeAlias = Launch | Loop[Launch, Expr, int]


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
    arithmetic: str
    """Whose peak bounds it: `float`, `integer`, or a tensor core's instruction, as `mma.f16`."""
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """Tensors, as are `reads`."""


@dataclass(frozen=True)
class Program:
    codes: tuple[Code, ...]
    steps: tuple[Step, ...]
    tensors: tuple[TensorRecord, ...]
    groups: tuple[GroupRecord, ...]
    constants: dict[int, Array]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """Inputs and outputs are dense and row-major, and each is a different tensor. The program
    writes to an input only if that is a variable which it updates in place."""
    conditions: tuple[Expr, ...] = ()
    """What must hold of the sizes, for 32-bit indices to reach every element."""
    offsets: dict[int, int] = field(default_factory=dict)
    """For each tensor of the arena, its place at typical sizes."""
    digests: dict[int, str] = field(default_factory=dict)
    """For each constant, the name of its bytes. Equal ones are stored once."""

    @cached_property
    def symbols(self) -> tuple[Expr, ...]:
        """All that its sizes depend on."""
        extents = dict.fromkeys(size for tensor in self.tensors for size in tensor.shape)
        return tuple(variables(*extents, *_sizes(self.steps)))


def _sizes(steps: Iterable[Step]) -> Iterator[Expr]:
    for step in steps:
        if isinstance(step, Launch):
            yield from (*step.symbols, *step.grid)
        else:
            yield from (*_sizes(step.steps), *(() if step.count is None else (step.count,)))


class Workload(NamedTuple):
    """A rough count of a run's work."""

    float_operations: int
    integer_operations: int
    launches: int


def link(codes: tuple[Code, ...]) -> str:
    """The kernels as one translation unit."""
    preamble = dict.fromkeys(part for code in codes for part in code.preamble)
    return "\n".join([*preamble, *(code.source for code in codes)])
