"""Builds a model's kernels with Mesa's Vulkan driver for a GPU that is not here.

    python -m benchmarks.chips.vulkan [--chip mali-g610] [--half] [MODEL ...]

The kernels are made for what that driver says of its chip. Nothing runs. The exit status is 1 if a
kernel does not build.
"""

import argparse
import json
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import edgefuse
from benchmarks.chips import gpu, gpu_compilers
from benchmarks.chips.debian import FOLDER, Root
from benchmarks.chips.models import locate
from edgefuse.options import Options
from edgefuse.target import runnable_on

_PACKAGES, _SUITES = ("mesa-vulkan-drivers", "mesa-drm-shim"), ("trixie", "trixie-backports")
_NATIVE = Root("vulkan", _SUITES, "amd64", _PACKAGES)
_ARM = Root("vulkan-arm64", _SUITES, "arm64", (*_PACKAGES, "python3-numpy"))
CHIPS = {
    "mali-g610": (_ARM, "panfrost", "panfrost", {"PAN_GPU_ID": "a867"}),
    "adreno-660": (_NATIVE, "freedreno", "freedreno", {"FD_GPU_ID": "660"}),
    "amd": (_NATIVE, "radeon", "amdgpu", {"AMDGPU_GPU_ID": "rembrandt"}),
    "nvidia": (_NATIVE, "nouveau", "nouveau", {"NOUVEAU_CHIPSET": "172"}),
}
"""Where its Mesa is, that one's driver, the stand-in for the kernel's, and what picks the chip."""
MODELS = ["mobilenet_v2", "mobilenet_v2_int8"]


def _started(chip, folder):
    root, driver, shim, settings = CHIPS[chip]
    system = "aarch64" if root is _ARM else "x86_64"
    libraries = root.unpacked() / f"usr/lib/{system}-linux-gnu"
    described = {"library_path": f"{libraries}/libvulkan_{driver}.so", "api_version": "1.4.0"}
    manifest = folder / "driver.json"
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": described}))
    if root is _ARM:
        python = gpu_compilers.python_on_mali(root)
    else:
        *loader, program = root.command(sys.executable)
        python = [*loader, "--preload", libraries / f"lib{shim}_noop_drm_shim.so", program]
    environment = {
        "PYTHONPATH": str(Path(edgefuse.__file__).parents[1]),
        "VK_DRIVER_FILES": str(manifest),
        "PYTHONPYCACHEPREFIX": str(FOLDER / "bytecode"),
        "MESA_SHADER_CACHE_DISABLE": "true",
        **settings,
    }
    command = [*python, "-P", Path(__file__).with_name("vulkan_guest.py")]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _answer(guest, doing):
    try:
        return pickle.load(guest.stdout)
    except EOFError:
        sys.exit(f"the driver failed to {doing}")


def _built(guest, code):
    pickle.dump(code, guest.stdin)
    guest.stdin.flush()
    return _answer(guest, f"build {code.name}")


def _figure(statistics, pattern):
    return sum(value for name, value in statistics.items() if re.search(pattern, name, re.I))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"files, or names such as {', '.join(MODELS)}")
    parser.add_argument("--chip", choices=CHIPS, default="mali-g610")
    parser.add_argument("--half", action="store_true", help="fp16 with fast_math")
    arguments = parser.parse_args()
    options = Options("fp16", fast_math=True) if arguments.half else Options()
    with tempfile.TemporaryDirectory() as scratch, _started(arguments.chip, Path(scratch)) as guest:
        target, shapes = _answer(guest, "start")
        target = replace(target, matrix_shapes=tuple(shapes))
        print(f"{target.name}: {target.version}\nIt has {target.features}.")
        print(f"It takes the kernels of {', '.join(runnable_on(target)) or 'no named target'}.")
        print(f"\n| Model | Kernels built | With matrices | Spill | Instructions |\n{'|---' * 5}|")
        for name in arguments.models or MODELS:
            launches = gpu.launches_of(locate(name, scratch), target, options)
            codes = dict.fromkeys(code for code, *_ in launches)
            built = [_built(guest, code) for code in codes]
            cells = (
                *(name, len(built), sum("CooperativeMatrix" in code.source for code in codes)),
                sum(_figure(x, r"spill(?!s to reg)|^STP") > 0 for x in built),
                sum(_figure(x, r"^instructions?( count)?$") for x in built),
            )
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
