"""The host's memory as plain bytes."""

from __future__ import annotations

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import DeviceError

CACHE_LINE, PAGE = 64, 4096


def host_bytes(nbytes: int, alignment: int = CACHE_LINE) -> Array:
    try:
        raw = np.empty(nbytes + alignment, np.uint8)
    except (MemoryError, ValueError) as error:
        raise DeviceError(f"cannot allocate {nbytes:,} bytes of memory") from error
    return raw[-raw.ctypes.data % alignment :][:nbytes]


def as_bytes(array: Array) -> Array:
    """A C-contiguous array's own memory."""
    return array.reshape(-1).view(np.uint8)
