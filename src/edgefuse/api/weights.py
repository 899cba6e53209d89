"""A model's packed weights. Equal ones are on a device once, whichever trace asked for them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.runtime.driver import Driver, Memory
from edgefuse.runtime.sharing import sharing_of
from edgefuse.runtime.sharing.base import host_bytes


def as_bytes(data: Array) -> Array:
    return data.reshape(-1).view(np.uint8)


def digest_of(data: Array) -> str:
    return hashlib.sha256(as_bytes(data).data).hexdigest()[:32]


def owned(data: Array) -> Array:
    """A dense array's bytes, copied if they are part of a file or of something much larger."""
    root = data.base if isinstance(data.base, np.ndarray) else data
    if root.flags.owndata and root.nbytes <= data.nbytes + 4096:
        return as_bytes(data)
    copy = host_bytes(data.nbytes, 64)
    copy[:] = as_bytes(data)
    return copy


class Weights:
    def __init__(self) -> None:
        self._placed: WeakValueDictionary[tuple[Driver, str], Memory] = WeakValueDictionary()

    def place(self, driver: Driver, digest: str, read: Callable[[], Array]) -> Memory:
        memory = self._placed.get((driver, digest))
        if memory is None:
            data = read()
            if driver.target.has_work_groups:
                sharing_of(driver).check_room(data.nbytes, "a weight")
            memory = self._placed[driver, digest] = driver.upload(data)
        return memory
