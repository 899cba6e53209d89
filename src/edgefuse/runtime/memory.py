"""Allocations on a device, and places in them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from edgefuse.dtypes import Array


class Memory(ABC):
    """One allocation on a device. It is freed when the last reference to it goes."""

    nbytes: int
    is_writable = True
    """Whether kernels may write it. If they may not, the host does that for them."""

    @abstractmethod
    def read(self, offset: int, into: Array) -> None:
        """Fills the C-contiguous array from byte `offset`, and waits for that."""

    @abstractmethod
    def write(self, offset: int, data: Array) -> None:
        """Copies the C-contiguous array to byte `offset`, and waits for that."""


class Address(NamedTuple):
    memory: Memory
    offset: int = 0
