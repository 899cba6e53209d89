"""A tensor's place on a device: a buffer, an offset and strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.host import address_of
from edgefuse.runtime.dma_buf import DmaBuf
from edgefuse.runtime.memory import Address, Memory


class Space(Protocol):
    """What a region needs of its device. `sharing.Sharing` describes these."""

    alignment: int

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Region: ...
    def locate(self, address: Address) -> tuple[object, int]: ...
    def copy(self, rows: Rows, source: Memory, target: Memory) -> None: ...


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """Bytes from the start of the first element to the end of the last."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return reach + itemsize if all(shape) else 0


def bounds_of(array: Array) -> tuple[int, int]:
    """The address of the lowest byte, and that after the highest."""
    start = address_of(array)
    if array.flags.forc:
        return start, start + array.nbytes
    axes = zip(array.shape, array.strides, strict=True)
    start += sum((size - 1) * min(stride, 0) for size, stride in axes)
    return start, start + span(array.shape, [*map(abs, array.strides)], array.itemsize)


def elements_are_apart(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether each axis steps over all of the axes inside it."""
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return not all(shape)
        reach += (size - 1) * stride
    return True


@dataclass(frozen=True, eq=False)
class Region:
    space: Space
    address: Address
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    """In bytes, and never negative."""
    host: Array | None = None
    """All the bytes of `address.memory`, where the host and the device see the same ones."""
    dma_buf: DmaBuf | None = None
    """What `host` is a mapping of. Whoever touches `array` must tell it."""

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def array(self) -> Array | None:
        """The elements themselves, if the host can reach them."""
        if self.host is None:
            return None
        offset = self.address.offset if self.nbytes else 0
        return np.ndarray(self.shape, self.dtype, self.host, offset, self.strides)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """As `bounds_of`. Memory off the host lies far above the host's, each buffer by itself."""
        if self.array is not None:
            return bounds_of(self.array)
        buffer, start = self.space.locate(self.address)
        start += (abs(hash(buffer)) + 1) << 64
        return start, start + span(self.shape, self.strides, self.dtype.itemsize)

    @cached_property
    def is_dense(self) -> bool:
        dense = dense_strides(self.shape, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, dense, strict=True)
        return not self.nbytes or all(size == 1 or a == b for size, a, b in axes)

    @cached_property
    def suits_kernels(self) -> bool:
        return self.is_dense and self.address.offset % self.space.alignment == 0

    def viewed_as(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Region:
        """A dense tensor that starts where this one does."""
        strides = dense_strides(shape, dtype.itemsize)
        return Region(
            self.space, self.address, tuple(shape), dtype, strides, self.host, self.dma_buf
        )

    def part(self, origin: Sequence[int], shape: Sequence[int]) -> Region:
        start = sum(n * stride for n, stride in zip(origin, self.strides, strict=True))
        address = Address(self.address.memory, self.address.offset + start)
        return replace(self, address=address, shape=tuple(shape))

    def on_host(self, writing: bool) -> AbstractContextManager[None]:
        return self.dma_buf.used(writing) if self.dma_buf else nullcontext()

    def read(self, into: Array | None = None) -> Array:
        """A copy of the elements, in `into` if that is given."""
        if into is None:
            into = np.empty(self.shape, self.dtype)
        if self.array is not None:
            with self.on_host(writing=False):
                into[...] = self.array
        elif not into.flags.c_contiguous:
            into[...] = self.read()
        elif self.nbytes:
            source = self.gathered()
            source.address.memory.read(source.address.offset, into)
        return into

    def write(self, data: Array) -> None:
        if self.array is not None:
            with self.on_host(writing=True):
                self.array[...] = data
        elif not self.is_dense:
            dense = self.space.empty(self.shape, self.dtype)
            dense.write(data)
            dense.copy_to(self)
        elif self.nbytes:
            self.address.memory.write(self.address.offset, np.ascontiguousarray(data))

    def gathered(self) -> Region:
        return self if self.is_dense else self.copied()

    def copied(self) -> Region:
        """A dense copy on the same device."""
        dense = self.space.empty(self.shape, self.dtype)
        self.copy_to(dense)
        return dense

    def copy_to(self, other: Region) -> None:
        """Copies the elements to a region of the same shape that does not overlap this one."""
        if other.array is not None:
            with other.on_host(writing=True):
                self.read(other.array)
        elif self.array is not None:
            with self.on_host(writing=False):
                other.write(self.array)
        elif other.space is not self.space:
            other.write(self.read())
        elif self.nbytes:
            self.space.copy(_rows(self, other), self.address.memory, other.address.memory)


Data: TypeAlias = Array | Region
"""A tensor's elements, on the host or on a device."""


@dataclass(frozen=True)
class Rows:
    """A strided copy as rectangles, which is what GPU drivers can copy."""

    width: int
    count: int
    pitches: tuple[int, int]
    starts: list[tuple[int, int]]
    """For each rectangle, its offset in the source and in the destination."""


def _rows(source: Region, target: Region) -> Rows:
    axes = sorted(zip(target.strides, source.strides, source.shape, strict=True))
    merged = [(1, 1, source.dtype.itemsize)]
    for theirs, ours, size in axes:
        inner_theirs, inner_ours, inner_size = merged[-1]
        if (theirs, ours) == (inner_theirs * inner_size, inner_ours * inner_size):
            merged[-1] = (inner_theirs, inner_ours, inner_size * size)
        elif size > 1:
            merged.append((theirs, ours, size))
    (_, _, width), *outer = merged
    tallest = max(
        (axis for axis in outer if min(axis[:2]) >= width), key=lambda axis: axis[2], default=None
    )
    if tallest:
        outer.remove(tallest)
    starts = [(source.address.offset, target.address.offset)]
    for theirs, ours, size in outer:
        starts = [(a + n * ours, b + n * theirs) for a, b in starts for n in range(size)]
    theirs, ours, count = tallest or (width, width, 1)
    return Rows(width, count, (ours, theirs), starts)


class Outline:
    """Looks to NumPy like the region, were it at `pointer`. Its elements are never touched."""

    def __init__(self, region: Region, pointer: int) -> None:
        self.region = region
        self.__array_interface__ = {
            "version": 3,
            "shape": region.shape,
            "strides": region.strides,
            "typestr": region.dtype.str,
            "data": (pointer, False),
        }
