"""Which backends can be had here."""

from __future__ import annotations

import edgefuse as ef


def why_missing(backend: str) -> str | None:
    """None if the backend has a device."""
    try:
        ef.device(backend)
    except ef.DeviceError as error:
        return str(error)
    return None
