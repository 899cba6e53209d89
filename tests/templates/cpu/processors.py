"""Processors other than this one: narrower x86 ones run here, and Arm ones under QEMU."""

import shutil

import pytest

from benchmarks.chips.emulation import EMULATOR, LINKER, EmulatedDriver
from edgefuse.native.processor import host_target
from edgefuse.runtime.cpu import CpuDriver
from edgefuse.target import NAMED, runnable_on

X86 = [name for name, target in NAMED.items() if target.has_feature("sse2")]
ARM = ["cortex-a53", "cortex-a76", "neoverse-v1"]


def driver_for(cpu, folder):
    if cpu in ARM:
        if not (shutil.which(LINKER) and shutil.which(EMULATOR)):
            pytest.skip(f"Arm kernels need {LINKER} and {EMULATOR}")
        return EmulatedDriver(NAMED[cpu], folder)
    if cpu not in runnable_on(host_target()):
        pytest.skip(f"this processor cannot run code for {cpu}")
    return CpuDriver(NAMED[cpu])
