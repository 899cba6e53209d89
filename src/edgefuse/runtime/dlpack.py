"""DLPack for memory that is not the host's. NumPy handles the rest."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from edgefuse.dtypes import Array, dtype_of
from edgefuse.errors import InputError
from edgefuse.runtime.region import Outline, Region, dense_strides

CPU, CUDA, CUDA_HOST, OPENCL, VULKAN, CUDA_MANAGED = 1, 2, 3, 4, 7, 13
"""Device types."""
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


@contextmanager
def lending(x: object) -> Iterator[None]:
    """Encloses calls of a producer's DLPack methods. Libraries refuse in different ways."""
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the {type(x).__name__} refuses DLPack: {error}") from error


def device_of(x: Any) -> tuple[int, int] | None:
    """The type and number of a DLPack object's device; None for any other object."""
    if not hasattr(x, "__dlpack_device__"):
        return None
    with lending(x):
        kind, number = x.__dlpack_device__()
    return int(kind), int(number)


@dataclass(frozen=True)
class Borrowed:
    capsule: object
    """It is never consumed, so its own destructor gives the memory back."""
    data: int
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]


def borrow(x: Any) -> Borrowed:
    with lending(x):
        capsule = x.__dlpack__()
    tensor = _tensor_in(capsule)
    if tensor.code not in _KINDS or tensor.lanes != 1 or tensor.bits < 8:
        raise InputError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported")
    kind = _KINDS[tensor.code]
    dtype = dtype_of("bool" if kind == "bool" else f"{kind}{tensor.bits}").numpy
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = dense_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim))
    if min(strides, default=0) < 0:
        raise InputError(f"its strides {strides} are negative")
    return Borrowed(capsule, tensor.data or 0, tensor.byte_offset, shape, dtype, strides)


def lend(region: Region, place: tuple[int, int, int, int]) -> object:
    """A capsule for device memory. NumPy makes it, so that no Python runs when it is deleted."""
    capsule = np.asarray(Outline(region, id(region))).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id, tensor.data, tensor.byte_offset = place
    return capsule


@dataclass(frozen=True)
class CudaBytes:
    """Lends CUDA memory that is known only by its address."""

    outline: Array
    """Bytes at that address, which the host never touches."""
    ordinal: int

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.ordinal

    def __dlpack__(self) -> object:
        capsule = self.outline.__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


def writable_view(x: Any, array: Array) -> Array:
    """`array`, which NumPy took from `x` as read-only, and writable if `x` really is.

    NumPy assumes the worst of capsules from before DLPack 1.0. Those cannot say "read-only", so a
    producer refuses to make one of such memory.
    """
    try:
        x.__dlpack__()
    except BufferError:
        return array
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
