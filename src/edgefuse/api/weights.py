"""A model's packed weights. Equal ones are on a device once, whichever trace asked for them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.runtime.driver import Driver, Memory
from edgefuse.runtime.sharing.base import PAGE, host_bytes


def _owned(data: Array) -> Array:
    """A dense array's bytes, copied if they are part of a file or of something much larger."""
    root = data.base if isinstance(data.base, np.ndarray) else data
    flat = data.reshape(-1).view(np.uint8)
    if root.flags.owndata and root.nbytes <= data.nbytes + PAGE:
        return flat
    copy = host_bytes(data.nbytes, 64)
    copy[:] = flat
    return copy


class Weights:
    def __init__(self) -> None:
        self._placed: WeakKeyDictionary[Memory, Array | None] = WeakKeyDictionary()
        """With its bytes on the host, if those are the same memory."""
        self._by_digest: WeakValueDictionary[tuple[Driver, str], Memory] = WeakValueDictionary()

    def keep(self, driver: Driver, data: Array) -> tuple[str, Array]:
        """The digest of a dense array, and its bytes: those that the device has, if it can."""
        digest = hashlib.sha256(data.reshape(-1).view(np.uint8).data).hexdigest()[:32]
        memory = self._by_digest.get((driver, digest))
        known = None if memory is None else self._placed[memory]
        return digest, _owned(data) if known is None else known

    def place(self, driver: Driver, digest: str, read: Callable[[str], Array]) -> Memory:
        memory = self._by_digest.get((driver, digest))
        if memory is None:
            data = read(digest)
            memory = self._by_digest[driver, digest] = driver.upload(data)
            self._placed[memory] = None if driver.target.has_work_groups else data
        return memory
