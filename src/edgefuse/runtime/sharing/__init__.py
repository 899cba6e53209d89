"""Memory that a device shares with the caller: one small class for each backend."""

from __future__ import annotations

from importlib import import_module

from edgefuse.runtime.driver import Driver
from edgefuse.runtime.sharing.base import Sharing
from edgefuse.runtime.turns import Turns

__all__ = ["Sharing", "sharing_of"]

_opening = Turns()


def sharing_of(driver: Driver) -> Sharing:
    if driver.sharing is None:
        module = import_module(f"{__name__}.{driver.backend}")
        with _opening.lock:
            driver.sharing = driver.sharing or module.open_sharing(driver)
    return driver.sharing
