"""Memory that a device shares with the caller: one small class for each backend."""

from __future__ import annotations

from importlib import import_module

from edgefuse.runtime.driver import Driver
from edgefuse.runtime.sharing.base import Sharing

__all__ = ["Sharing", "sharing_of"]


def sharing_of(driver: Driver) -> Sharing:
    if driver.sharing is None:
        driver.sharing = import_module(f"{__name__}.{driver.backend}").open_sharing(driver)
    return driver.sharing
