"""Measures work whose shapes change, beside ONNX Runtime, after checking the answers.

    pip install ".[benchmarks]"
    python -m benchmarks.changing_shapes [--quick] [--only streams general:minilm piper ...]

Models are fetched or built once, into the folder `--models`. YuNet and the TFLite files come from
the folder EDGEFUSE_MODELS. A measurement that lacks a package or a file is skipped, and says so.
Loads include every import but NumPy's. The exit status is 1 for a failure or a wrong answer.
"""

import argparse
import os
import sys
from pathlib import Path

import platformdirs

from benchmarks.shapes import loads, new_shapes, runtimes, steady, streams
from benchmarks.shapes.bench import Bench
from benchmarks.shapes.models import Models

PARTS = {
    "streams": (streams.measure, streams.COUNTS),
    "new_shapes": (new_shapes.measure, new_shapes.SIZES),
    "general": (steady.general, steady.SIZES),
    "nms": (steady.suppression, steady.DETECTIONS),
    "loads": (loads.measure, loads.FILES),
}


def _selectors(part, name):
    return {part, name, f"{part}:{name}"}


def _arguments():
    known = {
        x for part, (_, names) in PARTS.items() for name in names for x in _selectors(part, name)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only",
        nargs="+",
        choices=sorted(known),
        default=PARTS,
        metavar="NAME",
        help=f"parts ({', '.join(PARTS)}), models, or PART:MODEL",
    )
    parser.add_argument("--backend", choices=runtimes.BACKENDS, default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--models", type=Path, default=platformdirs.user_cache_path("edgefuse-benchmarks")
    )
    parser.add_argument("--quick", action="store_true", help="few runs and few sizes")
    parser.add_argument(
        "--offline",
        action="store_true",
        help="fetch nothing, and seed MiniLM's and wav2vec2's weights",
    )
    return parser.parse_args()


def main():
    arguments = _arguments()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    bench = Bench(
        Models(arguments.models, arguments.offline),
        runtimes.Edgefuse(arguments.threads, arguments.backend),
        runtimes.OnnxRuntime(arguments.threads),
        arguments.quick,
    )
    print(
        f"edgefuse on {arguments.backend}, ONNX Runtime on the processor, "
        f"{arguments.threads} thread(s)"
    )
    for part, (measure, names) in PARTS.items():
        if chosen := [x for x in names if _selectors(part, x).intersection(arguments.only)]:
            measure(bench, chosen)
    return "\n".join(bench.failures) or None


if __name__ == "__main__":
    sys.exit(main())
