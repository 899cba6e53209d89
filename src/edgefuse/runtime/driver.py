"""What a backend's runtime provides. The layers that use it are shared by all backends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from edgefuse.dtypes import Array
from edgefuse.program import Code, Loop
from edgefuse.target import Target

if TYPE_CHECKING:
    from edgefuse.runtime.sharing import Sharing


class Memory(ABC):
    """One allocation on a device. It is freed when the last reference to it goes."""

    nbytes: int

    @abstractmethod
    def read(self, offset: int, into: Array) -> None:
        """Fills the C-contiguous array from byte `offset`, and waits for that."""

    @abstractmethod
    def write(self, offset: int, data: Array) -> None:
        """Copies the C-contiguous array to byte `offset`, and waits for that."""


@dataclass(frozen=True)
class Address:
    memory: Memory
    offset: int = 0


@dataclass(frozen=True)
class Port:
    """An input or output of a program, which each run supplies anew."""

    position: int
    nbytes: int
    is_output: bool


@dataclass(frozen=True)
class Call:
    code: int
    buffers: tuple[Address | Port, ...]
    symbols: tuple[int, ...]
    grid: tuple[int, ...]
    """Work-groups along each axis, or CPU tasks; never zero."""


Step: TypeAlias = Call | Loop[Call, int, Address]

Argument: TypeAlias = Array | Address
"""For a port: a dense, aligned host array, or dense memory of this device at `Driver.alignment`."""


class Replay(ABC):
    """Launches bound beforehand. One thread uses it at a time."""

    @abstractmethod
    def run(self, arguments: Sequence[Argument]) -> None:
        """Runs every call, and returns once the outputs are complete. Allocates nothing."""

    @abstractmethod
    def profile(self, arguments: Sequence[Argument]) -> list[float]:
        """Runs like `run`; returns the device's seconds for each Call, in the order written."""


class Driver(ABC):
    """One device. Every failure of the driver beneath is a DeviceError with its message."""

    backend: str
    name: str
    kind: Literal["cpu", "gpu"]
    target: Target
    alignment: int = 16
    """What kernels assume of the start of a tensor, in bytes."""
    sharing: Sharing | None = None
    """Made by `sharing_of`, at first use."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    def upload(self, data: Array) -> Memory:
        """Memory that holds a constant. It may be the C-contiguous array's own."""
        memory = self.allocate(data.nbytes)
        memory.write(0, data)
        return memory

    @abstractmethod
    def compile(self, codes: tuple[Code, ...]) -> bytes:
        """Machine code for `load`, valid for this target and version only."""

    @abstractmethod
    def load(self, binary: bytes, codes: tuple[Code, ...]) -> Any:
        """A module for `record`, which several threads may share."""

    @abstractmethod
    def record(
        self, module: Any, calls: Sequence[Step], ports: Sequence[Port], threads: int
    ) -> Replay:
        """Binds the calls. The result keeps the module and every Address alive."""
