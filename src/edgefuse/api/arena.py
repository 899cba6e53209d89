"""`ef.Arena`."""

from __future__ import annotations

from typing import Any

from edgefuse.api.device import Device
from edgefuse.api.device import device as device_named
from edgefuse.errors import InputError
from edgefuse.session.arena import SharedArena


class Arena(SharedArena):
    """Working memory, as large as the largest of the models that are loaded with it."""

    def __init__(self, device: Device | str) -> None:
        self.device = device if isinstance(device, Device) else device_named(device)
        super().__init__(self.device._driver)

    def __enter__(self) -> Arena:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise InputError("an Arena cannot be pickled or copied")
