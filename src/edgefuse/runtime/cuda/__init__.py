"""The `cuda` backend's runtime. Its modules need the `cuda` extra, so they load on demand."""

from __future__ import annotations

from edgefuse.errors import DeviceError
from edgefuse.locks import once
from edgefuse.runtime.cuda import versions
from edgefuse.runtime.driver import Driver


@once
def drivers() -> list[Driver]:
    try:
        from edgefuse.runtime.cuda.driver import find_drivers
    except ImportError as error:
        driver = versions.driver_version()
        versions.require_recent(driver)
        raise DeviceError(
            f"the cuda backend is not installed ({error}). Install it with "
            f"{versions.install_command(driver)}."
        ) from None
    return find_drivers()
