"""Exports every model of a folder as a C library, and compares its answers with `ef.load`'s.

    python -m conformance.c_export MODELS [--targets host opencl] [--only mobilenet ssd]

They must be the same bits, over several runs and after a reset. An Arm library runs under QEMU, and
so do the kernels that `ef.load` calls for it. Native programs are built with -Wall -Wextra -Werror
and AddressSanitizer. The exit status is 1 if any model differs.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import edgefuse as ef
from benchmarks.chips.emulation import EmulatedDriver
from conformance.c_program import Program, build, is_foreign, missing_tools, same_bits
from edgefuse.api.device import Device

TARGETS = ("host", "cortex-a76", "cortex-a72", "opencl")
_SUFFIXES = (".tflite", ".onnx", ".tosa", ".circle")
_THREADS = 2
_SIZES = (96, 64)
"""For dynamic axes other than the batch, in the first run and in the second."""


def _feeds(module, run):
    """Seeded noise."""
    generator, feeds = np.random.default_rng(run), {}
    for n, spec in enumerate(module.inputs):
        slot = module.schedule.slots[n]
        shape = [
            size.value if size.is_const else _SIZES[run] if axis > 1 else typical
            for axis, (size, typical) in enumerate(
                zip(slot.shape, module.typical[spec.name], strict=True)
            )
        ]
        if spec.dtype.kind == "f":
            feeds[spec.name] = generator.random(shape).astype(spec.dtype)
        else:
            bytes_ = generator.bytes(int(np.prod(shape)) * spec.dtype.itemsize)
            feeds[spec.name] = np.frombuffer(bytes_, spec.dtype).reshape(shape)
    return feeds


def _loaded(path, module, target, folder):
    if is_foreign(module.target):
        return ef.load(path, Device(EmulatedDriver(module.target, folder)), threads=_THREADS)
    return ef.load(path, "cpu" if target == "host" else target, threads=_THREADS)


def agrees(path, target, folder):
    module = ef.compile(path, target, threads=_THREADS)
    if missing := missing_tools(module.target):
        sys.exit(f"{target} needs {' and '.join(missing)}")
    model, runs = _loaded(path, module, target, folder), [_feeds(module, n) for n in (0, 1)]
    expected = [model.run(feeds) for feeds in runs]
    with Program(module, build(module, folder), _THREADS) as program:
        results = [program.run(feeds) for feeds in runs]
        program.reset()
        results.append(program.run(runs[0]))
    return all(map(same_bits, results, [*expected, expected[0]]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the files' names")
    arguments = parser.parse_args()
    paths = [x for x in sorted(arguments.models.rglob("*")) if x.suffix in _SUFFIXES]
    paths = [x for x in paths if any(part in x.name for part in arguments.only)]
    if not paths:
        parser.error(f"{arguments.models} has no such model")
    failures = 0
    for target in arguments.targets:
        for path in paths:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    verdict = "same bits" if agrees(path, target, Path(folder)) else "DIFFERENT"
                except Exception as error:
                    verdict = f"FAILED: {type(error).__name__}: {error}"
            failures += verdict != "same bits"
            print(f"{target:12}{path.name:42}{verdict}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
