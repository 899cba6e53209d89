"""Makes the caller's memory a device's, with no copy. Each refusal says what is wrong with it."""

from __future__ import annotations

import math
import mmap
import os
import stat
from collections.abc import Callable
from functools import partial
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

from edgefuse import system
from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.host import as_bytes
from edgefuse.runtime.dma_buf import DmaBuf, is_dma_buf
from edgefuse.runtime.memory import Address, Memory
from edgefuse.runtime.region import Region, span
from edgefuse.runtime.sharing import Sharing
from edgefuse.runtime.sharing.base import require_aligned
from edgefuse.session.backing import Backing
from edgefuse.session.foreign import host_array

Shape = tuple[int, ...]


def wrap(sharing: Sharing, x: Any, shape: Shape | None, dtype: np.dtype[Any] | None) -> Backing:
    array = host_array(x)
    if array is None and (native := sharing.import_native(x)):
        region, writable = native
        if shape is not None or dtype is not None:
            if not region.is_dense:
                raise _strided(region.strides)
            dtype = region.dtype if dtype is None else dtype
            shape = _fitted(region.shape, region.dtype, shape, dtype)
            region = region.viewed_as(shape, dtype)
        require_aligned(region.address.offset, region.dtype.itemsize, str(region.dtype))
        return Backing(sharing, region, writable=writable)
    array = _reinterpreted(_buffer_of(x) if array is None else array, shape, dtype)
    if any(
        size > 1 and stride < 0 for size, stride in zip(array.shape, array.strides, strict=True)
    ):
        raise InputError(f"its strides {array.strides} are negative")
    strides = tuple(map(abs, array.strides))
    data = _bytes_under(array, span(array.shape, strides, array.itemsize))
    return _imported(sharing, sharing.import_foreign, data, 0, array.shape, array.dtype, strides)


def _strided(strides: Shape) -> InputError:
    return InputError(f"it has gaps (strides {strides}), so it cannot take another shape or type")


def _buffer_of(x: Any) -> Array:
    try:
        return np.asarray(memoryview(x.buf if isinstance(x, SharedMemory) else x))  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise InputError(
            "it is no array, open buffer or DLPack object of the host or of this device"
        ) from error


def _fitted(old: Shape, before: np.dtype[Any], shape: Shape | None, dtype: np.dtype[Any]) -> Shape:
    nbytes = math.prod(old) * before.itemsize
    if shape is None:
        shape = old if dtype.itemsize == before.itemsize else (nbytes // dtype.itemsize,)
    _require_length(nbytes, math.prod(shape) * dtype.itemsize, shape, dtype)
    return shape


def _require_length(nbytes: int, needed: int, shape: Shape, dtype: np.dtype[Any]) -> None:
    if nbytes < needed:
        raise InputError(
            f"it is too short: its length is {nbytes:,} bytes, and {dtype} of shape {shape} needs "
            f"{needed:,}"
        )


def _reinterpreted(array: Array, shape: Shape | None, dtype: np.dtype[Any] | None) -> Array:
    if array.dtype.hasobject:
        raise InputError("it holds Python objects")
    dtype = array.dtype if dtype is None else dtype
    if shape in (None, array.shape) and dtype == array.dtype:
        return array
    if not array.flags.c_contiguous:
        raise _strided(array.strides)
    shape = _fitted(array.shape, array.dtype, shape, dtype)
    return np.ndarray(shape, dtype, as_bytes(array))


def _bytes_under(array: Array, nbytes: int) -> Array:
    """All from the array's first element to its last, gaps included."""
    if not nbytes:
        return np.zeros(0, np.uint8)
    first = array[(slice(1),) * array.ndim + (...,)].reshape(1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (nbytes,), (1,))


def _imported(
    sharing: Sharing,
    bring: Callable[[Array], Memory],
    data: Array,
    offset: int,
    shape: Shape,
    dtype: np.dtype[Any],
    strides: Shape,
    dma_buf: DmaBuf | None = None,
) -> Backing:
    if not math.prod(shape):
        return Backing(sharing, sharing.empty(shape, dtype))
    require_aligned(data.ctypes.data + offset, dtype.itemsize, str(dtype))
    if any(stride % dtype.itemsize for stride in strides):
        raise InputError(f"it is misaligned: its strides {strides} split elements of {dtype}")
    region = Region(sharing, Address(bring(data), offset), shape, dtype, strides, data, dma_buf)
    return Backing(sharing, region, writable=data.flags.writeable)


def wrap_fd(
    sharing: Sharing, fd: int, shape: Shape, dtype: np.dtype[Any], offset: int, strides: Shape
) -> Backing:
    end = offset + span(shape, strides, dtype.itemsize)
    try:
        access = mmap.ACCESS_WRITE if system.can_write(fd) else mmap.ACCESS_READ
        dma_buf = is_dma_buf(fd)
        length = os.lseek(fd, 0, os.SEEK_END) if dma_buf else _length_of(fd, end)
        _require_length(max(length - offset, 0), end - offset, shape, dtype)
        # A driver imports a dma-buf from its start. Of anything else, only the part needed.
        start = 0 if dma_buf else offset - offset % mmap.ALLOCATIONGRANULARITY
        whole = min(length, -(-end // mmap.PAGESIZE) * mmap.PAGESIZE)
        data = np.frombuffer(mmap.mmap(fd, whole - start, access=access, offset=start), np.uint8)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"it cannot be mapped: {error}") from error
    bring = partial(sharing.import_fd, fd)
    shared = DmaBuf(fd) if dma_buf else None
    return _imported(sharing, bring, data, offset - start, shape, dtype, strides, shared)


def _length_of(fd: int, wanted: int) -> int:
    """A device node has no length, and refuses by itself a mapping that is too long."""
    status = os.fstat(fd)
    return wanted if stat.S_ISCHR(status.st_mode) else status.st_size
