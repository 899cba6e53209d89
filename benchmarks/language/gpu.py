"""Times int4 decoders on a GPU, from token to token on the host, and Whisper's encoder."""

import statistics
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np

import edgefuse as ef
from benchmarks import gpu as networks
from benchmarks.language import answers, decoders, seeded
from benchmarks.language.files import without_accuracy_level
from benchmarks.language.text import prompt_turn
from benchmarks.shapes.bench import heading, row
from benchmarks.shapes.models import require
from edgefuse.api.inspection import profile

CONTEXTS, PROMPTS = (30, 2000), (30, 500)
WORKS = ("decoding", "encoder")
_STEPS, _ROUNDS = 128, 3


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


def _files(bench, name, scratch):
    """The decoder's folder, that of its form with float products, and tokens to feed them."""
    if name not in seeded.SIZES:
        folder = bench.files[f"{name}-int4"]
        return folder, bench.files[f"{name}-exact"], answers.manual(folder)
    seeded.write_decoder(folder := scratch / "seeded", seeded.SIZES[name])
    without_accuracy_level(folder, scratch)
    return folder, scratch, np.random.default_rng(0).integers(0, 1000, 1 << 14).tolist()


def decoding(bench, name, backends, *, profiled):
    with tempfile.TemporaryDirectory() as scratch:
        folder, exact, tokens = _files(bench, name, Path(scratch))
        peers = [decoders.PlainOnnxRuntime(each, 0) for each in (folder, exact)]
        for backend in backends:
            decoder, label = decoders.Edgefuse(folder, None, backend), f"{name} on {backend}"
            cells = answers.judge(bench, label, decoder, *peers, tokens)
            heading(
                "Tokens a second. In brackets, the median and the slowest step in µs. "
                + answers.LEGEND,
                *("Decoder", "Backend", *(f"Context {n}" for n in CONTEXTS)),
                *(*(f"Prompt {n}" for n in PROMPTS), *answers.COLUMNS),
            )
            row(name, backend, *rates(decoder, tokens), *cells)
            shown = [*((context, 1) for context in CONTEXTS), (0, PROMPTS[-1])]
            for context, count in shown * profiled:
                print_profile(label, decoder, tokens, context, count)


def encoder(bench, *, profiled):
    """Whisper-tiny's, with seeded weights, in fp16 beside `torch.compile`."""
    require("torch")
    settings = Namespace(peers=["torch"], compile=True, resident=True, profile=profiled)
    networks.print_heading(settings)
    if not networks.measure("whisper", "fp16", 1, {"cuda": ("cuda", {})}, settings):
        bench.failures.append("Whisper's encoder on cuda: an answer is outside its tolerance")


def measure(bench, names, backends, works, *, profiled):
    """Without `backends`, it takes an NVIDIA GPU through `cuda` and `opencl`, if there is one."""
    present = {device.backend for device in ef.devices()}
    backends = backends or (["cuda", *{"opencl"} & present] if "cuda" in present else [])
    if not backends:
        bench.notes.add("No GPU took part. Name one that is not NVIDIA's with --gpu-backends.")
    for name in names if backends and "decoding" in works else ():
        with bench.measuring(f"{name} on a GPU"):
            decoding(bench, name, backends, profiled=profiled)
    if "encoder" in works and "cuda" in backends:
        with bench.measuring("Whisper's encoder on cuda"):
            encoder(bench, profiled=profiled)
