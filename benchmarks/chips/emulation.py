"""A driver that compiles Arm kernels in this process, and runs only those under QEMU."""

import subprocess

import numpy as np

from edgefuse.program import Loop, leaves
from edgefuse.runtime.cpu import CpuDriver
from edgefuse.runtime.driver import Port, Replay, Slice
from edgefuse.runtime.memory import Address

LINKER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def emulated_cpu(target):
    """QEMU 7 has no model of the newer cores, but "max" has all of their instructions."""
    return "max,sve=off,sme=off" if target.has_feature("i8mm") else target.cpu


class EmulatedDriver(CpuDriver):
    def __init__(self, target, folder):
        super().__init__(target)
        self.folder = folder

    def load(self, binaries, codes):
        return list(zip(binaries, codes, strict=True))

    def record(self, kernels, steps, ports, threads):
        return _Emulation(self, kernels, steps)

    def execute(self, program, image, launches):
        """The memory that `program` leaves. `launches` are the codes of its numbered sections."""
        command = [EMULATOR, "-cpu", emulated_cpu(self.target), program]
        return subprocess.run(command, input=image, capture_output=True, check=True).stdout


class _Emulation(Replay):
    """A C program reads all of the memory as one image, makes the calls, and writes it back.

    It marks each call as a section, for `blocks.c`.
    """

    def __init__(self, driver, kernels, steps):
        self.driver, self.kernels, self.steps = driver, kernels, steps
        self.codes, self.calls = [code for _, code in kernels], list(leaves(steps))

    def resize(self, registers, arena):
        self.registers, self.arena = registers.copy(), arena

    def _number(self, x):
        return x if isinstance(x, int) else int(self.registers[x.number])

    def _place(self, x):
        if isinstance(x, Slice):
            return Address(self.arena.memories[0], self._number(x.offset))
        return x

    def run(self, arguments):
        arrays = {n: x.reshape(-1).view(np.uint8) for n, x in enumerate(arguments)}
        places = [self._place(x) for call in self.calls for x in call.buffers]
        arrays |= {x.memory: x.memory.data for x in places if not isinstance(x, Port)}
        ends = np.cumsum([0, *(-(-x.size // 64) * 64 for x in arrays.values())])
        self.starts = dict(zip(arrays, ends.tolist(), strict=False))
        image = np.zeros(ends[-1], np.uint8)
        for key, x in arrays.items():
            image[self.starts[key] :][: x.size] = x
        launches = [self.codes[call.code] for call in self.calls]
        after = self.driver.execute(self._link(image.size), image.tobytes(), launches)
        for n, x in enumerate(arguments):
            if x.flags.writeable:
                arrays[n][:] = np.frombuffer(after, np.uint8, x.nbytes, self.starts[n])

    def _link(self, size):
        folder, objects = self.driver.folder, [f"{code.name}.o" for code in self.codes]
        for name, (binary, _) in zip(objects, self.kernels, strict=True):
            (folder / name).write_bytes(binary)
        lines = [
            *(f"#include <{name}.h>" for name in ("stdio", "sys/syscall", "unistd")),
            f"static _Alignas(64) char image[{size}];",
            *(f"void {code.name}(long *, long, long);" for code in self.codes),
            "int main() { fread(image, 1, sizeof image, stdin);",
            *self._statements(self.steps, iter(range(len(self.calls)))),
            "syscall(SYS_getppid, -1); fwrite(image, 1, sizeof image, stdout); }",
        ]
        (folder / "main.c").write_text("\n".join(lines))
        build = [LINKER, "-static", "main.c", *objects, "-lm", "-o", "main"]
        subprocess.run(build, cwd=folder, check=True)
        return folder / "main"

    def _offset(self, buffer):
        if isinstance(place := self._place(buffer), Port):
            return self.starts[place.position]
        return self.starts[place.memory] + place.offset

    def _statements(self, steps, sections):
        for step in steps:
            if isinstance(step, Loop):
                counted = "1" if step.count is None else f"n < {self._number(step.count)}"
                holds = "1" if step.condition is None else f"image[{self._offset(step.condition)}]"
                yield f"for (long n = 0; {counted} && {holds}; n++) {{"
                yield from self._statements(step.steps, sections)
                yield "}"
                continue
            words = [f"(long)image + {self._offset(x)}" for x in step.buffers]
            words += [str(self._number(x)) for x in step.symbols]
            yield f"syscall(SYS_getppid, {next(sections)});"
            yield f"for (long t = 0; t < {self._number(step.grid[0])}; t++)"
            yield f"    {self.codes[step.code].name}((long[]){{{', '.join(words)}}}, t, 0);"

    def profile(self, arguments):
        raise NotImplementedError
