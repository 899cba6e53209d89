"""Measures language and speech models beside ONNX Runtime and llama.cpp, and checks the answers.

    pip install ".[generate]" onnxruntime llama-cpp-python
    python -m benchmarks.language [--quick] [--threads 1] [--only int4:token30 whisper ...]

pip builds llama.cpp for this processor. Without it, its column is empty. The model files are made
once, into the folder `--models`. The works "decoding" and "encoder" need a GPU; the encoder also
needs PyTorch. A GPU can decode with seeded weights too, where the Hub cannot be reached.
The exit status is 1 for a failure or a wrong answer.
"""

import argparse
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from benchmarks.language import attention, gpu, seeded, speech, text
from benchmarks.language.files import DECODERS, Files
from benchmarks.shapes.bench import Failures


@dataclass(frozen=True)
class Bench(Failures):
    files: Files
    backend: str
    threads: list
    quick: bool
    notes: set = field(default_factory=set)

    @property
    def rounds(self):
        return 3 if self.quick else 7


def _selectors(case, work):
    return {case, work, f"{case}:{work}"}


def _arguments():
    known = {x for case in text.CASES for work in text.WORKS for x in _selectors(case, work)}
    others = [*speech.MODELS, "attention", *gpu.WORKS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*sorted(known), *others],
        default=[*text.CASES, *others],
        metavar="NAME",
        help=f"cases ({', '.join(text.CASES)}), works ({', '.join(text.WORKS)}), CASE:WORK, "
        f"or {', '.join(others)}",
    )
    parser.add_argument(
        "--decoders",
        nargs="+",
        choices=[*DECODERS, *seeded.SIZES],
        help="by default the first, and without --only the second too, in int4",
    )
    parser.add_argument("--backend", choices=("cpu", "opencl", "cuda"), default="cpu")
    parser.add_argument("--gpu-backends", nargs="+", choices=("cuda", "opencl", "vulkan"))
    parser.add_argument("--profile", action="store_true", help="list the GPU's kernels' times")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--models", type=Path, default=platformdirs.user_cache_path("edgefuse-benchmarks")
    )
    parser.add_argument("--quick", action="store_true", help="few turns, and a short text")
    arguments = parser.parse_args()
    first, second = DECODERS
    is_whole = not arguments.decoders and arguments.only is parser.get_default("only")
    names = arguments.decoders or [first]
    pairs = [(x, case) for x in names if x in DECODERS for case in text.CASES]
    pairs += [(second, "int4")] * is_whole
    arguments.decoders = names + [second] * is_whole
    arguments.works = {
        (decoder, case): works
        for decoder, case in pairs
        if (works := [x for x in text.WORKS if _selectors(case, x).intersection(arguments.only)])
    }
    return arguments


def main():
    arguments = _arguments()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    files = Files(arguments.models.absolute())
    bench = Bench(files, arguments.backend, arguments.threads, arguments.quick)
    if arguments.works:
        text.measure(bench, arguments.works)
    if names := [name for name in speech.MODELS if name in arguments.only]:
        speech.measure(bench, names)
    if "attention" in arguments.only:
        attention.measure(bench)
    if works := set(gpu.WORKS).intersection(arguments.only):
        gpu.measure(
            bench, arguments.decoders, arguments.gpu_backends, works, profiled=arguments.profile
        )
    for note in sorted(bench.notes):
        print(f"\n{note}")
    return "\n".join(bench.failures) or None


if __name__ == "__main__":
    sys.exit(main())
