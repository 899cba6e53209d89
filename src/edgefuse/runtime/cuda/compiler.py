"""Compiles CUDA C++ with NVRTC. It needs no GPU."""

from __future__ import annotations

from cuda.bindings import nvrtc

from edgefuse.errors import DeviceError
from edgefuse.runtime.cuda.versions import driver_version, install_command


def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(
            f"the cuda backend needs NVRTC ({str(error).strip()}). Install it with "
            f"{install_command(driver_version())}, or with the CUDA toolkit or JetPack."
        ) from None
    return major, minor


def compile_source(source: str, capability: int) -> bytes:
    """Machine code for GPUs of this compute capability, or PTX for those newer than NVRTC."""
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if capability < min(known):
        raise DeviceError(
            f"NVRTC {nvrtc_version()[0]} no longer compiles for compute capability "
            f"{capability / 10}. NVRTC 12 goes back to 5.0: pip install 'edgefuse[cuda12]'."
        )
    nearest = max(version for version in known if version <= capability)
    is_native = nearest == capability
    name = f"{'sm' if is_native else 'compute'}_{nearest}"
    name += "a" * (name == "sm_90")  # For warpgroups' instructions, which no later GPU has.
    options = [f"--gpu-architecture={name}", "--fmad=false"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            message = log.rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"NVRTC failed with {status.name}:\n{message}")
        measure = nvrtc.nvrtcGetCUBINSize if is_native else nvrtc.nvrtcGetPTXSize
        binary = bytes(measure(program)[1])
        (nvrtc.nvrtcGetCUBIN if is_native else nvrtc.nvrtcGetPTX)(program, binary)
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)
