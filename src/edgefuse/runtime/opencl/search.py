"""Finds OpenCL devices, or the reason why there are none."""

from __future__ import annotations

import os
import sys
import warnings
from pathlib import Path

import pyopencl as cl

from edgefuse.errors import DeviceError
from edgefuse.locks import once
from edgefuse.runtime.discovery import forbidden_node
from edgefuse.runtime.driver import Driver
from edgefuse.runtime.opencl.driver import OpenCLDriver


@once
def drivers() -> list[Driver]:
    """GPUs before CPU drivers, and discrete GPUs before those that share the host's memory."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    found = [OpenCLDriver(device) for platform in platforms for device in _devices(platform)]
    if not found:
        cause = diagnose([platform.name for platform in platforms], Path("/dev"))
        raise DeviceError(f"there is no OpenCL device: {cause}")
    faults = {driver: _build_fault(driver) for driver in found if driver.kind == "cpu"}
    working = [driver for driver in found if not faults.get(driver)]
    if not working:
        raise DeviceError(
            f"there is no working OpenCL device: {faults[found[0]]} A driver that is older than "
            "the processor fails so. Install your system's (pocl-opencl-icd on Debian and Ubuntu), "
            "or use the cpu backend."
        )
    working.sort(key=lambda driver: (driver.kind != "gpu", driver.shares_host_memory))
    return [*working]


def _build_fault(driver: OpenCLDriver) -> str:
    """Why the driver cannot compile an empty kernel; empty if it can.

    A CPU driver lists any processor as a device, even one that its own LLVM does not know.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # pyopencl's, on logs and on its cache.
            cl.Program(driver.queue.context, "__kernel void empty(void) {}").compile()
    except (cl.Error, DeviceError) as error:
        cause = str(error).splitlines()[0]
        version = " ".join(driver.device.platform.version.split()[:4])
        return f"{version} cannot build a kernel for {driver.name} ({cause})."
    return ""


def _devices(platform: cl.Platform) -> list[cl.Device]:
    try:
        devices = platform.get_devices()
    except cl.Error:  # One broken driver must not hide the others.
        return []
    return [device for device in devices if device.available and device.compiler_available]


def diagnose(platforms: list[str], device_folder: Path) -> str:
    """The likely cause, and its cure, when these platforms offer no device."""
    if forbidden := forbidden_node(device_folder):
        return forbidden
    if "rusticl" in platforms and not os.environ.get("RUSTICL_ENABLE"):
        return (
            "Mesa's rusticl is installed, but not enabled for any GPU. Set RUSTICL_ENABLE to the "
            "name of yours: panfrost, v3d, freedreno, radeonsi or iris."
        )
    if platforms:
        return (
            f"the installed drivers ({', '.join(platforms)}) found no hardware. Check that the "
            "GPU's kernel driver is loaded and, in a container, that its device node is passed in."
        )
    if sys.platform != "linux":
        return "no driver is installed. It comes with the GPU vendor's own graphics driver."
    return (
        "no driver (ICD) is listed in /etc/OpenCL/vendors. Install your GPU vendor's, or Mesa's "
        "(mesa-opencl-icd on Debian); OCL_ICD_VENDORS can name one that is elsewhere."
    )
