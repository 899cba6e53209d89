"""Processors other than this one: narrower x86 ones run here, and Arm ones under QEMU."""

import shutil
import subprocess

import numpy as np
import pytest

from edgefuse.native.processor import host_target
from edgefuse.runtime.cpu import CpuDriver
from edgefuse.runtime.driver import Call, Port, Replay, Slice
from edgefuse.runtime.memory import Address
from edgefuse.target import NAMED, runnable_on

X86 = [name for name, target in NAMED.items() if target.has_feature("sse2")]
ARM = ["cortex-a53", "cortex-a76", "neoverse-v1"]
_LINKER, _EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def driver_for(cpu, folder):
    if cpu in ARM:
        if not (shutil.which(_LINKER) and shutil.which(_EMULATOR)):
            pytest.skip(f"Arm kernels need {_LINKER} and {_EMULATOR}")
        return EmulatedDriver(NAMED[cpu], folder)
    if cpu not in runnable_on(host_target()):
        pytest.skip(f"this processor cannot run code for {cpu}")
    return CpuDriver(NAMED[cpu])


class EmulatedDriver(CpuDriver):
    def __init__(self, target, folder):
        super().__init__(target)
        self.folder = folder

    def load(self, binaries, codes):
        return list(zip(binaries, codes, strict=True))

    def record(self, kernels, calls, ports, threads):
        return _Emulation(self, kernels, calls)


class _Emulation(Replay):
    """A C program reads all of the memory as one image, makes the calls, and writes it back."""

    def __init__(self, driver, kernels, calls):
        self.driver, self.kernels, self.template = driver, kernels, calls
        self.codes = [code for _, code in kernels]

    def resize(self, registers, arena):
        def number(x):
            return x if isinstance(x, int) else int(registers[x.number])

        def place(x):
            return Address(arena.memories[0], number(x.offset)) if isinstance(x, Slice) else x

        self.calls = [
            Call(x.code, [*map(place, x.buffers)], [*map(number, x.symbols)], [number(x.grid[0])])
            for x in self.template
        ]

    def run(self, arguments):
        arrays = {n: x.reshape(-1).view(np.uint8) for n, x in enumerate(arguments)}
        for call in self.calls:
            arrays |= {b.memory: b.memory.data for b in call.buffers if not isinstance(b, Port)}
        ends = np.cumsum([0, *(-(-x.size // 64) * 64 for x in arrays.values())])
        starts = dict(zip(arrays, ends.tolist(), strict=False))
        image = np.zeros(ends[-1], np.uint8)
        for key, x in arrays.items():
            image[starts[key] :][: x.size] = x
        folder = self.driver.folder
        objects = [f"{code.name}.o" for code in self.codes]
        for name, (binary, _) in zip(objects, self.kernels, strict=True):
            (folder / name).write_bytes(binary)
        (folder / "main.c").write_text(self._program(starts, image.size))
        build = [_LINKER, "-static", "main.c", *objects, "-lm", "-o", "main"]
        subprocess.run(build, cwd=folder, check=True)
        # QEMU 7 has no model of the newer cores, but "max" has all of their instructions.
        cpu = "max" if self.driver.target.has_feature("i8mm") else self.driver.target.cpu
        command = [_EMULATOR, "-cpu", cpu, "./main"]
        done = subprocess.run(
            command, cwd=folder, input=image.tobytes(), capture_output=True, check=True
        )
        for n, x in enumerate(arguments):
            if x.flags.writeable:
                arrays[n][:] = np.frombuffer(done.stdout, np.uint8, x.nbytes, starts[n])

    def _program(self, starts, size):
        lines = ["#include <stdio.h>", f"static _Alignas(64) char image[{size}];"]
        lines += [f"void {code.name}(long *, long, long);" for code in self.codes]
        lines.append("int main() { fread(image, 1, sizeof image, stdin);")
        for call in self.calls:
            offsets = [
                starts[b.position] if isinstance(b, Port) else starts[b.memory] + b.offset
                for b in call.buffers
            ]
            words = ", ".join([*(f"(long)image + {n}" for n in offsets), *map(str, call.symbols)])
            kernel = self.codes[call.code].name
            lines.append(
                f"for (long t = 0; t < {call.grid[0]}; t++) {kernel}((long[]){{{words}}}, t, 0);"
            )
        return "\n".join([*lines, "fwrite(image, 1, sizeof image, stdout); }"])

    def profile(self, arguments):
        raise NotImplementedError
