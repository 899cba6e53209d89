"""Runs a graph with each tensor in an allocation of its own, so that a stray access is caught:
on a CPU by the pages on either side, and on a GPU by Oclgrind."""

import ctypes
import mmap
from contextlib import closing

import numpy as np

from edgefuse import expr as E
from edgefuse.cache.code import Builds
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.program import Loop
from edgefuse.runtime.cpu import CpuDriver
from edgefuse.runtime.driver import Call
from edgefuse.runtime.host_driver import HostMemory
from edgefuse.runtime.memory import Address
from tests.traced import TracedModel

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_GUARD = 64 * mmap.PAGESIZE


class GuardedDriver(CpuDriver):
    """Its allocations touch a forbidden page, with their last byte or with their first."""

    def __init__(self, target, *, at_end):
        super().__init__(target)
        self.at_end = at_end

    def allocate(self, nbytes):
        size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, size + 2 * _GUARD), np.uint8)
        for start in (0, _GUARD + size):
            assert _mprotect(pages.ctypes.data + start, _GUARD, 0) == 0
        return HostMemory(pages[_GUARD + (size - nbytes) * self.at_end :][:nbytes])


class IsolatedModel(TracedModel):
    def __init__(self, function, drivers, options, declared=None):
        super().__init__(function, declared)
        self.drivers, self.options, self.compiled = drivers, options, {}

    def run_stage(self, graph, arrays, sizes):
        """The outputs, which each driver must give alike."""
        if id(graph) not in self.compiled:
            program = compile_graph(graph, self.drivers[0].target, self.options)
            with closing(Builds(self.drivers[0], None)) as builds:
                self.compiled[id(graph)] = program, builds.binaries(program.codes)
        first, *others = (
            _run(*self.compiled[id(graph)], driver, arrays, sizes, self.options.threads)
            for driver in self.drivers
        )
        for results in others:
            np.testing.assert_equal(results, first)
        return first


def _run(program, binary, driver, arrays, sizes, threads):
    def size(x):
        return None if x is None else E.evaluate_size(x, sizes)

    places = {}
    data = {**program.constants, **dict(zip(program.inputs, arrays, strict=True))}
    for n, tensor in enumerate(program.tensors):
        if tensor.role != "virtual" and tensor.parent is None:
            places[n] = Address(driver.allocate(size(tensor.nbytes)))
            # All ones is NaN, so reading what nothing has written spoils the answer.
            unwritten = np.full(size(tensor.nbytes), 255, np.uint8)
            places[n].memory.write(0, np.ascontiguousarray(data.get(n, unwritten)))

    def calls(steps):
        for step in steps:
            if isinstance(step, Loop):
                yield Loop(tuple(calls(step.steps)), size(step.count), places.get(step.condition))
            elif min(grid := tuple(map(size, step.grid))) > 0:
                buffers = tuple(places[n] for n in step.tensors)
                yield Call(step.code, buffers, tuple(map(size, step.symbols)), grid)

    module = driver.load(binary, program.codes)
    driver.record(module, tuple(calls(program.steps)), (), threads).run(())
    results = []
    for n in program.outputs:
        tensor = program.tensors[n]
        results.append(np.empty(tuple(map(size, tensor.shape)), tensor.dtype.numpy))
        places[n].memory.read(0, results[-1])
    return results
