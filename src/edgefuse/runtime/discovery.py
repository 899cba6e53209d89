"""Finds devices. A backend's module is imported only when that backend is asked for."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from pathlib import Path

from edgefuse.errors import DeviceError
from edgefuse.runtime.driver import Driver

BACKENDS = ("cuda", "opencl", "vulkan", "cpu", "reference")
_GPU_NODES = (
    *("mali*", "kgsl-3d*", "kfd", "nvidia*", "nvhost-gpu", "nvgpu", "dri/renderD*"),
    *("dxg", "galcore", "pvr*"),
)
_OPENED_NODES = ("mali*", "kgsl-3d*", "kfd", "nvidia[0-9]*", "dri/renderD*")


def drivers(backend: str) -> list[Driver]:
    """The backend's devices, best first. If it has none, a DeviceError gives the likely cause."""
    try:
        module = import_module(f"edgefuse.runtime.{backend}")
    except (ImportError, OSError) as error:
        raise DeviceError(f"the {backend} backend cannot be loaded: {error}") from error
    found: list[Driver] = module.drivers()
    return found


def may_have_gpu(device_folder: Path = Path("/dev")) -> bool:
    """False if there is surely no GPU. It opens no driver, which is slow and spoils a fork."""
    return sys.platform != "linux" or any(any(device_folder.glob(node)) for node in _GPU_NODES)


def forbidden_node(device_folder: Path) -> str:
    """The cause and its cure, if this user may not open a GPU."""
    for pattern in _OPENED_NODES:
        for node in sorted(device_folder.glob(pattern)):
            if not os.access(node, os.R_OK | os.W_OK):
                return (
                    f"this user may not open {node}. Join the group that owns it, usually video "
                    "or render, and log in again."
                )
    return ""
