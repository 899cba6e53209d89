"""The processor that this process runs on, as a Target."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from edgefuse.target import Target, processor_target

_CORES = Path("/sys/devices/system/cpu")
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_CAPABILITIES = (("lse", _AT_HWCAP, 8), ("dotprod", _AT_HWCAP, 20), ("i8mm", _AT_HWCAP2, 13))


def _of_each_core(name: str) -> list[int]:
    """A number that Linux gives for each core, where it does. Sizes are in KiB."""
    numbers = []
    for path in _CORES.glob(f"cpu[0-9]*/{name}"):
        with suppress(OSError, ValueError):  # An offline core's file gives EBUSY, or "<unknown>".
            numbers.append(int(path.read_text(encoding="ascii").strip().rstrip("K")))
    return numbers


def _arm_features() -> str:
    """LLVM's own look at an Arm host misses the dot products, so Linux is asked."""
    auxiliary = ctypes.CDLL(None).getauxval
    auxiliary.restype, auxiliary.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    found = [f"{'-+'[auxiliary(word) >> bit & 1]}{name}" for name, word, bit in _ARM_CAPABILITIES]
    return ",".join(["+neon", "+fp-armv8", *found, "-sve"])


@cache
def host_target() -> Target:
    triple = llvm.get_process_triple()
    is_arm = triple.startswith("aarch64") and "linux" in triple
    features = _arm_features() if is_arm else llvm.get_host_cpu_features().flatten()
    target = processor_target(triple, llvm.get_host_cpu_name(), features)
    speeds = _of_each_core("cpu_capacity") or _of_each_core("cpufreq/cpuinfo_max_freq") or [1]
    return replace(
        target,
        version=".".join(map(str, llvm.llvm_version_info)),
        l2_bytes=max(_of_each_core("cache/index2/size"), default=512) << 10,
        uneven_cores=min(speeds) < 0.85 * max(speeds),
    )
