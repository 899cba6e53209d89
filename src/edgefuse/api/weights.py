"""A model's packed weights. Equal ones are on a device once, whichever trace asked for them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.runtime.driver import Driver, Memory
from edgefuse.runtime.host import PAGE, as_bytes, host_bytes

_BETWEEN_DROPS = 1 << 20


def _owned(data: Array) -> Array:
    """A dense array's bytes, copied if they are part of a file or of something much larger."""
    root = data.base if isinstance(data.base, np.ndarray) else data
    flat = as_bytes(data)
    if root.flags.owndata and root.nbytes <= data.nbytes + PAGE:
        return flat
    copy = host_bytes(data.nbytes)
    copy[:] = flat
    return copy


class Weights:
    def __init__(self) -> None:
        self._placed: WeakKeyDictionary[Memory, Array | None] = WeakKeyDictionary()
        """With its bytes on the host, if those are the same memory."""
        self._by_digest: WeakValueDictionary[tuple[Driver, str], Memory] = WeakValueDictionary()

    def on_host(self, driver: Driver, digest: str) -> Array | None:
        memory = self._by_digest.get((driver, digest))
        return None if memory is None else self._placed[memory]

    def place(self, driver: Driver, digest: str, read: Callable[[str], Array]) -> Memory:
        memory = self._by_digest.get((driver, digest))
        if memory is None:
            data = read(digest)
            memory = self._by_digest[driver, digest] = driver.upload(data)
            self._placed[memory] = None if driver.target.has_work_groups else data
        return memory


class Packing:
    """Takes each constant as the compiler packs it, so that a model is never in memory twice."""

    def __init__(self, weights: Weights, driver: Driver, drop_pages: Callable[[], None]) -> None:
        self._weights, self._driver, self._drop_pages = weights, driver, drop_pages
        self.kept: dict[str, Array] = {}
        """Bytes, by digest."""
        self._digests: dict[int, str] = {}
        self._since_drop = 0

    def keep(self, data: Array) -> Array:
        """An array equal to the dense one: the one copy that there is of its bytes."""
        digest = hashlib.sha256(as_bytes(data).data).hexdigest()[:32]
        if digest not in self.kept:
            known = self._weights.on_host(self._driver, digest)
            self.kept[digest] = _owned(data) if known is None else known
        self._since_drop += data.nbytes
        if self._since_drop > _BETWEEN_DROPS:
            self._drop_pages()
            self._since_drop = 0
        result = self.kept[digest].view(data.dtype).reshape(data.shape)
        self._digests[id(result)] = digest
        return result

    def digest(self, kept: Array) -> str:
        """Of an array that `keep` returned."""
        return self._digests[id(kept)]
