"""The host's memory as plain bytes."""

from __future__ import annotations

import ctypes

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError

CACHE_LINE, PAGE = 64, 4096
_BYTE = np.dtype(np.uint8)
_WORD = ctypes.sizeof(ctypes.c_size_t)
_first_fields = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
"""Indexed by an object's address in words, it gives the field after the object's head."""


def host_bytes(nbytes: int, alignment: int = CACHE_LINE, *, zeroed: bool = False) -> Array:
    try:
        raw = (np.zeros if zeroed else np.empty)(nbytes + alignment, np.uint8)
    except (MemoryError, ValueError) as error:
        raise DeviceError(f"cannot allocate {nbytes:,} bytes of memory") from error
    return raw[-raw.ctypes.data % alignment :][:nbytes]


def address_of(array: Array) -> int:
    """`array.ctypes.data` in a tenth of the time: NumPy's ABI has it first in an array's fields."""
    return _first_fields[id(array) // _WORD]  # type: ignore[no-any-return]


def as_bytes(array: Array) -> Array:
    """A C-contiguous array's own memory."""
    return array.ravel().view(_BYTE)


def owner_of(array: Array) -> Array:
    """The first array of those that this is a view of. The memory lasts as long as that does."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
