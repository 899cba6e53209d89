"""The processor as a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from edgefuse.locks import once
from edgefuse.native import jit
from edgefuse.native.processor import host_target
from edgefuse.program import Code, link
from edgefuse.runtime.cpu.table import Kernel, Table
from edgefuse.runtime.driver import Driver, Port, Replay, Step
from edgefuse.runtime.host_driver import HostDriver
from edgefuse.target import Target


class CpuDriver(HostDriver):
    """It compiles for any processor. It runs code for the host's, or one with fewer features."""

    backend = "cpu"

    def compiler_for(self, target: Target) -> Driver:
        return self if target == self.target else CpuDriver(target)

    def compile(self, codes: tuple[Code, ...]) -> bytes:
        return self.prepare(codes)()

    def prepare(self, codes: tuple[Code, ...]) -> Callable[[], bytes]:
        return jit.prepare(link(codes), self.target)

    def load(self, binaries: Sequence[bytes], codes: tuple[Code, ...]) -> Sequence[Kernel]:
        library = jit.Library(binaries)
        return [Kernel(library.address(code.name), library) for code in codes]

    def record(
        self, kernels: Sequence[Kernel], steps: Sequence[Step], ports: Sequence[Port], threads: int
    ) -> Replay:
        return Table(kernels, steps, len(ports), threads)


@once
def drivers() -> list[Driver]:
    return [CpuDriver(host_target())]
