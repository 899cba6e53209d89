"""A module, exported as a C library and linked into a program that can be used like a Model."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.chips.emulation import EMULATOR, LINKER, emulated_cpu

STRICT = ["-Wall", "-Wextra", "-Werror"]
FOR_OPENCL = "detect_leaks=0:use_sigaltstack=0:protect_shadow_gap=0"
"""AddressSanitizer's options. OpenCL drivers never free their compilers, and install signal stacks
of their own. NVIDIA's lists no device unless it can map memory in the sanitizer's gap."""
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_RESIZE, _RUN, _RESET = range(3)


class CError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def is_foreign(target):
    return bool(target.triple) and not target.triple.startswith(platform.machine())


def missing_tools(target):
    tools = (LINKER, EMULATOR) if is_foreign(target) else ("cc",)
    return [tool for tool in tools if not shutil.which(tool)]


def build(module, folder, sanitized=True):
    """The command that starts the program. Native ones run under AddressSanitizer."""
    target, program = module.target, Path(folder, "program")
    _, library = module.export_c(folder, name="net")
    wrapped, extra = ["malloc", "calloc", "aligned_alloc"], ["-lm", "-lpthread"]
    if target.has_work_groups:
        wrapped, extra = [*wrapped, "clCreateBuffer"], ["-DWITH_OPENCL", "-lOpenCL", "-lm"]
    compiler = [LINKER, "-static"] if is_foreign(target) else ["cc", *SANITIZED * sanitized]
    sources = [Path(__file__).with_suffix(".c"), library]
    wraps = [f"-Wl,--wrap={name}" for name in wrapped]
    command = [*compiler, *STRICT, f"-I{folder}", *sources, *wraps, *extra, "-o", program]
    subprocess.run(command, check=True)
    return [EMULATOR, "-cpu", emulated_cpu(target), program] if is_foreign(target) else [program]


class Program:
    """Use it in a `with`, whose end checks that the program freed everything and ended well."""

    def __init__(self, module, command, threads=0):
        self.module, self.limit, self._shapes = module, 0, None
        options = FOR_OPENCL if module.target.has_work_groups else ""
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self._process = subprocess.Popen(
            command, env={**os.environ, "ASAN_OPTIONS": options}, **pipes
        )
        try:
            self._ask(threads)
        except CError:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        if self._process.returncode:
            raise RuntimeError(f"the program ended with status {self._process.returncode}")

    def _received(self):
        (length,) = np.frombuffer(self._process.stdout.read(8), np.int64)
        return self._process.stdout.read(length)

    def _ask(self, *parts):
        for part in parts:
            data = part if isinstance(part, bytes) else np.array(part, np.int64).tobytes()
            self._process.stdin.write(data)
        self._process.stdin.flush()
        (code,), message = np.frombuffer(self._received(), np.int32), self._received().decode()
        if code:
            raise CError(int(code), message)

    def resize(self, shapes, limit=0):
        self._ask(_RESIZE, limit, *shapes)

    def reset(self):
        self._ask(_RESET)

    def run_as_sized(self, feeds):
        inputs = [np.asarray(feeds[spec.name]).tobytes() for spec in self.module.inputs]
        itemsizes = [spec.dtype.itemsize for spec in self.module.outputs]
        self._ask(_RUN, *(part for data in inputs for part in (len(data), data)), itemsizes)
        results = {}
        for spec in self.module.outputs:
            shape = np.frombuffer(self._received(), np.int64)
            results[spec.name] = np.frombuffer(self._received(), spec.dtype).reshape(shape)
        return results

    def run(self, feeds):
        """Gives the shapes and `self.limit` first, if they are new."""
        shapes = [np.shape(feeds[spec.name]) for spec in self.module.inputs]
        if (shapes, self.limit) != self._shapes:
            self._shapes = None
            self.resize(shapes, self.limit)
            self._shapes = shapes, self.limit
        return self.run_as_sized(feeds)


def same_bits(results, expected):
    def described(arrays):
        return [(name, y.dtype, y.shape, y.tobytes()) for name, y in arrays.items()]

    return described(results) == described(expected)
