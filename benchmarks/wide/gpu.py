"""Times the architectures on `cuda` in fp16, beside `torch.compile`, and sorts them by our share.

    python -m benchmarks.wide.gpu [--only yolo unet] [--profile]

The peer has frozen weights, channels last, its libraries' fused attention and a CUDA graph. Inputs
and outputs stay on the device. Each architecture is prepared in a process of its own, and when all
are ready they are timed one by one. The exit status is 1 for a failure or a wrong answer.
"""

import argparse
import multiprocessing
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import edgefuse as ef
from benchmarks import peers
from benchmarks.gpu import TOLERANCE, median_times, print_profile, resident
from benchmarks.shapes.bench import heading, row
from benchmarks.wide.files import FOLDER, Files
from benchmarks.wide.names import ARCHITECTURES


def _peer(name):
    import torch

    from benchmarks import gpu_peer
    from benchmarks.wide.architectures import built

    module, x = built(name, exported=False)
    forward = gpu_peer.module(module, torch.float16)
    forward(x.cuda())  # Some modules make their tables in the first run.
    compiled = gpu_peer.compiled(forward)
    return gpu_peer.runner(compiled, x.numpy(), graphed=True, on_device=True, stays=True)


def _prepare(name, folder):
    """Our model, its feeds, each runtime's runner, and their errors."""
    warnings.simplefilter("ignore")
    path, feeds = Files(folder)[name]
    model = ef.load(path, "cuda", precision="fp16", shapes={"x": feeds["x"].shape})
    runners = {"edgefuse": resident(model, "cuda", feeds), "peer": _peer(name)}
    expected = peers.onnxruntime(path, feeds, 1)()
    return model, feeds, runners, [peers.error([run()()], expected) for run in runners.values()]


def _measure(name, arguments, ready, turn):
    try:
        model, feeds, runners, errors = _prepare(name, arguments.models)
    finally:
        ready.wait()
    with turn:
        times = median_times(runners, rounds=5, seconds=0.02)
        if arguments.profile:
            print_profile(name, model, feeds)
    return *times.values(), len(model.plan.kernels), *errors


def measured(names, arguments):
    """A future for each. No process exits, which would disturb the others, until all are timed."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        shared = arguments, manager.Barrier(len(names)), manager.Lock()
        return {name: pool.submit(_measure, name, *shared) for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--models", type=Path, default=FOLDER, help="where the exports are kept")
    parser.add_argument("--at-once", type=int, default=32, help="processes; each takes 3 GB")
    parser.add_argument("--profile", action="store_true", help="list each kernel's time")
    arguments, jobs, rows, failures = parser.parse_args(), {}, [], []
    names = [name for name in ARCHITECTURES if any(part in name for part in arguments.only)]
    for first in range(0, len(names), arguments.at_once):
        jobs |= measured(names[first : first + arguments.at_once], arguments)
    for name, job in jobs.items():
        if job.exception():
            failures.append(f"{name}: {job.exception()!r}")
            continue
        ours, theirs, kernels, *errors = job.result()
        cells = f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}", kernels
        rows.append((ours / theirs, name, *cells, *(f"{x:.1e}" for x in errors)))
        if not errors[0] <= max(TOLERANCE["fp16"], errors[1]):
            failures.append(f"{name}: the answer is {errors[0]:.1e} from ONNX Runtime's")
    columns = "Case", "edgefuse", "torch.compile", "Share", "Kernels", "Error", "The peer's error"
    heading(f"Architectures on {ef.device('cuda').name}, ms", *columns)
    for _, *cells in sorted(rows, reverse=True):
        row(*cells)
    if shares := [share for share, *_ in rows]:
        mean = statistics.geometric_mean(shares)
        print(f"\n{len(shares)} cases: geometric mean {mean:.2f}, worst {max(shares):.2f}")
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())
