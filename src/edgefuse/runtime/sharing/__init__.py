"""Memory that a device shares with the caller: one small class for each backend."""

from __future__ import annotations

from importlib import import_module

from edgefuse.locks import Lockable
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.sharing.base import Sharing

__all__ = ["Sharing", "sharing_of"]

_opening = Lockable()


def sharing_of(driver: Driver) -> Sharing:
    if driver.sharing is None:
        module = import_module(f"{__name__}.{'host' if driver.is_host else driver.backend}")
        with _opening.lock:
            driver.sharing = driver.sharing or module.open_sharing(driver)
    sharing: Sharing = driver.sharing
    return sharing
