"""Launches as CUDA graphs. A run with no loop that depends on data or on a size is one graph."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from edgefuse.program import Code
from edgefuse.runtime.cuda.memory import pointer_of
from edgefuse.runtime.cuda.native import STREAM, api, call
from edgefuse.runtime.launches import Launches, Play
from edgefuse.runtime.memory import Address

Release = Callable[[object, Callable[[Any], Any], Any], None]
"""Takes an owner, a function and a handle, which the function frees once the owner has gone."""

_LARGE_GROUP = 256

# CUDA 13 dropped the suffix from the form that takes the kind of each edge.
_add_edges = getattr(api, "cuGraphAddDependencies_v2", api.cuGraphAddDependencies)


@dataclass(frozen=True, eq=False)
class Kernel:
    code: Code
    function: Any
    units: int
    resident: int
    """How many of its work-groups each of the compute `units` can hold."""


class _Arguments:
    """One call as CUDA describes it. A graph copies the description when it is given it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, count = kernel, kernel.code.buffers + bool(kernel.code.symbols)
        self.words = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self.words)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self.node = node = api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = kernel.function, ctypes.addressof(self._pointers)
        node.blockDimX, node.blockDimY, node.blockDimZ = (*kernel.code.block, 1, 1)[:3]
        node.sharedMemBytes = kernel.code.local_bytes
        self.version = 0

    def add_to(self, graph: Any, after: list[Any]) -> Any:
        return call(api.cuGraphAddKernelNode, graph, after, len(after), self.node)

    @property
    def groups(self) -> int:
        return int(self.node.gridDimX * self.node.gridDimY * self.node.gridDimZ)


def crowding(first: Kernel, running: int, second: Kernel, groups: int) -> float:
    """If `second` starts while `first` has these work-groups `running`: how many times its fair
    share of its `groups` the busiest compute unit gets. The GPU fills the emptiest units first."""
    units = first.units
    emptier = -min(running, units * first.resident) % units
    if not emptier:
        return 1
    heap = min(-(-second.resident // first.resident), -(-groups // emptier))
    return max(heap / -(-groups // units), 1)


def _may_start_early(before: _Arguments, after: _Arguments) -> bool:
    """That saves a microsecond, and may cost several. Small work-groups mind a crowd less."""
    is_small = math.prod(after.kernel.code.block) < _LARGE_GROUP
    return crowding(before.kernel, before.groups, after.kernel, after.groups) <= 2 + 2 * is_small


class _Graph:
    """It brings its nodes up to date when it is launched, so an idle graph costs nothing."""

    def __init__(self, launches: CudaLaunches, calls: Sequence[_Arguments]) -> None:
        self._clock, self._version = launches.clock, launches.clock.value
        graph = call(api.cuGraphCreate, 0)
        launches.release_with(self, api.cuGraphDestroy, graph)
        nodes: list[Any] = []
        edge = api.CUgraphEdgeData()
        edge.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = int(api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        for n, arguments in enumerate(calls):
            is_early = n > 0 and launches.overlap and _may_start_early(calls[n - 1], arguments)
            nodes.append(arguments.add_to(graph, [] if is_early else nodes[-1:]))
            if is_early:
                call(_add_edges, graph, nodes[-2:-1], nodes[-1:], [edge], 1)
        self._executable = call(api.cuGraphInstantiate, graph, 0)
        launches.release_with(self, api.cuGraphExecDestroy, self._executable)
        self._nodes = list(zip(nodes, calls, strict=True))

    def launch(self) -> None:
        if self._version != self._clock.value:
            for node, arguments in self._nodes:
                if arguments.version > self._version:
                    call(api.cuGraphExecKernelNodeSetParams, self._executable, node, arguments.node)
            self._version = self._clock.value
        call(api.cuGraphLaunch, self._executable, STREAM)


class CudaLaunches(Launches):
    def __init__(self, kernels: Sequence[Kernel], release_with: Release, overlap: bool) -> None:
        """With `overlap`, a kernel may start while the one before it runs."""
        self.release_with, self.overlap = release_with, overlap
        self.clock = ctypes.c_int64()
        """Counts the changes of calls."""
        self._calls = list(map(_Arguments, kernels))

    def bind(self, number: int, buffers: Sequence[Address]) -> None:
        self._changed(number).words[:] = list(map(pointer_of, buffers))

    def set_grid(self, number: int, grid: Sequence[int]) -> None:
        node = self._changed(number).node
        node.gridDimX, node.gridDimY, node.gridDimZ = grid

    def _changed(self, number: int) -> _Arguments:
        self._calls[number].version = self.clock.value = self.clock.value + 1
        return self._calls[number]

    def batch(self, numbers: Sequence[int]) -> Play:
        return _Graph(self, [self._calls[number] for number in numbers]).launch

    def time(self, numbers: Sequence[int]) -> list[float]:
        # In a graph, so that no kernel waits for the host to launch it.
        with ExitStack() as owned:
            graph = call(api.cuGraphCreate, 0)
            owned.callback(api.cuGraphDestroy, graph)
            events: list[Any] = []
            last: list[Any] = []
            for number in (None, *numbers):
                if number is not None:
                    last = [self._calls[number].add_to(graph, last)]
                events.append(call(api.cuEventCreate, 0))
                owned.callback(api.cuEventDestroy, events[-1])
                last = [call(api.cuGraphAddEventRecordNode, graph, last, len(last), events[-1])]
            executable = call(api.cuGraphInstantiate, graph, 0)
            owned.callback(api.cuGraphExecDestroy, executable)
            for step in (api.cuGraphUpload, api.cuGraphLaunch):
                call(step, executable, STREAM)
                call(api.cuStreamSynchronize, STREAM)
            return [call(api.cuEventElapsedTime, *pair) * 1e-3 for pair in pairwise(events)]
