"""One allocation for several models that take turns."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from edgefuse.errors import InputError
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.region import Region
from edgefuse.runtime.workspace import Pool
from edgefuse.session.backing import Backing


class SharedArena:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._pool = driver, Pool(1)
        (self._workspaces,) = self._pool.members
        self._tensors: WeakKeyDictionary[Backing, Callable[[], Region]] = WeakKeyDictionary()
        self._is_closed = False

    @property
    def nbytes(self) -> int:
        """What it holds for its models now."""
        held = list(self._workspaces.by_driver.values())
        return sum(buffer.nbytes for workspace in held for buffer in workspace.buffers)

    def _adopt(self, backing: Backing) -> None:
        region = backing.region
        assert region is not None
        with self._workspaces.lock:
            self._workspaces.require_memory()
            self._tensors[backing] = partial(
                backing.sharing.empty, region.shape, region.dtype, region.strides
            )

    def release(self) -> None:
        """Frees the memory, after any run in progress. Tensors made in it lose their content."""
        with self._workspaces.lock:
            if any(backing.mappings for backing in self._tensors):
                raise InputError("a tensor of the arena is mapped; unmap it first")
            self._release()

    def _release(self) -> None:
        why = "closed" if self._is_closed else "released; call its acquire() first"
        self._workspaces.refusal = f"the arena is {why}"
        self._workspaces.release()
        for backing in self._tensors:
            backing.region = None

    def acquire(self) -> None:
        """Allocates what `release` freed."""
        with self._workspaces.lock:
            if self._is_closed:
                self._workspaces.require_memory()
            for workspace in self._workspaces.by_driver.values():
                workspace.reserve()
            for backing, allocate in self._tensors.items():
                backing.region = backing.region or allocate()
            self._workspaces.refusal = None

    def close(self) -> None:
        """Frees the memory for good."""
        with self._workspaces.lock:
            self._is_closed = True
            self._release()


def checked_arena(arena: object) -> SharedArena:
    if not isinstance(arena, SharedArena):
        raise InputError(f"arena must be an ef.Arena, not {type(arena).__name__}")
    return arena
