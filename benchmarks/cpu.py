"""Times the `cpu` backend and its peers in turns, after checking the answers.

    python -m benchmarks.cpu [--threads 1 2] [--rounds 9] [MODEL ...]

MobileNetV2 and ResNet-50 are built here, MiniLM comes from the hub, and the others from the folder
EDGEFUSE_MODELS. OpenVINO takes part if it is installed, on the files that it can read.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import edgefuse as ef
from benchmarks import networks, peers

FLOAT = {
    "mobilenet_v2": networks.mobilenet_v2,
    "resnet50": networks.resnet50,
    "minilm": "Xenova/all-MiniLM-L6-v2",
    "yunet": "yunet_dynamic.onnx",
    "blazeface": "blazeface_short_fp16.tflite",
    "selfie": "selfie_segmentation_fp16.tflite",
}
INTEGER = {
    "mobilenet_v2_int8": "mobilenet_v2_int8.tflite",
    "mobilenet_v2_uint8": "mobilenet_v2_uint8.tflite",
    "ssd": "ssd_mobilenet_v1_uint8.tflite",
    "deeplab": "deeplabv3_mnv2_05_uint8.tflite",
    "movenet": "movenet_lightning_int8.tflite",
    "vww": "mlperf_vww_int8.tflite",
}
TOKENS, IMAGE = 64, 320
TURN_SECONDS = 0.1
PAUSE_SECONDS = 0.06
"""Between turns, so that one runtime's spinning threads do not slow the next."""


def locate(name, scratch):
    source = {**FLOAT, **INTEGER}[name]
    if callable(source):
        path = Path(scratch) / f"{name}.onnx"
        if not path.exists():
            path.write_bytes(source())
        return path
    if "/" in source:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(source, "onnx/model.onnx"))
    folder = os.environ.get("EDGEFUSE_MODELS")
    return Path(folder) / source if folder else None


def make_feeds(path, size=(IMAGE, IMAGE)):
    """A photo for image models where there is one, else seeded data."""
    random, feeds = np.random.default_rng(0), {}
    photo = Path(os.environ.get("EDGEFUSE_MODELS", ".")) / "astronaut.png"
    for spec in ef.load(path, "reference").inputs:
        free = (1, TOKENS) if len(spec.shape) == 2 else (1, 3, *size)
        shape = [n if isinstance(n, int) else m for n, m in zip(spec.shape, free, strict=True)]
        if len(shape) == 2:
            feeds[spec.name] = random.integers(0, 2, shape).astype(spec.dtype)
            continue
        pixels = random.integers(0, 256, shape)
        if shape[3] == 3 and photo.exists():
            pixels = np.array(Image.open(photo).convert("RGB").resize(shape[2:0:-1]), int)[None]
        elif shape[1] == 3 and photo.exists():
            pixels = np.array(Image.open(photo).convert("RGB").resize(shape[:1:-1]), int)
            pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])
        scaled = pixels / 255 if spec.dtype.kind == "f" else pixels - 128 * (spec.dtype == np.int8)
        feeds[spec.name] = scaled.astype(spec.dtype)
    return feeds


def contenders(name, path, feeds, threads):
    runs = {"edgefuse": peers.edgefuse(path, feeds, threads)}
    if name in INTEGER:
        runs["fast_math"] = peers.edgefuse(path, feeds, threads, fast_math=True)
    own = peers.litert if path.suffix == ".tflite" else peers.onnxruntime
    runs[own.__name__] = own(path, feeds, threads)
    oracle = peers.litert(path, feeds, 1, "BUILTIN_REF") if name in INTEGER else runs[own.__name__]
    found = peers.error(runs["edgefuse"](), oracle())
    if found > 1e-4:
        sys.exit(f"{name}: edgefuse is {found:.3g} from the reference")
    if find_spec("openvino"):
        try:
            runs["openvino"] = peers.openvino(path, feeds, threads)
        except RuntimeError:
            print(f"{name}: OpenVINO cannot read this file", file=sys.stderr)
    return runs


def take_turns(runs, rounds):
    """For each, the seconds of every run of every turn."""
    turns = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(PAUSE_SECONDS)
            run()
            times, end = [], time.perf_counter() + TURN_SECONDS
            while len(times) < 3 or time.perf_counter() < end:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            turns[name].append(times)
    return turns


def typical(turns):
    """Milliseconds: the median run of a turn, in the median turn."""
    return 1e3 * statistics.median(map(statistics.median, turns))


def table(names, threads, rounds, scratch):
    columns = ["edgefuse", "fast_math", "onnxruntime", "litert", "openvino"]
    print(f"\n| Model, {threads} thread(s), ms | {' | '.join(columns)} | share | with fast_math |")
    print("|---" * (len(columns) + 3) + "|")
    shares = {"float": [], "integer": [], "integer with fast_math": []}
    for name in names:
        path = locate(name, scratch)
        if path is None:
            print(f"{name}: skipped; set EDGEFUSE_MODELS to the folder with it", file=sys.stderr)
            continue
        timed = take_turns(contenders(name, path, make_feeds(path), threads), rounds)
        times = {runtime: typical(turns) for runtime, turns in timed.items()}
        best = min(times[peer] for peer in columns[2:] if peer in times)
        ratios = [times[mode] / best for mode in columns[:2] if mode in times]
        for kind, ratio in zip(list(shares)[name in INTEGER :], ratios, strict=False):
            shares[kind].append(ratio)
        cells = [f"{times[column]:.3f}" if column in times else "" for column in columns]
        cells += [*(f"{ratio:.2f}" for ratio in ratios), ""][:2]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()
    for kind, found in shares.items():
        if found:
            print(
                f"{kind}: geometric mean {statistics.geometric_mean(found):.2f}, "
                f"worst {max(found):.2f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=", ".join([*FLOAT, *INTEGER]))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for threads in arguments.threads:
            table(arguments.models or [*FLOAT, *INTEGER], threads, arguments.rounds, scratch)


if __name__ == "__main__":
    main()
