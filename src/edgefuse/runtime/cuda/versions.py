"""Which of the package's extras suits NVIDIA's driver on this machine.

A version is CUDA's own number: 12060 for 12.6. Code from one major version runs on the drivers of
that version and of later ones.
"""

from __future__ import annotations

import ctypes

from edgefuse import system
from edgefuse.errors import DeviceError

_OLDEST, _NEWEST = 12000, 13000


def driver_version() -> int:
    """0 if there is no driver. The bindings cannot ask one that is older than they allow."""
    try:
        ask = ctypes.CDLL(system.CUDA_DRIVER).cuDriverGetVersion
    except OSError:
        return 0
    version = ctypes.c_int()
    ask(ctypes.byref(version))
    return version.value


def _text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def install_command(driver: int) -> str:
    return f"pip install 'edgefuse[{'cuda12' if 0 < driver < _NEWEST else 'cuda'}]'"


def require_recent(driver: int) -> None:
    if 0 < driver < _OLDEST:
        raise DeviceError(
            f"NVIDIA's driver is for CUDA {_text(driver)}, and the cuda backend needs "
            f"{_text(_OLDEST)} or later. Update it. A Jetson needs JetPack 6 or later, or "
            "JetPack 5 with NVIDIA's CUDA 12 upgrade package."
        )


def require_match(driver: int, nvrtc: tuple[int, int]) -> None:
    require_recent(driver)
    if nvrtc[0] > driver // 1000:
        raise DeviceError(
            f"NVIDIA's driver is for CUDA {_text(driver)}, and cannot run what NVRTC "
            f"{nvrtc[0]}.{nvrtc[1]} compiles. Install the older one with {install_command(driver)}."
        )
