"""Estimates the cycles of whole models on an Arm core, for edgefuse and for LiteRT.

    python -m benchmarks.chips.arm [--core cortex-a76] [--half] [--kernels 10] [MODEL ...]

A model is a file, or a name from `benchmarks.cpu`. The default is the integer models in the folder
EDGEFUSE_MODELS or, with --half, the float ones. The first run unpacks QEMU, LLVM and an Arm Python
into a cache folder. The figures rank code, and are no timings: see `cycles.py`.
"""

import argparse
import hashlib
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

import edgefuse as ef
from benchmarks import cpu, peers
from benchmarks.chips import cycles
from benchmarks.chips.debian import FOLDER, Root
from benchmarks.chips.emulation import EmulatedDriver, emulated_cpu
from benchmarks.chips.models import locate
from edgefuse.options import Options
from edgefuse.session.devices import DeviceList
from edgefuse.session.loader import Loader
from edgefuse.session.session import Session
from edgefuse.source.origin import Origin
from edgefuse.target import NAMED


@dataclass(frozen=True)
class Core:
    model: str
    """llvm-mca's. What it calls a Cortex-A76 is an A57, and the Neoverse N1 is the A76's twin."""
    part: int
    features: str = ""
    """As Linux names them."""


_ARM_8_2 = "atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
CORES = {
    "cortex-a72": Core("cortex-a72", 0xD08),
    "cortex-a76": Core("neoverse-n1", 0xD0B, _ARM_8_2),
    "neoverse-v1": Core("neoverse-v1", 0xD40, f"{_ARM_8_2} asimdfhm i8mm bf16"),
}
_SMALL = ("mobilenet_v1_025_128_uint8", "mlperf_resnet8_int8", "mlperf_kws_int8")
INTEGER = [*cpu.INTEGER, *_SMALL, "mlperf_anomaly_int8"]
FLOAT = [*(name for name in cpu.FLOAT if name != "minilm"), "mlperf_resnet8_f32", "ppocr_cls"]
_SIZES = {"ppocr_cls": (48, 192)}
_PEAKS = {"yunet_dynamic": 255, "mlperf_resnet8_f32": 255}
"""The brightest pixel, for the float models that do not take 1."""
_PYTHON = Root("python-arm64", ("bookworm",), "arm64", ("python3.11", "libstdc++6", "libgomp1"))


class _Tracer(EmulatedDriver):
    """Keeps the edges of all that it runs. Each section is a position in `launches`."""

    def __init__(self, target, folder):
        super().__init__(target, folder)
        self.edges, self.launches = [], []

    def execute(self, program, image, launches):
        after, edges = cycles.trace(["-cpu", emulated_cpu(self.target), program], image)
        for edge in edges:
            edge.section += len(self.launches)
        self.edges += edges
        self.launches += launches
        return after


def run_edgefuse(path, feeds, core, **options):
    """The outputs, the edges of the kernels, and the code of each section."""
    with tempfile.TemporaryDirectory() as folder:
        tracer = _Tracer(NAMED[core], Path(folder))
        shapes = {name: x.shape for name, x in feeds.items()}
        loader = Loader(Origin(path), Options(**options))
        outputs = ef.Model(Session(loader, DeviceList((tracer,)), shapes)).run(feeds)
    cycles.estimate(tracer.edges, CORES[core].model)
    return list(outputs.values()), tracer.edges, tracer.launches


def _litert_wheels():
    """This environment's versions, built for Arm."""
    wanted = [f"{name}=={version(name)}" for name in ("ai-edge-litert", "numpy")]
    folder = FOLDER / "-".join(wanted).replace("==", "-")
    if not folder.exists():
        platforms = [f"--platform=manylinux_2_{n}_aarch64" for n in range(17, 37)]
        install = ["install", "--quiet", "--no-deps", "--only-binary=:all:", f"--target={folder}"]
        options = [*install, "--python-version=3.11", *platforms, *wanted]
        subprocess.run([sys.executable, "-m", "pip", *options], check=True)
    return folder


def _guest_root(core, folder):
    """XNNPACK chooses its kernels by /proc/cpuinfo, and QEMU looks for that in the guest's root."""
    for name in ("lib", "usr"):
        (folder / name).symlink_to(_PYTHON.unpacked() / name)
    fields = {
        "Features": f"fp asimd evtstrm crc32 cpuid {CORES[core].features}".strip(),
        "CPU implementer": "0x41",
        "CPU architecture": 8,
        "CPU variant": "0x1",
        "CPU part": hex(CORES[core].part),
        "CPU revision": 0,
    }
    entry = "".join(f"{name}\t: {value}\n" for name, value in fields.items())
    (folder / "proc").mkdir()
    entries = [f"processor\t: {n}\n{entry}\n" for n in range(os.cpu_count())]
    (folder / "proc/cpuinfo").write_text("".join(entries))
    return folder


def run_litert(path, feeds, core):
    """The edges of `invoke`. They are kept, because an emulated Python is slow to start."""
    wheels, root = _litert_wheels(), _PYTHON.unpacked()
    kept = wheels / f"{core}-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}.pickle"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            np.savez(inputs := Path(folder) / "inputs.npz", *feeds.values())
            arguments = [
                *("-cpu", emulated_cpu(NAMED[core]), "-L", _guest_root(core, Path(folder))),
                *("-E", f"PYTHONPATH={wheels}", "-E", "OPENBLAS_NUM_THREADS=1"),
                *("-U", "OPENBLAS_CORETYPE", root / "usr/bin/python3.11", "-S", "-P"),
                *(Path(__file__).with_name("arm_litert.py"), path, inputs),
            ]
            kept.write_bytes(pickle.dumps(cycles.trace(arguments)[1]))
    edges = pickle.loads(kept.read_bytes())
    cycles.estimate(edges, CORES[core].model)
    return edges


