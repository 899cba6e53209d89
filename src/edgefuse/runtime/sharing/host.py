"""The processor shares all of its memory."""

from __future__ import annotations

from edgefuse.dtypes import Array
from edgefuse.quotas import free_memory
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.memory import Memory
from edgefuse.runtime.region import Region
from edgefuse.runtime.sharing.base import Sharing


class HostSharing(Sharing):
    is_unified = True
    imports = ("host", "dlpack", "fd")
    exports = ("host", "dlpack")

    def free_bytes(self) -> float:
        return free_memory()

    def import_host(self, data: Array) -> Memory:
        return self.driver.upload(data)

    def native(self, region: Region) -> Array | None:
        return region.array


def open_sharing(driver: Driver) -> Sharing:
    return HostSharing(driver)
