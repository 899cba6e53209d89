"""Times the GPU backends and their peers in turns, after checking every answer.

    python -m benchmarks.gpu [--backends cuda opencl] [--networks resnet50] [--tune] [--profile]
    python -m benchmarks.gpu --backends vulkan opencl --peers ncnn

Batch 1 is timed from host arrays to host arrays. Batch 32 has its input on the device, and with
`--resident` every input and output is there. Expected answers are ONNX Runtime's on the CPU.
`--model` adds a file, which is checked against `cpu`. `--compile` adds `torch.compile` under a CUDA
graph, and compares with that. ncnn runs the convolutional networks at batch 1, on Vulkan.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime

import edgefuse as ef
from benchmarks import networks
from edgefuse.api.inspection import profile

TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2}
SETTINGS = {"fp32": ("fp32", 1), "fp16": ("fp16", 1), "fp16x32": ("fp16", 32)}
TOKENS = 64
SEQUENCES = ("encoder", "whisper")


@cache
def model_file(name, batch):
    if name == "encoder":
        return networks.encoder(TOKENS)
    return Path(name).read_bytes() if Path(name).suffix else getattr(networks, name)(batch)


def feeds_for(model):
    random = np.random.default_rng(0)

    def feed(spec):
        if spec.dtype == np.int64:
            return random.integers(0, 30000 if spec.name == "input_ids" else 2, spec.shape)
        shape = [n if isinstance(n, int) else 1 for n in spec.shape]
        if spec.dtype.kind == "f":
            return random.standard_normal(shape, np.float32)
        return random.integers(0, 256, shape).astype(spec.dtype)

    return {spec.name: feed(spec) for spec in model.inputs}


def compile_ahead(name, precision, batch, backend, options):
    """Fills the disk cache."""
    model = ef.load(model_file(name, batch), backend, precision=precision, **options)
    model.run(feeds_for(model))


def median_times(runners, rounds=7, seconds=0.04):
    """Milliseconds for each, from short bursts that take turns."""
    samples = {label: [] for label in runners}
    for _, (label, run) in product(range(rounds), runners.items()):
        run()
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            run()
            samples[label].append(time.perf_counter() - start)
    return {label: 1e3 * statistics.median(times) for label, times in samples.items()}


def peers(name, precision, batch, feeds, args):
    found = torch_peers(name, precision, batch, feeds, args) if "torch" in args.peers else {}
    if "ncnn" in args.peers and batch == 1 and name not in SEQUENCES and not args.resident:
        from benchmarks import ncnn_peer

        found["ncnn"] = ncnn_peer.runner(model_file(name, batch), precision, feeds["input"])
    return found


def torch_peers(name, precision, batch, feeds, args):
    from benchmarks import gpu_peer

    dtype, array = gpu_peer.DTYPES[precision], next(iter(feeds.values()))
    if name in SEQUENCES:
        forward = getattr(gpu_peer, name)(dtype)
    else:
        forward = gpu_peer.convolutional(model_file(name, batch), dtype)
    forwards = {"compiled": gpu_peer.compiled(forward)} if args.compile else {}
    places = {"on_device": batch > 1 or args.resident, "stays": args.resident}
    return {
        f"PyTorch {mode}": gpu_peer.runner(function, array, graphed=mode != "eager", **places)
        for mode, function in (forwards | {"graph": forward, "eager": forward}).items()
    }


def peer_of(args):
    if args.peers[:1] == ["ncnn"]:
        return "ncnn"
    return "PyTorch compiled" if args.compile else "PyTorch graph"


def first_output(model, feeds):
    return next(iter(model.run(feeds).values()))


def on_device(backend, feeds):
    tensors = {name: ef.device(backend).empty(x.shape, x.dtype) for name, x in feeds.items()}
    for name, tensor in tensors.items():
        tensor.copy_from(feeds[name])
    return tensors


def resident(model, backend, feeds):
    """A function that runs the model on the device, and returns one that fetches its output."""
    inputs, out = on_device(backend, feeds), on_device(backend, model.run(feeds))
    fetch = next(iter(out.values())).numpy

    def run():
        model.run(inputs, out=out)
        return fetch

    return run


def print_profile(label, model, feeds):
    for row in [profile(model, feeds) for _ in range(3)][-1]:
        heading = "; ".join(re.findall("^(?://|;) (.*)", row.kernel.source, re.MULTILINE))
        print(f"  {label} {1e6 * row.seconds:7.1f} us  {row.kernel.name}: {heading}", flush=True)


def print_heading(args):
    print(f"\n| Model | Precision | Batch | Runtime | ms | Of {peer_of(args)} | Kernels | Error |")
    print("|---" * 8 + "|")


def measure(name, precision, batch, variants, args):
    data, runners, models = model_file(name, batch), {}, {}
    for label, (backend, options) in variants.items():
        model = models[label] = ef.load(data, backend, precision=precision, **options)
        feeds = feeds_for(model)
        if args.resident:
            runners[label] = resident(model, backend, feeds)
        else:
            inputs = on_device(backend, feeds) if batch > 1 else feeds
            runners[label] = partial(first_output, model, inputs)
    if Path(name).suffix:
        expected = first_output(ef.load(data, "cpu"), feeds)
    else:
        expected = onnxruntime.InferenceSession(data).run(None, feeds)[0]
        runners |= peers(name, precision, batch, feeds, args)
    answers = {label: run()() if args.resident else run() for label, run in runners.items()}
    errors = {
        label: np.abs(y.astype(float) - expected).max() / np.abs(expected.astype(float)).max()
        for label, y in answers.items()
        if label in models or name != "encoder"
    }
    limit = TOLERANCE[precision] * (expected.dtype.kind == "f")
    times, peer = median_times(runners), peer_of(args)
    for label, spent in times.items():
        share = f"{spent / times[peer]:.2f}" if peer in times else ""
        kernels = len(models[label].plan.kernels) if label in models else ""
        error = f"{errors[label]:.0e}" if label in errors else ""
        cells = (Path(name).stem, precision, batch, label, f"{spent:.3f}", share, kernels, error)
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    for label, model in models.items() if args.profile else ():
        print_profile(label, model, feeds)
    return all(error <= limit for error in errors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cuda", "opencl"])
    parser.add_argument("--peers", nargs="*", choices=("torch", "ncnn"), default=["torch"])
    parser.add_argument("--networks", nargs="*", default=["mobilenet_v2", "resnet50", "encoder"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--model", action="append", default=[], help="a .tflite or .onnx file")
    parser.add_argument("--tune", action="store_true", help="also time tune=True")
    parser.add_argument("--unfused", action="store_true", help="also time fuse=False")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--resident", action="store_true", help="keep all tensors on the device")
    parser.add_argument("--profile", action="store_true", help="list each kernel's time")
    args = parser.parse_args()
    variants = {backend: (backend, {}) for backend in args.backends}
    first = args.backends[0]
    if args.unfused:
        variants[f"{first} unfused"] = (first, {"fuse": False})
    cases = [(name, *SETTINGS[key]) for name in args.networks for key in args.settings]
    cases = [case for case in cases if case[0] not in SEQUENCES or case[2] == 1]
    cases += [(path, "fp32", 1) for path in args.model]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(compile_ahead, *c, *v) for c in cases for v in variants.values()]
        for job in jobs:
            job.result()
    if args.tune:
        variants[f"{first} tuned"] = (first, {"tune": True})
    print(*(f"{backend}: {ef.device(backend).name}" for backend in args.backends), sep="\n")
    print_heading(args)
    if not all([measure(*case, variants, args) for case in cases]):  # noqa: C419
        raise SystemExit("an answer is outside its tolerance")


if __name__ == "__main__":
    main()
