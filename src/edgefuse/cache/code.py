"""Machine code for kernels: from the cache, or built on other threads as the compiler goes on."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from edgefuse.cache.keys import key_of
from edgefuse.cache.store import Store
from edgefuse.program import Code, link
from edgefuse.quotas import usable_cpus
from edgefuse.target import Target

Unit = tuple[Code, ...]
"""Kernels that are built together."""


class Compiler(Protocol):
    """`runtime.driver.Driver` describes these."""

    target: Target
    compiles_kernels_apart: bool

    def prepare(self, codes: Unit) -> Callable[[], bytes]: ...


class Builds:
    """One compiler's work for one model. Close it, to end its threads."""

    def __init__(self, compiler: Compiler, store: Store | None) -> None:
        self._compiler, self._store = compiler, store
        self._prefix = key_of(compiler.target) if store else ""
        self._threads = ThreadPoolExecutor(usable_cpus(), "edgefuse-build")
        self._results: dict[Unit, bytes | Future[bytes]] = {}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, code: Code) -> None:
        if self._compiler.compiles_kernels_apart:
            self._start((code,))

    def binaries(self, codes: Unit, *, anew: bool = False) -> list[bytes]:
        """What `Driver.load` takes. With `anew`, what the cache holds is built again."""
        units = [(code,) for code in codes] if self._compiler.compiles_kernels_apart else [codes]
        for unit in units:
            self._start(unit, anew)
        return list(map(self._finish, units))

    @property
    def used_the_cache(self) -> bool:
        return any(isinstance(result, bytes) for result in self._results.values())

    def _key(self, unit: Unit) -> str:
        return hashlib.sha256(f"{self._prefix}{link(unit)}".encode()).hexdigest()[:40]

    def _start(self, unit: Unit, anew: bool = False) -> None:
        known = self._results.get(unit)
        if known is None and self._store:
            known = self._store.read("code", self._key(unit))
        if known is None or (anew and isinstance(known, bytes)):
            known = self._threads.submit(self._compiler.prepare(unit))
        self._results[unit] = known

    def _finish(self, unit: Unit) -> bytes:
        result = self._results[unit]
        if isinstance(result, bytes):
            return result
        binary = result.result()
        if self._store:
            self._store.write("code", self._key(unit), [binary])
        return binary


def support_code(store: Store | None, triple: str) -> bytes:
    """The native code that is not a kernel."""
    from edgefuse.native.support import machine_code

    if store is None:
        return machine_code(triple)
    binary = store.read("code", key := key_of("support", triple))
    if binary is None:
        store.write("code", key, [binary := machine_code(triple)])
    return binary
