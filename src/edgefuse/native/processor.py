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
ARM_FEATURES = {
    "lse": (_AT_HWCAP, 8, "FEAT_LSE"),
    "fullfp16": (_AT_HWCAP, 10, "FEAT_FP16"),
    "dotprod": (_AT_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "FEAT_I8MM"),
}
"""By LLVM's name: Linux's word and bit for it, and the name that macOS knows."""


def _of_each_core(name: str) -> list[int]:
    """A number that Linux gives for each core, where it does. Sizes are in KiB."""
    numbers = []
    for path in _CORES.glob(f"cpu[0-9]*/{name}"):
        with suppress(OSError, ValueError):  # An offline core's file gives EBUSY, or "<unknown>".
            numbers.append(int(path.read_text(encoding="ascii").strip().rstrip("K")))
    return numbers


def _linux_has(word: int, bit: int, _: str) -> bool:
    auxiliary = ctypes.CDLL(None).getauxval
    auxiliary.restype, auxiliary.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    return bool(auxiliary(word) >> bit & 1)


def _macos_has(_word: int, _bit: int, name: str) -> bool:
    """A release that does not know the name leaves the answer at 0."""
    answer, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    key, pointers = f"hw.optional.arm.{name}".encode(), map(ctypes.pointer, (answer, size))
    ctypes.CDLL(None).sysctlbyname(key, *pointers, None, ctypes.c_size_t(0))
    return bool(answer.value)


def _features(triple: str) -> str:
    """On Arm the system is asked: LLVM misses the dot products on Linux, and all on macOS."""
    has = _linux_has if "linux" in triple else _macos_has if "apple" in triple else None
    if has is None or not triple.startswith(("aarch64", "arm64")):
        return str(llvm.get_host_cpu_features().flatten())
    found = [f"{'-+'[has(*keys)]}{name}" for name, keys in ARM_FEATURES.items()]
    return ",".join(["+neon", "+fp-armv8", *found, "-sve"])


@cache
def host_target() -> Target:
    triple = llvm.get_process_triple()
    if "windows" in triple:
        triple += "-elf"  # As llvmlite does there: LLVM loads these objects more reliably.
    target = processor_target(triple, llvm.get_host_cpu_name(), _features(triple))
    speeds = _of_each_core("cpu_capacity") or _of_each_core("cpufreq/cpuinfo_max_freq") or [1]
    return replace(
        target,
        version=".".join(map(str, llvm.llvm_version_info)),
        l2_bytes=max(_of_each_core("cache/index2/size"), default=512) << 10,
        uneven_cores=min(speeds) < 0.85 * max(speeds),
    )
