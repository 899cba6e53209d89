"""Puts an unedited application on a GPU, and times `submit` with two frames in flight beside `run`.

    python -m benchmarks.in_flight [--backends cuda opencl]

It needs no files. If EDGEFUSE_MODELS names a folder with yunet_dynamic.onnx and astronaut.png, it
also replays Frigate's calls, which bind values on the device. Expected answers are ONNX Runtime's.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import onnxruntime

import edgefuse as ef
from benchmarks.applications import runs, stand_in_models

FEEDS = {"224x224 floats": ((1, 3, 224, 224), "float32"), "1080p NV12": ((1, 1620, 1920), "uint8")}
CLASSIFIERS = ("mobilenet_v2", "resnet50")
IN_FLIGHT, FRAMES, ROUNDS = 2, 4, 5


def sketch(feed, classifier=None):
    """From what is fed to the classifier's scores, or without one, to its image."""
    b = ef.Builder()
    x = b.input("x", *FEEDS[feed])
    if x.dtype == np.uint8:
        rgb = ef.ops.cast(ef.ops.nv12_to_rgb(x), "float32")
        x = ef.ops.transpose(ef.ops.resize(rgb, size=224) / 64 - 2, (0, 3, 1, 2))
    b.output("y", b.call(classifier, [x])["logits"] if classifier else x)
    return b.graph()


def compile_ahead(feed, classifier, backend):
    ef.load(sketch(feed, classifier), backend).run([np.zeros(*FEEDS[feed])])


def frames_and_answers(feed, classifier):
    (shape, dtype), random = FEEDS[feed], np.random.default_rng(0)
    frames = [random.uniform(0, 255 if dtype == "uint8" else 2, shape) for _ in range(FRAMES)]
    frames = [x.astype(dtype) for x in frames]
    prepare, peer = ef.load(sketch(feed), "cpu"), onnxruntime.InferenceSession(classifier)
    return frames, [peer.run(None, {"input": prepare.run([x])["y"]})[0] for x in frames]


def one_at_a_time(model, frames):
    return [model.run([x])["y"] for x in frames]


def in_flight(model, frames):
    pending, results = deque(), []
    for x in frames:
        if len(pending) == IN_FLIGHT:
            results.append(pending.popleft().result()["y"])
        pending.append(model.submit([x]))
    return results + [future.result()["y"] for future in pending]


def camera(frames, count, copies):
    """With `copies`, it prepares each frame as a decoder would: by filling a new array."""
    return (x.copy() if copies else x for x in islice(cycle(frames), count))


def milliseconds(model, frames, answers, copies, seconds):
    """For a frame, with each loop. They take turns, and every answer is checked."""
    start = time.perf_counter()
    one_at_a_time(model, frames)
    count = max(int(seconds / (time.perf_counter() - start)), 2) * FRAMES
    in_flight(model, frames * 4)  # Each thread's first run records its launches.
    samples = {one_at_a_time: [], in_flight: []}
    for _, loop in product(range(ROUNDS), samples):
        start = time.perf_counter()
        results = loop(model, camera(frames, count, copies))
        samples[loop].append((time.perf_counter() - start) / count * 1e3)
        runs.difference([results], [answers * (count // FRAMES)])
    return [statistics.median(times) for times in samples.values()]


def check_applications(jobs, backends, records):
    for job, backend in product(jobs, backends):
        ours, theirs = (records[job, x].result() for x in (backend, None))
        error = runs.difference(ours["results"], theirs["results"])
        (place,) = ours["places"]
        if not place.startswith(backend.partition(":")[0]):
            raise runs.Failure(f"{job} ran on {place}, not on {backend}")
        print(f"{job} runs on {place}, with an error of {error:.0e}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", nargs="+", default=["cuda", "opencl"])
    parser.add_argument("--seconds", type=float, default=0.06, help="for each burst of frames")
    parser.add_argument("--folder", type=Path, help="keeps the caches for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        measure(args.backends, (args.folder or Path(temporary)).absolute(), args.seconds)


def measure(backends, folder, seconds):
    os.environ["EDGEFUSE_CACHE"] = str(folder / "cache")
    for name in CLASSIFIERS:
        stand_in_models.write(name, folder / "models")
    works = list(product(FEEDS, [folder / "models" / f"{name}.onnx" for name in CLASSIFIERS]))
    jobs = ["processor_script", *["frigate_onnx"] * ("EDGEFUSE_MODELS" in os.environ)]
    with ProcessPoolExecutor(min(os.cpu_count(), 10), multiprocessing.get_context("spawn")) as pool:
        compiled = [pool.submit(compile_ahead, *x, y) for x, y in product(works, backends)]
        start = partial(pool.submit, runs.run, sys.executable)
        records = {(x, y): start(x, folder, 0, y) for y, x in product([*backends, None], jobs)}
        cases = {work: frames_and_answers(*work) for work in works}
        check_applications(jobs, backends, records)
        for future in compiled:
            future.result()
    print("| Device | Model | Fed | `run`, ms | `submit`, ms | Ratio |\n" + "|---" * 6 + "|")
    for backend, (feed, classifier) in product(backends, works):
        device = ef.device(backend)
        model = ef.load(sketch(feed, classifier), device)
        for copies in (False, True):
            run, submit = milliseconds(model, *cases[feed, classifier], copies, seconds)
            fed = feed + ", copied first" * copies
            what = f"{backend} ({device.name}) | {classifier.stem} | {fed}"
            print(f"| {what} | {run:.3f} | {submit:.3f} | {submit / run:.2f} |", flush=True)


if __name__ == "__main__":
    main()
