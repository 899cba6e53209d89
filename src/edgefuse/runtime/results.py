"""Host memory for large results whose sizes vary. It is used again once the caller drops them.

A cache that the caller passes back is a little longer in each run. The C library then often gives
the old arrays' pages back to the system, and faulting in new ones takes longer than the run.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.host import host_bytes

_LARGE = 1 << 17
_SPARE = 8
"""A block has an eighth to spare, for its result to grow."""


class Results:
    def __init__(self) -> None:
        self._blocks: dict[int, list[tuple[Array, weakref.ref[Array]]]] = {}
        """For each slot, its last two blocks: the caller may be passing one back. Each has the
        array that every view of its result keeps alive."""

    def clear(self) -> None:
        self._blocks.clear()

    def empty(self, slot: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _LARGE:
            self._blocks.pop(slot, None)
            return np.empty(shape, dtype)
        held = self._blocks[slot] = [
            pair for pair in self._blocks.get(slot, ()) if nbytes <= pair[0].nbytes <= 2 * nbytes
        ]
        free = next((n for n, (_, user) in enumerate(held) if user() is None), None)
        block = host_bytes(nbytes + nbytes // _SPARE) if free is None else held.pop(free)[0]
        # Through a buffer, or NumPy would make the block's owner the base of each view.
        whole = np.frombuffer(block.data[:nbytes], dtype)
        held[:] = [*held[-1:], (block, weakref.ref(whole))]
        return whole.reshape(shape)
