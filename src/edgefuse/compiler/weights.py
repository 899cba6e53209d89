"""Packed weights, each held once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.host import PAGE, as_bytes, host_bytes

_BETWEEN_DROPS = 1 << 20


class WeightPool:
    """Takes each constant as the compiler packs it, so that a model is never in memory twice."""

    def __init__(
        self,
        known: Callable[[str], Array | None] = lambda digest: None,
        drop_pages: Callable[[], None] = lambda: None,
    ) -> None:
        """`known` gives bytes that are in memory already; `drop_pages` forgets the file's pages."""
        self._known, self._drop_pages = known, drop_pages
        self._kept: dict[str, Array] = {}
        self._since_drop = 0

    def keep(self, data: Array) -> tuple[str, Array]:
        """The digest of a dense array, and an equal array over the one copy of its bytes."""
        flat = as_bytes(data)
        digest = hashlib.sha256(flat.data).hexdigest()[:32]
        if digest not in self._kept:
            known = self._known(digest)
            self._kept[digest] = _owned(data, flat) if known is None else known
        self._since_drop += data.nbytes
        if self._since_drop > _BETWEEN_DROPS:
            self._drop_pages()
            self._since_drop = 0
        return digest, self._kept[digest].view(data.dtype).reshape(data.shape)


def _owned(data: Array, flat: Array) -> Array:
    """The bytes, copied if they are part of a file or of something much larger."""
    root = data.base if isinstance(data.base, np.ndarray) else data
    if root.flags.owndata and root.nbytes <= data.nbytes + PAGE:
        return flat
    copy = host_bytes(data.nbytes)
    copy[:] = flat
    return copy
