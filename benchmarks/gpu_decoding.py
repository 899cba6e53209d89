"""Times an int4 decoder on a GPU, from token to token on the host, and checks its logits.

    python -m benchmarks.gpu_decoding [--backends cuda opencl] [--profile] [DECODER ...]

A decoder is a folder that onnxruntime-genai wrote, or the name of sizes to fill with seeded
weights. Tokens are random. The exit status is 1 for a wrong answer.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.language import decoders, seeded
from benchmarks.language.files import without_accuracy_level
from benchmarks.language.text import judge, logits_of, prompt_turn
from benchmarks.shapes.bench import heading, row
from edgefuse.api.inspection import profile

CONTEXTS, PROMPTS = (30, 2000), (30, 500)
_STEPS, _ROUNDS, _CHECKED = 128, 3, 64


def step_seconds(decoder, tokens, context):
    """Each step of a greedy generation, the choice of its token included."""
    decoders.fill(decoder, tokens[:context])
    token, marks = tokens[context], [time.perf_counter()]
    for _ in range(_STEPS):
        token = decoder.feed([token])[-1].argmax()
        marks.append(time.perf_counter())
    return np.diff(marks)


def rates(decoder, tokens):
    """Tokens a second. For generation it is the mean of a round, which counts its slow steps."""
    cells = []
    for context in CONTEXTS:
        rounds = [step_seconds(decoder, tokens, context) for _ in range(_ROUNDS)]
        mean = statistics.median(map(np.mean, rounds))
        cells.append(f"{1 / mean:,.0f} ({1e6 * np.median(rounds):.0f}, {1e6 * np.max(rounds):.0f})")
    for length in PROMPTS:
        seconds = statistics.median(prompt_turn(decoder, tokens, length) for _ in range(_ROUNDS))
        cells.append(f"{length / seconds:,.0f}")
    return cells


def print_profile(name, decoder, tokens, context, count):
    """Groups that have the same kernels are added up."""
    decoders.fill(decoder, tokens[:context])
    feeds = {
        "input_ids": np.array([tokens[context : context + count]]),
        "attention_mask": np.ones((1, context + count), np.int64),
    }
    kinds = defaultdict(list)
    for entries in zip(*[profile(decoder.model, feeds) for _ in range(_ROUNDS)], strict=True):
        kinds[entries[0].kernel.source].append(min(entries, key=lambda entry: entry.seconds))
    title = f"{name}: {count} after {context} tokens. Timing keeps kernels from overlapping."
    heading(title, "Kernels", "Last node", "Count", "Each, µs", "GB/s", "GFLOP/s")
    for same in kinds.values():
        kernel, seconds = same[0].kernel, max(statistics.mean(x.seconds for x in same), 1e-9)
        names = "+".join(dict.fromkeys(kernel.name.split("+"))), "".join(kernel.nodes[-1:])
        speeds = (f"{amount / seconds / 1e9:.0f}" for amount in (same[0].traffic, same[0].flops))
        row(*names, len(same), f"{1e6 * seconds:.1f}", *speeds)


def measure(name, scratch, arguments):
    """Gives what is wrong."""
    folder, exact, wrong = Path(name), scratch / "exact", []
    if name in seeded.SIZES:
        seeded.write_decoder(folder := scratch / "seeded", seeded.SIZES[name])
    exact.mkdir()
    without_accuracy_level(folder, exact)
    tokens = np.random.default_rng(0).integers(0, 1000, decoders.CAPACITY).tolist()
    checked = tokens[:_CHECKED]
    theirs, floats = (logits_of(decoders.PlainOnnxRuntime(x, 0), checked) for x in (folder, exact))
    for backend in arguments.backends:
        decoder = decoders.Edgefuse(folder, None, backend)
        cells, faults = judge(logits_of(decoder, checked), theirs, floats, checked)
        wrong += [f"{name} on {backend}: {fault}" for fault in faults]
        heading(
            "Tokens a second. In brackets, the median and the slowest step in µs. The error is the "
            "RMS distance from the logits of float products.",
            *("Decoder", "Backend", *(f"Context {n}" for n in CONTEXTS)),
            *(*(f"Prompt {n}" for n in PROMPTS), "Error", "ONNX Runtime's"),
        )
        row(name, backend, *rates(decoder, tokens), *cells[2:])
        shown = [*((context, 1) for context in CONTEXTS), (0, PROMPTS[-1])]
        for context, count in shown * arguments.profile:
            print_profile(f"{name} on {backend}", decoder, tokens, context, count)
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "decoders",
        nargs="*",
        default=["smollm2-135m", "llama-3.2-1b"],
        metavar="DECODER",
        help=f"a folder, or one of {', '.join(seeded.SIZES)}",
    )
    parser.add_argument(
        "--backends", nargs="+", choices=("cuda", "opencl", "vulkan"), default=["cuda"]
    )
    parser.add_argument("--profile", action="store_true", help="list the kernels' times too")
    arguments, wrong = parser.parse_args(), []
    for name in arguments.decoders:
        with tempfile.TemporaryDirectory() as scratch:
            wrong += measure(name, Path(scratch), arguments)
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
