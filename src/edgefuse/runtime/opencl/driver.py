"""One OpenCL device."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError, InputError
from edgefuse.host import address_of
from edgefuse.program import Code, link
from edgefuse.runtime.launches import Launches, Uses
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.opencl.capabilities import build_options, target_of
from edgefuse.runtime.opencl.launches import Kernel, OpenCLLaunches
from edgefuse.runtime.opencl.memory import OpenCLMemory, handle_of
from edgefuse.runtime.opencl.native import check, group_limit, library
from edgefuse.runtime.queued import GroupSizeError, QueuedDriver

_MOST_QUEUES = 8


class OpenCLDriver(QueuedDriver):
    backend, compiles_kernels_apart = "opencl", False

    def __init__(self, place: cl.Device | cl.CommandQueue) -> None:
        """Works in the caller's queue, or in a context of its own that it makes at first use."""
        super().__init__()
        self._given = place if isinstance(place, cl.CommandQueue) else None
        self._queues: dict[int, cl.CommandQueue] = {}
        """By thread. None is ever released, which a forked child could not do."""
        self._opening = threading.Lock()
        unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        if self._given is not None and self._given.properties & unordered:
            raise InputError("the OpenCL queue must run its commands in order")
        self.device = place.device if isinstance(place, cl.CommandQueue) else place
        self.target = target_of(self.device)
        self.name, self.vendor = self.target.name, self.device.vendor_id
        self.kind = "cpu" if self.device.type & cl.device_type.CPU else "gpu"
        self.shares_host_memory = bool(self.device.host_unified_memory)

    @property
    def queue(self) -> cl.CommandQueue:
        """This thread's, so that it waits for no other's work, and their copies overlap its own
        kernels. Memory passes between threads only once a queue has finished with it."""
        return self._given or self._queues.get(threading.get_ident()) or self._open()

    def _open(self) -> cl.CommandQueue:
        with self._opening, self.calling():
            known = list(self._queues.values())
            if len(known) >= _MOST_QUEUES:
                queue = known[len(known) % _MOST_QUEUES]
            else:
                queue = cl.CommandQueue(known[0].context if known else cl.Context([self.device]))
            self._queues[threading.get_ident()] = queue
        return queue

    @contextmanager
    def calling(self) -> Iterator[None]:
        self.refuse_after_fork()
        try:
            yield
        except cl.Error as error:
            raise DeviceError(f"{self.name}: {error}") from None

    def allocate(self, nbytes: int) -> Memory:
        self.refuse_if_too_long(nbytes)
        with self.calling():
            buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
        return OpenCLMemory(self, buffer, nbytes)

    def staging(self, nbytes: int) -> Array | None:
        if self.shares_host_memory or nbytes > self.target.max_allocation:
            return None
        buffer = cl.Buffer(self.queue.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        flags: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(self.queue, buffer, flags, 0, (nbytes,), np.dtype("u1"))
        return np.asarray(mapped)

    def send(self, source: Array, destination: Address) -> None:
        self._copy("clEnqueueWriteBuffer", destination, source)

    def fetch(self, source: Address, destination: Array) -> None:
        self._copy("clEnqueueReadBuffer", source, destination)

    def _copy(self, call: str, place: Address, array: Array) -> None:
        if array.nbytes:
            where = (self.queue.int_ptr, handle_of(place), False, place.offset, array.nbytes)
            check(getattr(library, call)(*where, address_of(array), 0, None, None), call)

    def flush(self) -> None:
        self.queue.flush()

    def finish(self) -> None:
        self.queue.finish()

    def compile(self, codes: tuple[Code, ...]) -> bytes:
        if not codes:
            return b""
        with self.calling():
            program = self._build(cl.Program(self.queue.context, link(codes)))
            for code in codes:
                limit = group_limit(program, code.name, self.device)
                if limit < math.prod(code.block):
                    raise GroupSizeError(code.name, math.prod(code.block), limit)
            return bytes(program.binaries[program.devices.index(self.device)])

    def load(self, binaries: Sequence[bytes], codes: tuple[Code, ...]) -> Sequence[Kernel]:
        if not codes:
            return []
        with self.calling():
            program = self._build(cl.Program(self.queue.context, [self.device], list(binaries)))
        return [Kernel(code, program) for code in codes]

    def _build(self, program: cl.Program) -> cl.Program:
        # Some drivers log remarks on every build, and pyopencl makes a warning of any log.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            # False turns off pyopencl's own disk cache.
            program.build(build_options(self.device), [self.device], cache_dir=False)  # type: ignore[arg-type]
        return program

    def launches(self, kernels: Sequence[Kernel], uses: Uses = ()) -> Launches:
        return OpenCLLaunches(self, kernels)
