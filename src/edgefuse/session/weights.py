"""A model's packed weights on its devices. Equal ones are there once, for all of its modules."""

from __future__ import annotations

from weakref import WeakValueDictionary

from edgefuse.dtypes import Array
from edgefuse.host import as_bytes
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.host_driver import HostMemory
from edgefuse.runtime.memory import Memory


class UploadedWeights:
    def __init__(self) -> None:
        self._by_digest: WeakValueDictionary[tuple[Driver, str], Memory] = WeakValueDictionary()
        self._on_host: WeakValueDictionary[str, HostMemory] = WeakValueDictionary()

    def on_host(self, digest: str) -> Array | None:
        memory = self._on_host.get(digest)
        return None if memory is None else memory.data

    def has(self, driver: Driver, digest: str) -> bool:
        return (driver, digest) in self._by_digest

    def upload(self, driver: Driver, digest: str, data: Array) -> Memory:
        memory = self._by_digest.get((driver, digest))
        if memory is None:
            memory = self._by_digest[driver, digest] = driver.upload(as_bytes(data))
            if isinstance(memory, HostMemory):
                self._on_host[digest] = memory
        return memory
