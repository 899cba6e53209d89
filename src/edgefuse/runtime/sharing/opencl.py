"""OpenCL buffers, host memory and dma-bufs as tensors."""

from __future__ import annotations

import ctypes
import mmap
import tempfile
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError, InputError
from edgefuse.host import CACHE_LINE, PAGE, as_bytes, host_bytes
from edgefuse.runtime import dlpack
from edgefuse.runtime.dma_buf import is_dma_buf
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.opencl.driver import OpenCLDriver
from edgefuse.runtime.opencl.memory import OpenCLMemory, handle_of
from edgefuse.runtime.opencl.native import check, library
from edgefuse.runtime.region import Region, Rows, span
from edgefuse.runtime.sharing.base import Sharing, require_aligned

_IMPORT_TYPE, _HOST, _DMA_BUF = 0x40B2, 0x40B3, 0x40B4
"""From cl_arm_import_memory."""
_pointer = ctypes.c_void_p
ImportMemory = ctypes.CFUNCTYPE(
    _pointer, _pointer, ctypes.c_uint64, _pointer, _pointer, ctypes.c_size_t, _pointer
)


class OpenCLSharing(Sharing):
    """Imported memory is copied by the host, as Arm's drivers allow it in no copy command."""

    driver: OpenCLDriver

    def __init__(self, driver: OpenCLDriver) -> None:
        super().__init__(driver)
        self.extensions = driver.device.extensions.split()

    @property
    def may_copy(self) -> bool:  # type: ignore[override]
        return "cl_arm_import_memory_host" not in self.extensions

    @cached_property
    def _alignment(self) -> int | None:
        """What the address of host memory must be a multiple of, if it can be imported at all."""
        if not self.may_copy:
            return CACHE_LINE
        if not self.driver.shares_host_memory:
            return None
        return next((n for n in (self.driver.alignment, PAGE) if self._works_in_place(n)), None)

    def _works_in_place(self, alignment: int) -> bool:
        """CL_MEM_USE_HOST_PTR allows a driver to keep a copy, so this watches what it does."""
        block = host_bytes(4 * PAGE, PAGE)
        length = PAGE if alignment == PAGE else PAGE - 4
        source, target = (block[n * PAGE + alignment % PAGE :][:length] for n in (0, 2))
        try:
            with self.driver.calling():
                reading, writing = self._over(source), self._over(target)
                for value in (1, 2):
                    source[:], target[:] = value, 0
                    cl.enqueue_copy(self.driver.queue, writing, reading).wait()
                    if (target != value).any():
                        return False
        except DeviceError:
            return False
        return True

    def _over(self, data: Array) -> cl.Buffer:
        # By address: a recording that outlives the tensor must not pin the caller's object.
        unowned: Any = (ctypes.c_ubyte * data.nbytes).from_address(data.ctypes.data)
        flags = _access(data) | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self.driver.queue.context, flags, hostbuf=unowned)

    @property
    def is_unified(self) -> bool:
        return self._alignment is not None

    @property
    def imports(self) -> tuple[str, ...]:
        dma_buf = "cl_arm_import_memory_dma_buf" in self.extensions
        return ("opencl", "dlpack", *("host", "fd") * self.is_unified, *("dma_buf",) * dma_buf)

    @property
    def exports(self) -> tuple[str, ...]:
        return ("opencl", "dlpack", *("host",) * self.is_unified)

    def free_bytes(self) -> float:
        return self.driver.device.global_mem_size

    def import_host(self, data: Array) -> Memory:
        name = self.driver.name
        if self._alignment is None:
            raise InputError(f"{name} cannot work in host memory")
        require_aligned(data.ctypes.data, self._alignment, name)
        if self._alignment == PAGE and data.nbytes % CACHE_LINE:
            raise InputError(
                f"its length of {data.nbytes:,} bytes is not a multiple of {CACHE_LINE}, "
                f"which {name} needs"
            )
        if data.nbytes > self.driver.target.max_allocation:
            raise InputError(f"its length of {data.nbytes:,} bytes is more than {name} takes")
        if not self.may_copy:
            return self._import_arm(_HOST, data.ctypes.data, data)
        with self.driver.calling():
            return OpenCLMemory(self.driver, self._over(data), data.nbytes)

    def import_foreign(self, data: Array) -> Memory:
        memory = self.import_host(data)
        if self.may_copy and not (
            self._follows(memory, data) if data.flags.writeable else self._follows_read_only
        ):
            raise InputError(f"{self.driver.name} would work in a copy of this kind of memory")
        return memory

    def _follows(self, memory: Memory, data: Array) -> bool:
        """Whether the device sees it when the host flips the first bit, for a moment."""
        probe, seen = self.driver.allocate(1), np.empty(1, np.uint8)
        first = Rows(1, 1, (1, 1), [(0, 0)])
        self.copy(first, memory, probe)  # A driver may make its copy at the first use.
        data[0] = flipped = data[0] ^ 1
        try:
            self.copy(first, memory, probe)
        finally:
            is_ours = data[0] == flipped  # If it is not, the memory's producer has written since.
            if is_ours:
                data[0] ^= 1
        probe.read(0, seen)
        return bool(seen[0] == flipped) if is_ours else self._follows(memory, data)

    @cached_property
    def _follows_read_only(self) -> bool:
        """Such memory cannot be tried, so the kind that the fewest drivers take stands in for it:
        a read-only mapping of a file."""
        with tempfile.TemporaryFile() as file:
            file.truncate(PAGE)
            modes = (mmap.ACCESS_READ, mmap.ACCESS_WRITE)
            read, written = (
                np.frombuffer(mmap.mmap(file.fileno(), PAGE, access=x), np.uint8) for x in modes
            )
        return self._follows(self.import_host(read), written)

    def import_fd(self, fd: int, mapped: Array) -> Memory:
        if not is_dma_buf(fd):
            return self.import_foreign(mapped)
        if "dma_buf" in self.imports:
            handle = ctypes.c_int(fd)
            return self._import_arm(_DMA_BUF, ctypes.addressof(handle), mapped)
        if self.driver.kind == "gpu":  # What a GPU makes of the host's mapping is undefined.
            raise InputError(f"{self.driver.name} lacks cl_arm_import_memory_dma_buf")
        return self.import_foreign(mapped)

    @cached_property
    def import_memory(self) -> Callable[..., int]:
        """The driver's clImportMemoryARM."""
        find = ctypes.CFUNCTYPE(_pointer, _pointer, ctypes.c_char_p)(
            ("clGetExtensionFunctionAddressForPlatform", library)
        )
        address = find(self.driver.device.platform.int_ptr, b"clImportMemoryARM")
        if not address:
            raise InputError(f"{self.driver.name} lists cl_arm_import_memory, but lacks it")
        return ImportMemory(address)

    def _import_arm(self, kind: int, what: int, data: Array) -> Memory:
        properties, status = (ctypes.c_ssize_t * 3)(_IMPORT_TYPE, kind, 0), ctypes.c_int()
        # The driver takes whole cache lines. Where the last one has others' bytes too, the
        # processor could write it back over what a kernel wrote, so kernels only read.
        spare = -data.nbytes % CACHE_LINE
        access = cl.mem_flags.READ_ONLY if spare else _access(data)
        with self.driver.calling():
            context = self.driver.queue.context.int_ptr
            handle = self.import_memory(
                context, access, properties, what, data.nbytes + spare, ctypes.byref(status)
            )
            try:
                check(status.value, "clImportMemoryARM")
            except DeviceError as error:
                raise InputError(str(error)) from None
            buffer: Any = cl.Buffer.from_int_ptr(handle, retain=False)
        memory = OpenCLMemory(self.driver, buffer, data.nbytes)
        memory.is_writable = not spare
        return memory

    def import_native(self, x: Any) -> tuple[Region, bool] | None:
        if isinstance(x, cl.Buffer):
            return self._adopt(x, 0, (x.size,), np.dtype(np.uint8), (1,))
        if isinstance(getattr(x, "base_data", None), cl.Buffer):  # A pyopencl.array.Array.
            return self._adopt(x.base_data, x.offset, x.shape, x.dtype, x.strides)
        if (dlpack.device_of(x) or (None,))[0] != dlpack.OPENCL:
            return None
        lent = dlpack.borrow(x)
        buffer: Any = cl.Buffer.from_int_ptr(lent.data)
        return self._adopt(buffer, lent.offset, lent.shape, lent.dtype, lent.strides)

    def _adopt(
        self,
        buffer: cl.Buffer,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...],
    ) -> tuple[Region, bool]:
        if buffer.context != self.driver.queue.context:
            raise InputError(
                "the buffer belongs to another OpenCL context; use ef.Device.from_opencl(queue)"
            )
        if (
            min(strides, default=0) < 0
            or offset + span(shape, strides, dtype.itemsize) > buffer.size
        ):
            raise InputError(f"its strides {strides} are negative, or leave its buffer")
        if buffer.flags & cl.mem_flags.WRITE_ONLY:
            raise InputError("the buffer is write-only, and kernels may read what they write")
        address = Address(OpenCLMemory(self.driver, _retained(buffer, buffer), buffer.size), offset)
        writable = not buffer.flags & cl.mem_flags.READ_ONLY
        return Region(self, address, shape, dtype, strides), writable

    def native(self, region: Region) -> cl.Buffer:
        return _retained(_buffer(region.address.memory), region)

    def locate(self, address: Address) -> tuple[object, int]:
        buffer: Any = _buffer(address.memory)
        whole = buffer.associated_memobject
        return (whole or buffer).int_ptr, address.offset + (buffer.offset if whole else 0)

    def dlpack_place(self, region: Region) -> tuple[int, int, int, int]:
        return dlpack.OPENCL, 0, handle_of(region.address), region.address.offset

    def copy(self, rows: Rows, source: Memory, target: Memory) -> None:
        queue, ours, theirs = self.driver.queue, _buffer(source), _buffer(target)
        with self.driver.calling():
            for start, to in rows.starts:
                if rows.count == 1:
                    place = {"src_offset": start, "dst_offset": to, "byte_count": rows.width}
                    cl.enqueue_copy(queue, theirs, ours, **place)  # type: ignore[call-overload]
                    continue
                cl.enqueue_copy(
                    queue,
                    theirs,
                    ours,
                    src_origin=divmod(start, rows.pitches[0])[::-1],
                    dst_origin=divmod(to, rows.pitches[1])[::-1],
                    region=(rows.width, rows.count),
                    src_pitches=rows.pitches[:1],
                    dst_pitches=rows.pitches[1:],
                )
            queue.finish()

    def start_reading(self, source: Address, into: Array) -> Callable[[], None]:
        data, buffer = as_bytes(into), _buffer(source.memory)
        with self.driver.calling():
            # This kind of event holds the array, and waits if it is dropped too soon.
            event = cl.enqueue_copy(
                self.driver.queue, data, buffer, src_offset=source.offset, is_blocking=False
            )
            self.driver.queue.flush()

        def wait() -> None:
            with self.driver.calling():
                event.wait()

        return wait

    def settle(self) -> None:
        with self.driver.calling():
            self.driver.finish()


def _buffer(memory: Memory) -> cl.Buffer:
    assert isinstance(memory, OpenCLMemory)
    return memory.buffer


def _retained(buffer: cl.Buffer, owner: object) -> cl.Buffer:
    """Another handle, which survives a `release` of the first, and keeps host memory alive."""
    handle: Any = cl.Buffer.from_int_ptr(buffer.int_ptr)
    handle.owner = owner
    return handle  # type: ignore[no-any-return]


def _access(data: Array) -> int:
    return cl.mem_flags.READ_WRITE if data.flags.writeable else cl.mem_flags.READ_ONLY


def open_sharing(driver: OpenCLDriver) -> Sharing:
    return OpenCLSharing(driver)
