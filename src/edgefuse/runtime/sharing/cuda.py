"""CUDA memory and page-locked host memory as tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary, finalize

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError, InputError
from edgefuse.host import PAGE
from edgefuse.runtime import dlpack
from edgefuse.runtime.cuda.driver import CudaDriver
from edgefuse.runtime.cuda.memory import CudaMemory, pointer_of
from edgefuse.runtime.cuda.native import STREAM, api, call
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.region import Region, Rows, span
from edgefuse.runtime.sharing.base import Sharing, require_aligned

_LEGACY_STREAM = api.CUstream(api.CU_STREAM_LEGACY)


class CudaSharing(Sharing):
    driver: CudaDriver
    # Even where the memory is one, as on a Jetson, the GPU does not cache the host's pages.
    is_unified = False
    imports = ("dlpack", "host", "fd")
    exports = ("dlpack",)

    def __init__(self, driver: CudaDriver) -> None:
        super().__init__(driver)
        self._locks: WeakValueDictionary[tuple[int, int], CudaMemory] = WeakValueDictionary()

    def clear(self, memories: Sequence[Memory]) -> None:
        with self.driver.calling():
            for memory in memories:
                call(api.cuMemsetD8Async, pointer_of(Address(memory)), 0, memory.nbytes, STREAM)
            self.driver.finish()

    def free_bytes(self) -> float:
        return self.driver.target.max_allocation

    def import_host(self, data: Array) -> Memory:
        driver, start, nbytes = self.driver, data.ctypes.data, data.nbytes
        # The driver locks whole pages, and a copy fails if it starts in those and runs past them.
        require_aligned(start, PAGE, driver.name)
        lock = self._locks.get((start, nbytes))
        if lock is None:
            lock = self._locks[start, nbytes] = self._lock(start, nbytes, data.flags.writeable)
        # The lock lasts as long as the arrays do. The result may outlive them, in a recording.
        finalize(data, id, lock).atexit = False
        return CudaMemory(driver, lock.pointer, nbytes)

    def _lock(self, start: int, nbytes: int, writable: bool) -> CudaMemory:
        driver, flags = self.driver, api.CU_MEMHOSTREGISTER_DEVICEMAP
        if not writable:
            flags |= api.CU_MEMHOSTREGISTER_READ_ONLY
        with driver.calling():
            try:
                call(api.cuMemHostRegister, start, nbytes, flags)
            except DeviceError as error:
                raise InputError(
                    f"{error}. CUDA locks anonymous and shared memory, but no ordinary file's, "
                    "and none that overlaps what it has locked"
                ) from None
            memory = CudaMemory(driver, 0, nbytes)
            driver.release_with(memory, api.cuMemHostUnregister, start)
            memory.pointer = int(call(api.cuMemHostGetDevicePointer, start, 0))
        return memory

    def import_native(self, x: Any) -> tuple[Region, bool] | None:
        kind, number = dlpack.device_of(x) or (None, 0)
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return None
        if kind == dlpack.CUDA and number != self.driver.ordinal:
            raise InputError(f"it is on CUDA device {number}, not {self.driver.ordinal}")
        # The producer orders its work before the legacy stream, which ours waits for.
        lent = dlpack.borrow(x)
        pointer = lent.data + lent.offset
        slack = pointer % self.driver.alignment
        nbytes = slack + span(lent.shape, lent.strides, lent.dtype.itemsize)
        address = Address(_Borrowed(self.driver, pointer - slack, nbytes, lent.capsule), slack)
        return Region(self, address, lent.shape, lent.dtype, lent.strides), True

    def native(self, region: Region) -> int:
        return pointer_of(region.address)

    def locate(self, address: Address) -> tuple[object, int]:
        return "cuda", pointer_of(address)

    def dlpack_place(self, region: Region) -> tuple[int, int, int, int]:
        return dlpack.CUDA, self.driver.ordinal, pointer_of(region.address), 0

    def copy(self, rows: Rows, source: Memory, target: Memory) -> None:
        copy = api.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.WidthInBytes, copy.Height = rows.width, rows.count
        copy.srcPitch, copy.dstPitch = rows.pitches
        with self.driver.calling():
            for start, to in rows.starts:
                ours, theirs = pointer_of(Address(source, start)), pointer_of(Address(target, to))
                if rows.count == 1:
                    call(api.cuMemcpyDtoD, theirs, ours, rows.width)
                else:  # The other 2-D copies may refuse a pitch that the driver did not choose.
                    copy.srcDevice, copy.dstDevice = ours, theirs
                    call(api.cuMemcpy2DUnaligned, copy)
            call(api.cuStreamSynchronize, _LEGACY_STREAM)
            self.driver.finish()


class _Borrowed(CudaMemory):
    def __init__(self, driver: CudaDriver, pointer: int, nbytes: int, owner: object) -> None:
        super().__init__(driver, pointer, nbytes)
        self._owner = owner


def open_sharing(driver: CudaDriver) -> Sharing:
    return CudaSharing(driver)
