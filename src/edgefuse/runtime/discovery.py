"""Finds devices. A backend's module is imported only when that backend is asked for."""

from __future__ import annotations

from importlib import import_module

from edgefuse.runtime.driver import Driver

BACKENDS = ("cuda", "opencl", "cpu")


def drivers(backend: str) -> list[Driver]:
    """The backend's devices, best first. If it has none, a DeviceError gives the likely cause."""
    found: list[Driver] = import_module(f"edgefuse.runtime.{backend}").drivers()
    return found
