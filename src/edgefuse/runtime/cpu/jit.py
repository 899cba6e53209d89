"""LLVM IR text to machine code, and machine code into this process."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from edgefuse.errors import DeviceError
from edgefuse.target import Target, processor_target

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_CAPABILITIES = (("lse", _AT_HWCAP, 8), ("dotprod", _AT_HWCAP, 20), ("i8mm", _AT_HWCAP2, 13))
# On x86-64 each C library function that is called takes a word of the global offset table, which
# LLVM leaves out when it reserves an object's memory. The table goes in what is left of the last
# page of writable data, so every object has one byte of that.
_WRITABLE_PAGE = "\n@writable_page = global i8 0\n"


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _of_each_core(name: str) -> list[int]:
    """A number that Linux gives for each core, where it does. Sizes are in KiB."""
    paths = Path("/sys/devices/system/cpu").glob(f"cpu[0-9]*/{name}")
    return [int(path.read_text(encoding="ascii").strip().rstrip("K")) for path in paths]


def _arm_features() -> str:
    """LLVM's own look at an Arm host misses the dot products, so Linux is asked."""
    auxiliary = ctypes.CDLL(None).getauxval
    auxiliary.restype, auxiliary.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    found = [f"{'-+'[auxiliary(word) >> bit & 1]}{name}" for name, word, bit in _ARM_CAPABILITIES]
    return ",".join(["+neon", "+fp-armv8", *found, "-sve"])


@cache
def host_target() -> Target:
    _initialize()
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


def _machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def generate(source: str, target: Target, *, assembly: bool = False) -> bytes:
    """An object file, or its assembly text."""
    machine, source = _machine(target), source + _WRITABLE_PAGE
    try:
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = target.triple, str(machine.target_data)
            module.verify()
            with (
                llvm.create_pipeline_tuning_options() as tuning,
                llvm.create_pass_builder(machine, tuning) as builder,
                llvm.create_new_module_pass_manager() as passes,
            ):
                # Kernels arrive scheduled and hoisted; only their registers are still in memory.
                passes.add_sroa_pass()
                passes.run(module, builder)
            code: bytes = (
                machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)
            )
    except RuntimeError as error:
        raise DeviceError(f"LLVM could not compile the kernels: {error}") from error
    return code


class Library:
    """Machine code, mapped into this process for as long as this object lives."""

    def __init__(self, binary: bytes) -> None:
        # Code reaches its constants by 32-bit offsets. LLVM's memory manager maps each section
        # apart, and aborts if they land too far from each other; llvmlite's maps them together.
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), _machine(host_target()), use_lmm=True
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
