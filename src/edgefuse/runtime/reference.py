"""The `reference` backend. Its one kernel for each stage interprets that stage's graph in NumPy."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.locks import once
from edgefuse.program import Code, Interpreted
from edgefuse.quotas import free_memory, refuse_if_over
from edgefuse.runtime.driver import Argument, Buffers, Call, Driver, Numbers, Port, Replay, Step
from edgefuse.runtime.host_driver import HostDriver, HostMemory
from edgefuse.runtime.memory import Address
from edgefuse.target import REFERENCE


class _Interpreter(Replay):
    def __init__(self, code: Interpreted, call: Call) -> None:
        self._graph, self._variables = code.graph, code.variables
        self._symbols = Numbers(call.symbols)

    def resize(self, registers: Array, arena: Buffers) -> None:
        self._symbols.update(registers)

    def run(self, arguments: Sequence[Argument]) -> None:
        from edgefuse.graph.primitives import View
        from edgefuse.reference import extents, run_graph

        graph = self._graph
        sizes = dict(zip(self._variables, self._symbols.values.tolist(), strict=True))
        stored = [y for node in graph.nodes if not isinstance(node.op, View) for y in node.outputs]
        largest = max(extents([y.nbytes for y in (*stored, *graph.outputs)], sizes))
        refuse_if_over(largest, free_memory, "a tensor of the model", "the host")
        arrays = [
            _array(argument, extents(x.shape, sizes), x.dtype.numpy)
            for argument, x in zip(arguments, (*graph.inputs, *graph.outputs), strict=True)
        ]
        count = len(graph.inputs)
        for y, result in zip(arrays[count:], run_graph(graph, arrays[:count], sizes), strict=True):
            y[...] = result

    def profile(self, arguments: Sequence[Argument]) -> list[float]:
        start = time.perf_counter()
        self.run(arguments)
        return [time.perf_counter() - start]


def _array(argument: Argument, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if not isinstance(argument, Address):
        return argument
    assert isinstance(argument.memory, HostMemory)
    return np.ndarray(shape, dtype, argument.memory.data[argument.offset :])


class ReferenceDriver(HostDriver):
    backend, compiles_kernels_apart = "reference", False

    def compile(self, codes: tuple[Code, ...]) -> bytes:
        return b""

    def load(self, binaries: Sequence[bytes], codes: tuple[Code, ...]) -> Sequence[Code]:
        return codes

    def record(
        self,
        kernels: Sequence[Interpreted],
        steps: Sequence[Step],
        ports: Sequence[Port],
        threads: int,
    ) -> Replay:
        (call,) = steps
        assert isinstance(call, Call)
        return _Interpreter(kernels[call.code], call)


@once
def drivers() -> list[Driver]:
    return [ReferenceDriver(REFERENCE)]
