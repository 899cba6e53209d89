"""What edgefuse costs around its kernels: import, cached loads, each run's Python, and memory.

python benchmarks/overheads.py [--only NAME ...]

Loads and plans are timed in processor seconds, which other work on the machine disturbs least.
"""

import argparse
import inspect
import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import networks
import numpy as np

import edgefuse as ef
from edgefuse.memory.planner import Packer


def megabytes(field):
    with open("/proc/self/status") as status:
        words = status.read().split()
    return int(words[words.index(field) + 1]) / 1024


def in_new_process(code, *arguments, repeats=1):
    """The least of each number that the code prints."""
    code = f"import sys, time\n{inspect.getsource(megabytes)}\n{code}"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    rows = [subprocess.check_output(command, text=True).split() for _ in range(repeats)]
    return np.array(rows, float).min(axis=0)


def starts(folder):
    path = folder / "mobilenet_v2.onnx"
    path.write_bytes(networks.mobilenet_v2())
    code = """
import numpy
start = time.process_time()
import edgefuse as ef
imported = time.process_time()
ef.load(sys.argv[1], "cpu")
print(imported - start, time.process_time() - imported)
"""
    _, cold = in_new_process(code, path)
    importing, cached = in_new_process(code, path, repeats=7)
    print(f"import edgefuse, after NumPy: {importing:.3f} s")
    print(f"MobileNetV2, cold load: {cold:.2f} s")
    print(f"MobileNetV2, cached load: {cached:.3f} s")


def sketches(folder):
    path = folder / "mobilenet_v2.onnx"
    path.write_bytes(networks.mobilenet_v2())
    code = """
import edgefuse as ef
start, source = time.process_time(), sys.argv[1]
if sys.argv[2] == "sketch":
    b = ef.Builder()
    rgb = ef.ops.cast(ef.ops.nv12_to_rgb(b.input("frame", (1, 1620, 1920), "uint8")), "float32")
    image = ef.ops.transpose(ef.ops.resize(rgb, size=224), (0, 3, 1, 2))
    b.output("best", ef.ops.top_k(b.call(source, [image])["logits"], 5)[1])
    source = b.graph()
ef.load(source, "cpu")
print(time.process_time() - start)
"""
    for kind in ("file", "sketch"):
        (cached,) = in_new_process(code, path, kind, repeats=4)  # The first one compiles.
        print(f"MobileNetV2 as a {kind}, built and loaded from the cache: {cached:.3f} s")


def runs(_):
    b = ef.Builder()
    b.output("y", b.input("x", (4,)) + 1)
    model, x = ef.load(b.graph(), "cpu"), np.zeros(4, np.float32)
    feeds, out = {"x": x}, {"y": x.copy()}
    tensors = [{name: ef.device("cpu").empty(x.shape)} for name in "xy"]
    for name, run in (
        ("run", lambda: model.run(feeds)),
        ("run(out=)", lambda: model.run(feeds, out)),
        ("run, with a Tensor", lambda: model.run(tensors[0])),
        ("run(out=), with Tensors", lambda: model.run(*tensors)),
    ):
        seconds = min(timeit.repeat(run, number=200, repeat=200)) / 200
        print(f"{name} of one tiny kernel: {seconds * 1e6:.1f} µs")
    before = megabytes("VmRSS:")
    for _ in range(100_000):
        model.run(feeds)
    print(f"100,000 runs: {megabytes('VmRSS:') - before:+.1f} MB")


def outputs(_):
    for count in (100, 1000):
        b = ef.Builder()
        x = b.input("x", (4,))
        for n in range(count):
            b.output(f"y{n}", x + n)
        model, feeds = ef.load(b.graph(), "cpu"), [np.zeros(4, np.float32)]
        out = model.run(feeds)
        for name, run in (
            ("run", partial(model.run, feeds)),
            ("run(out=)", partial(model.run, feeds, out)),
        ):
            seconds = min(timeit.repeat(run, number=1, repeat=20))
            print(f"{name} with {count:,} outputs: {seconds * 1e3:.2f} ms")


def peaks(folder):
    path = folder / "resnet50.onnx"
    path.write_bytes(networks.resnet50())
    ours = 'import edgefuse as ef\nmodel = ef.load(sys.argv[1], "cpu")\nrun = model.run'
    theirs = """import onnxruntime
model = onnxruntime.InferenceSession(sys.argv[1])
run = lambda feeds: model.run(None, {model.get_inputs()[0].name: feeds[0]})"""
    end = """
import numpy
run([numpy.zeros((1, 3, 224, 224), "float32")])
print(megabytes("VmHWM:"), megabytes("VmRSS:"))"""
    for name, code in (("cold", ours), ("cached", ours), ("in ONNX Runtime", theirs)):
        peak, after = in_new_process(code + end, path)
        print(f"ResNet-50, {name}: peak {peak:.0f} MB, then {after:.0f} MB")


def planner(_):
    rng = np.random.default_rng(0)
    for longest in (8, 3000):
        lifetimes = [(n, n + int(rng.integers(1, longest))) for n in range(10_000)]
        sizes = (rng.integers(1, 1000, 10_000) * 256).tolist()
        start = time.process_time()
        Packer(lifetimes).offsets(sizes)
        print(f"10,000 tensors, living up to {longest} steps: {time.process_time() - start:.2f} s")


def main():
    parts = {part.__name__: part for part in (starts, sketches, runs, outputs, peaks, planner)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(EDGEFUSE_CACHE=folder, ORT_DISABLE_TELEMETRY="1")
        for name in names:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
