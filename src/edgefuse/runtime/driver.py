"""What a backend's runtime provides. The layers that use it are shared by all backends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.native.formulas import Register
from edgefuse.program import Code, Loop
from edgefuse.runtime.memory import Address, Memory
from edgefuse.target import Target

Number: TypeAlias = int | Register
"""A constant, or one that depends on the sizes: `Replay.resize` gives those."""


@dataclass(frozen=True)
class Port:
    """An input or output of a program, which each run supplies anew."""

    position: int
    nbytes: Number
    is_output: bool
    is_updated: bool = False
    """Whether it is a variable that changes in place, and so is always the device's memory."""


@dataclass(frozen=True)
class Slice:
    """A tensor in the arena."""

    offset: Register


class Use(NamedTuple):
    """What a call does with a buffer. The default assumes the worst."""

    is_written: bool = True
    nbytes: int | None = None
    """None if it depends on the sizes."""
    lifetime: tuple[int, int] | None = None
    """For a tensor of the arena."""


@dataclass(frozen=True)
class Call:
    code: int
    buffers: tuple[Address | Slice | Port, ...]
    symbols: tuple[Number, ...]
    grid: tuple[Number, ...]
    """Work-groups along each axis, or CPU tasks. With none, the call is skipped."""
    uses: tuple[Use | None, ...] = ()
    """For each buffer, if they are known. A constant has None."""


class Buffers(NamedTuple):
    """An arena's allocations. A slice's offset counts as if they lay `cap` bytes apart."""

    memories: Sequence[Memory]
    cap: int


class Numbers:
    """Numbers side by side in one array, which follows the registers."""

    def __init__(self, numbers: Sequence[Number]) -> None:
        self.values = np.array([0 if isinstance(x, Register) else x for x in numbers], np.int64)
        varying = [(n, x.number) for n, x in enumerate(numbers) if isinstance(x, Register)]
        self._places, self._sources = np.array(varying, np.intp).reshape(-1, 2).T.copy()

    def update(self, registers: Array) -> None:
        self.values[self._places] = registers[self._sources]


Step: TypeAlias = Call | Loop[Call, Number, Address | Slice]

Idle: TypeAlias = Callable[[], None]
"""Work that a later run would otherwise have to do."""
Argument: TypeAlias = Array | Address
"""For a port: a dense, aligned host array, or dense memory of this device at `Driver.alignment`."""


class Replay(ABC):
    """Launches bound beforehand. One thread uses it at a time."""

    @abstractmethod
    def resize(self, registers: Array, arena: Buffers) -> None:
        """Gives the calls their sizes and their arena, which the caller keeps alive.

        Calls that have a register or a slice need it before they run.
        """

    @abstractmethod
    def run(self, arguments: Sequence[Argument]) -> None:
        """Runs every call, and returns once the outputs are complete. Allocates nothing."""

    def may_resize_early(self, registers: Array) -> bool:
        """Whether `resize` to these is safe from within `idle`, while the device still runs."""
        return False

    def run_beside(self, arguments: Sequence[Argument], idle: Idle) -> None:
        """Runs like `run`. If the host would only wait for the device, it first calls `idle`."""
        self.run(arguments)

    @abstractmethod
    def profile(self, arguments: Sequence[Argument]) -> list[float]:
        """Runs like `run`; returns the device's seconds for each Call, in the order written."""


class Driver(ABC):
    """One device. Every failure of the driver beneath is a DeviceError with its message."""

    backend: str
    name: str
    kind: Literal["cpu", "gpu"]
    target: Target
    vendor = 0
    """One of the numbers in `target.gpus`, or another."""
    alignment: int = 16
    """What kernels assume of the start of a tensor, in bytes."""
    is_host = False
    """Whether kernels read and write the host's arrays where they are."""
    compiles_kernels_apart = True
    """False where a build costs so much that a model's kernels should share one."""
    sharing: Any = None
    """Its class from `runtime.sharing`, which `sharing_of` makes at first use."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    def upload(self, data: Array) -> Memory:
        """Memory that holds a constant. It may be the C-contiguous array's own."""
        memory = self.allocate(data.nbytes)
        memory.write(0, data)
        return memory

    def compiler_for(self, target: Target) -> Driver:
        """The driver that builds, for this device, kernels that were printed for `target`."""
        return self

    @abstractmethod
    def compile(self, codes: tuple[Code, ...]) -> bytes:
        """Machine code for `load`, valid for this target and version only."""

    def prepare(self, codes: tuple[Code, ...]) -> Callable[[], bytes]:
        """`compile`, as a function for another thread to call."""
        return partial(self.compile, codes)

    @abstractmethod
    def load(self, binaries: Sequence[bytes], codes: tuple[Code, ...]) -> Sequence[Any]:
        """A kernel for each code, from a binary for each, or from one for all if they are not
        compiled apart. Several threads may share a kernel."""

    @abstractmethod
    def record(
        self, kernels: Sequence[Any], steps: Sequence[Step], ports: Sequence[Port], threads: int
    ) -> Replay:
        """Binds the calls. The result keeps the kernels and every Address alive."""
