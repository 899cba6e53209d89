"""Launches as CUDA graphs. A run with no loop that depends on data is one graph."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from edgefuse.runtime.cuda.memory import pointer_of
from edgefuse.runtime.cuda.native import STREAM, api, call
from edgefuse.runtime.driver import Address, Call
from edgefuse.runtime.launches import Launches, Play

if TYPE_CHECKING:
    from edgefuse.runtime.cuda.driver import CudaDriver, Module

# CUDA 13 dropped the suffix from the form that takes the kind of each edge.
_add_edges = getattr(api, "cuGraphAddDependencies_v2", api.cuGraphAddDependencies)


class CudaLaunches(Launches):
    def __init__(self, driver: CudaDriver, module: Module, calls: Sequence[Call]) -> None:
        self.driver, self._module, self._calls = driver, module, calls
        self._pointers: dict[int, list[int]] = {}
        self._nodes: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)
        """For each call, the graphs and nodes that make it."""

    def _with_parameters(self, number: int, use: Callable[[Any], Any]) -> Any:
        """Gives `use` the description of a call, which is valid only until it returns."""
        launch = self._calls[number]
        code = self._module.codes[launch.code]
        values: list[Any] = list(map(ctypes.c_uint64, self._pointers[number]))
        values += map(ctypes.c_int64 if code.wide else ctypes.c_int32, launch.symbols)
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        node = api.CUDA_KERNEL_NODE_PARAMS()
        node.func = self._module.functions[launch.code]
        node.gridDimX, node.gridDimY, node.gridDimZ = (*launch.grid, 1, 1)[:3]
        node.blockDimX, node.blockDimY, node.blockDimZ = (*code.block, 1, 1)[:3]
        node.kernelParams = ctypes.addressof(pointers)
        return use(node)

    def _add_kernel(self, graph: Any, number: int, after: list[Any]) -> Any:
        add = partial(call, api.cuGraphAddKernelNode, graph, after, len(after))
        return self._with_parameters(number, add)

    def batch(self, numbers: Sequence[int]) -> Play:
        driver = self.driver
        graph = call(api.cuGraphCreate, 0)
        driver.release_with(self, api.cuGraphDestroy, graph)
        nodes: list[Any] = []
        for number in numbers:
            after = [] if driver.target.overlaps_launches else nodes[-1:]
            nodes.append(self._add_kernel(graph, number, after))
        if driver.target.overlaps_launches and len(nodes) > 1:
            edge = api.CUgraphEdgeData()
            edge.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = int(api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            count = len(nodes) - 1
            call(_add_edges, graph, nodes[:-1], nodes[1:], [edge] * count, count)
        executable = call(api.cuGraphInstantiate, graph, 0)
        driver.release_with(self, api.cuGraphExecDestroy, executable)
        for number, node in zip(numbers, nodes, strict=True):
            self._nodes[number].append((executable, node))
        return partial(call, api.cuGraphLaunch, executable, STREAM)

    def bind(self, number: int, buffers: Sequence[Address]) -> None:
        self._pointers[number] = list(map(pointer_of, buffers))
        for executable, node in self._nodes[number]:
            update = partial(call, api.cuGraphExecKernelNodeSetParams, executable, node)
            self._with_parameters(number, update)

    def time(self, numbers: Sequence[int]) -> list[float]:
        # In a graph, so that no kernel waits for the host to launch it.
        with ExitStack() as owned:
            graph = call(api.cuGraphCreate, 0)
            owned.callback(api.cuGraphDestroy, graph)
            events: list[Any] = []
            last: list[Any] = []
            for number in (None, *numbers):
                if number is not None:
                    last = [self._add_kernel(graph, number, last)]
                events.append(call(api.cuEventCreate, 0))
                owned.callback(api.cuEventDestroy, events[-1])
                last = [call(api.cuGraphAddEventRecordNode, graph, last, len(last), events[-1])]
            executable = call(api.cuGraphInstantiate, graph, 0)
            owned.callback(api.cuGraphExecDestroy, executable)
            call(api.cuGraphUpload, executable, STREAM)
            self.driver.finish()
            call(api.cuGraphLaunch, executable, STREAM)
            self.driver.finish()
            return [call(api.cuEventElapsedTime, *pair) * 1e-3 for pair in pairwise(events)]
