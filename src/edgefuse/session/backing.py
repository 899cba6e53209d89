"""The memory under a caller's tensor."""

from __future__ import annotations

from typing import Any

from edgefuse.runtime.region import Region
from edgefuse.runtime.sharing import Sharing


class Backing:
    """The memory that a tensor and its sub-tensors share."""

    def __init__(self, sharing: Sharing, region: Region, *, writable: bool = True) -> None:
        self.sharing, self.writable = sharing, writable
        self.region: Region | None = region
        """None while the arena that it belongs to is released."""
        self.mappings: list[Any] = []
        """The `ef.Mapping`s that are open."""
