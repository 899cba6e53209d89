"""Turns the `backend` argument into devices, in order of preference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from edgefuse.api.device import Device, device, parse_name
from edgefuse.errors import DeviceError, InputError
from edgefuse.runtime.driver import Driver
from edgefuse.session.devices import DeviceList

Backend: TypeAlias = str | Device | Sequence[str | Device]


def named_devices(backend: Backend) -> DeviceList:
    wanted = backend if isinstance(backend, list | tuple) else [backend]
    if not wanted:
        raise InputError("backend must not be an empty list")
    for name in wanted:
        if not isinstance(name, Device):
            parse_name(name)  # Those that are never reached must be spelled right too.
    found: dict[Driver, None] = {}
    missing = []
    for name in wanted:
        if found and all(driver.backend in ("cpu", "reference") for driver in found):
            break  # It runs everything, and opening a GPU's driver would spoil a later fork.
        try:
            found[(name if isinstance(name, Device) else device(name))._driver] = None  # type: ignore[arg-type]
        except DeviceError as error:
            if len(wanted) == 1:
                raise
            missing.append(f"{name} is not available: {error}")
    if not found:
        raise DeviceError("\n".join(missing))
    first = f"{next(iter(found)).target.label} runs the model, as it was asked to."
    return DeviceList(tuple(found), (*missing, first))
