"""Runs the compilers of GPUs that are not here, and keeps their listings by kernel source.

Mesa's take a stand-in for the kernel's driver, which can build kernels but run none. Debian builds
the one for Mali only for Arm, so it runs under QEMU. Intel's has a command of its own.
"""

import gzip
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chips import gpu_guest
from benchmarks.chips.debian import FOLDER, Root

_MESA = ("mesa-opencl-icd", "mesa-drm-shim", "python3-minimal", "libpython3-stdlib")
_ARM_MESA = Root("mesa-arm64", ("trixie", "trixie-backports"), "arm64", _MESA)
_NATIVE_MESA = Root("mesa", ("trixie", "trixie-backports"), "amd64", _MESA)
_QEMU = Root("qemu-10", ("trixie",), "amd64", ("qemu-user",))
_INTEL = Root("intel", ("sid",), "amd64", ("intel-ocloc", "libigc2", "libigdfcl2"))
_LISTING = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def python_on_mali(packages, **settings):
    """What runs the Python of an Arm root under QEMU, with a stand-in for Mali's driver."""
    root = packages.unpacked()
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    libraries = root / "usr/lib/aarch64-linux-gnu"
    settings["LD_LIBRARY_PATH"] = ":".join(str(libraries / x) for x in ("", "blas", "lapack"))
    settings["LD_PRELOAD"] = libraries / "libpanfrost_noop_drm_shim.so"
    return [
        *(_QEMU.unpacked() / "usr/bin/qemu-aarch64", "-cpu", "cortex-a76", "-L", root),
        *(word for name, value in settings.items() for word in ("-E", f"{name}={value}")),
        root / "usr/bin/python3",
    ]


@dataclass(frozen=True)
class Mesa:
    driver: str
    gpu: str

    @property
    def name(self):
        return f"{self.driver}-{self.gpu}"

    def build(self, paths, folder):
        # Mesa takes seconds to prepare its library of functions, and keeps it in its cache. Each
        # build gets a copy of that alone, because a kernel from the cache would print no listing.
        prepared = FOLDER / f"{self.name}.prepared"
        if not prepared.exists():
            self._run([], folder)
            (folder / "cache").mkdir(exist_ok=True)
            shutil.copytree(folder / "cache", prepared, dirs_exist_ok=True)
        shutil.copytree(prepared, folder / "cache", dirs_exist_ok=True)
        logs = []
        while len(logs) < len(paths):
            *done, rest = self._run(paths[len(logs) :], folder).split(gpu_guest.END_OF_KERNEL)
            logs += done
            if len(logs) < len(paths):
                logs.append(f"build failed: the compiler died: {rest[-300:]}")
        return logs

    def _run(self, paths, folder):
        settings = {
            **dict.fromkeys(("PAN_GPU_ID", "FD_GPU_ID", "AMDGPU_GPU_ID"), self.gpu),
            "RUSTICL_ENABLE": self.driver,
            "MESA_SHADER_CACHE_DIR": str(folder / "cache"),
            "BIFROST_MESA_DEBUG": "shaders,shaderdb,statsabs",
            "IR3_SHADER_DEBUG": "cs",
            "FD_MESA_DEBUG": "serialc",  # Or a listing may come after the end of its build.
            "AMD_DEBUG": "cs,asm,stats",
        }
        python = self._emulated() if self.driver == "panfrost" else self._native(folder)
        command = [*python, "-S", shutil.copy(gpu_guest.__file__, folder), *paths]
        result = subprocess.run(command, env={"PATH": os.environ["PATH"], **settings}, **_LISTING)
        if result.returncode and not paths:
            sys.exit(f"{self.driver} does not start: {result.stdout[-2000:]}")
        return result.stdout

    def _emulated(self):
        vendors = _ARM_MESA.unpacked() / "etc/OpenCL/vendors"
        return python_on_mali(_ARM_MESA, OCL_ICD_VENDORS=vendors)

    def _native(self, folder):
        """Rusticl looks for its library under /usr, so bubblewrap puts the root there."""
        root, shim = _NATIVE_MESA.unpacked(), self.driver.replace("radeonsi", "amdgpu")
        return [
            *("bwrap", "--ro-bind", root / "usr", "/usr", "--ro-bind", root / "etc", "/etc"),
            *("--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64"),
            *("--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp", "--bind", folder, folder),
            *("--setenv", "LD_PRELOAD", f"lib{shim}_noop_drm_shim.so", "/usr/bin/python3"),
        ]


@dataclass(frozen=True)
class Intel:
    gpu: str

    @property
    def name(self):
        return f"intel-{self.gpu}"

    def build(self, paths, _folder):
        return [self._build(path, path.with_suffix("")) for path in paths]

    def _build(self, path, output):
        root = _INTEL.unpacked()
        program = next(root.glob("usr/bin/ocloc-*")).relative_to(root)
        steps = [
            [
                *("compile", "-file", path, "-options", gpu_guest.OPTIONS),
                *("-out_dir", output, "-output", "kernel", "-output_no_suffix"),
            ],
            ["disasm", "-file", output / "kernel.bin", "-dump", output / "parts"],
        ]
        for step in steps:
            command = [*_INTEL.command(program, "usr/lib"), *step, "-device", self.gpu]
            if (result := subprocess.run(command, cwd=path.parent, **_LISTING)).returncode:
                return f"build failed: {result.stdout}"
        parts = [output / "parts/.ze_info", *(output / "parts").glob(".text.*.asm")]
        return "\n".join(part.read_text() for part in parts)


def logs_of(compiler, sources):
    """What the compiler prints for each source. Only those that it has not seen are built."""
    store = FOLDER / "listings" / compiler.name
    store.mkdir(parents=True, exist_ok=True)
    kept = [store / f"{hashlib.sha256(x.encode()).hexdigest()[:32]}.gz" for x in sources]
    new = {path: x for path, x in zip(kept, sources, strict=True) if not path.exists()}
    if new:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{n}.cl") for n in range(len(new))]
            for file, source in zip(files, new.values(), strict=True):
                file.write_text(source)
            for path, log in zip(new, compiler.build(files, Path(folder)), strict=True):
                path.write_bytes(gzip.compress(log.encode(), 1))
    return [gzip.decompress(path.read_bytes()).decode() for path in kept]