def total(edges):
    return sum(edge.cycles for edge in edges)


def print_blocks(edges, count, listings):
    """The costliest blocks, each with the cycles of one passage and its commonest instructions."""
    spent, passages = Counter(), Counter()
    for edge in edges:
        spent[edge.block] += edge.cycles
        passages[edge.block] += edge.count
    for block, cost in spent.most_common(count):
        lines = list(map(cycles.disassemble(block).get, block))
        mix = Counter(line.split()[0] for line in lines).most_common(10)
        print(
            f"{cost / 1e3:15.0f}k  {len(block)} instructions in {cost / passages[block]:.1f} "
            f"cycles: {', '.join(f'{n} {name}' for name, n in mix)}"
        )
        print("".join(f"{'':20}{line}\n" for line in lines if listings), end="")


def print_profile(edges, launches, arguments):
    kernels = {code: [] for code in launches}
    for edge in edges:
        kernels[launches[edge.section]].append(edge)
    for code in sorted(kernels, key=lambda code: -total(kernels[code]))[: arguments.kernels]:
        own = kernels[code]
        heading = "; ".join(line[2:] for line in code.source.splitlines() if line.startswith(";"))
        print(f"{total(own) / total(edges):6.1%} {total(own) / 1e3:8.0f}k  {heading}")
        print_blocks(own, arguments.blocks, arguments.listings)


def _expected(path, feeds):
    if path.suffix != ".tflite":
        return peers.onnxruntime(path, feeds, 1)()
    is_float = path.name in cpu.FLOAT.values()  # Some have operators that only XNNPACK has.
    return peers.litert(path, feeds, 1, "AUTO" if is_float else "BUILTIN_REF")()


def make_feeds(path):
    feeds = cpu.make_feeds(path, _SIZES.get(path.stem, (cpu.IMAGE, cpu.IMAGE)))
    return {name: x * _PEAKS.get(path.stem, 1) for name, x in feeds.items()}


def _errors(outputs, expected):
    """The largest and the mean, as shares of an output's largest magnitude."""
    means = [abs(a - b).mean() / abs(b).max() for a, b in zip(outputs, expected, strict=True)]
    return f"{peers.error(outputs, expected):.1e} | {max(means):.1e}"


def compare(path, arguments):
    """Our cycles, those that they are compared with, and our error. Integers must be exact."""
    feeds, core = make_feeds(path), arguments.core
    options = {"precision": "fp16", "fast_math": True} if arguments.half else {}
    outputs, edges, launches = run_edgefuse(path, feeds, core, **options)
    expected = _expected(path, feeds)
    error = peers.error(outputs, expected)
    if error > 1e-4 and not arguments.half:
        sys.exit(f"{path.name}: the Arm kernels are {error:.3g} from the reference")
    print_profile(edges, launches, arguments)
    if arguments.half:
        stored = peers.edgefuse(path, feeds, 1, precision="fp16")()
        errors = f"{_errors(outputs, expected)} | {_errors(stored, expected)}"
        return total(edges), total(run_edgefuse(path, feeds, core)[1]), errors
    peer = run_litert(path, feeds, core) if path.suffix == ".tflite" else []
    if peer and arguments.blocks:
        print("LiteRT")
        print_blocks(peer, 4 * arguments.blocks, arguments.listings)
    return total(edges), total(peer), f"{error:.1g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"files, or {', '.join([*FLOAT, *INTEGER])}")
    parser.add_argument("--core", choices=CORES, default="cortex-a76")
    parser.add_argument("--half", action="store_true", help="half arithmetic, against our fp32")
    parser.add_argument("--kernels", type=int, help="how many to list; 10 for a single model")
    parser.add_argument("--blocks", type=int, default=0, help="how many to list of each kernel")
    parser.add_argument("--listings", action="store_true", help="print the blocks' instructions")
    arguments = parser.parse_args()
    names = arguments.models or (FLOAT if arguments.half else INTEGER)
    if arguments.kernels is None:
        arguments.kernels = 10 if len(names) == 1 else 0
    with tempfile.TemporaryDirectory() as scratch:
        rows = {name: compare(locate(name, scratch), arguments) for name in names}
    columns = "edgefuse | LiteRT | share | error"
    if arguments.half:
        columns = "half | fp32 | share | error | mean error | error of fp16 alone | its mean"
    print(f"\n| {arguments.core}, millions of modelled cycles | {columns} |")
    print("|---" * (columns.count("|") + 2) + "|")
    for name, (ours, theirs, error) in rows.items():
        beside = f"{theirs / 1e6:.4g} | {ours / theirs:.3f}" if theirs else " | "
        print(f"| {name} | {ours / 1e6:.4g} | {beside} | {error} |")
    if shares := [ours / theirs for ours, theirs, _ in rows.values() if theirs]:
        print(f"\ngeometric mean {statistics.geometric_mean(shares):.2f}, worst {max(shares):.2f}")


if __name__ == "__main__":
    main()
