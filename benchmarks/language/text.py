"""Times decoders in turns with their peers, and checks their logits, perplexity and memory."""

import statistics
import time
from functools import partial
from importlib.util import find_spec

from benchmarks.cpu import PAUSE_SECONDS
from benchmarks.language import answers, decoders, memory
from benchmarks.shapes.bench import heading, row
from benchmarks.shapes.models import Missing

CASES = ("int4", "int4-plain", "int8", "int8-plain", "fp32", "fp32-plain")
"""A plain case passes the cache through `run`. The others leave it in the model, with `state=`."""
WORKS = ("answers", "token30", "token2000", "prompt30", "prompt500", "memory")

_STEPS = 12
"""Tokens in a turn."""
_EXACT = {"int4": "exact", "int8": "fp32"}
"""The file that computes in float what a quantized one approximates."""


def _openers(bench, decoder, case, threads):
    """edgefuse, ONNX Runtime, and then llama.cpp if it takes part."""
    form, _, plain = case.partition("-")
    folder = bench.files[f"{decoder}-{form}"]
    ours = decoders.PlainEdgefuse if plain else decoders.Edgefuse
    theirs = decoders.BoundOnnxRuntime if case == "int4" else decoders.PlainOnnxRuntime
    found = [partial(ours, folder, threads, bench.backend), partial(theirs, folder, threads)]
    if case == "int4" and not find_spec("llama_cpp"):
        bench.notes.add("llama.cpp took no part: pip install llama-cpp-python")
    elif case == "int4":
        try:
            found.append(partial(decoders.LlamaCpp, bench.files[f"{decoder}-gguf"], threads))
        except Missing as reason:
            bench.notes.add(f"llama.cpp took no part: {reason}")
    return found


def _seconds(decoder, tokens):
    start = time.perf_counter()
    decoder.feed(tokens)
    return time.perf_counter() - start


def _token_turn(decoder, tokens, context):
    """The sequence goes on from the last turn while it is within 5% of the context."""
    if not context <= decoder.length < 1.05 * context:
        decoders.fill(decoder, tokens[:context])
    following = tokens[decoder.length :][: _STEPS + 1]
    return statistics.median([_seconds(decoder, [token]) for token in following][1:])


def prompt_turn(decoder, tokens, length):
    times = []
    for _ in range(3 if length < 100 else 1):
        decoder.reset()
        times.append(_seconds(decoder, tokens[:length]))
    return statistics.median(times)


def _milliseconds(bench, runtimes, tokens, work):
    kind = work.rstrip("0123456789")
    turn, size = {"token": _token_turn, "prompt": prompt_turn}[kind], int(work[len(kind) :])
    times = [[] for _ in runtimes]
    for decoder in runtimes:
        decoders.fill(decoder, tokens[:size])
    for _ in range(bench.rounds):
        for decoder, found in zip(runtimes, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            found.append(turn(decoder, tokens, size))
    return [1e3 * statistics.median(found) for found in times]


def _answers(bench, decoder, case, runtimes, tokens):
    form = _EXACT.get(case.partition("-")[0])
    exact = form and decoders.PlainOnnxRuntime(bench.files[f"{decoder}-{form}"], 0)
    return [decoder, case, *answers.judge(bench, f"{decoder} {case}", *runtimes[:2], exact, tokens)]


def _measure(bench, decoder, case, threads, works, judged):
    openers = _openers(bench, decoder, case, threads)
    runtimes, tokens = [opener() for opener in openers], answers.manual(openers[0].args[0])
    for work in works:
        if work == "answers":
            judged.append(_answers(bench, decoder, case, runtimes, tokens))
            continue
        if work == "memory":
            figures = [memory.megabytes(opener, tokens) for opener in openers]
            cells, best = [f"{x:.0f} MB" for x in figures], figures[1]
        else:
            figures = _milliseconds(bench, runtimes, tokens, work)
            cells, best = [f"{x:.2f}" for x in figures], min(figures[1:])
        row(decoder, case, threads, work, *[*cells, ""][:3], f"{figures[0] / best:.2f}")


def measure(bench, chosen):
    """`chosen` has the works of each pair of a decoder and a case."""
    heading(
        "Decoders, in ms. The share is of the faster peer's time, or of ONNX Runtime's memory.",
        *("Decoder", "Case", "Threads", "Work", "edgefuse", "ONNX Runtime", "llama.cpp", "Share"),
    )
    judged = []
    for (decoder, case), works in chosen.items():
        for threads in bench.threads:
            once = () if threads == bench.threads[-1] else ("answers", "memory")
            if left := [work for work in works if work not in once]:
                with bench.measuring(f"{decoder} {case}"):
                    _measure(bench, decoder, case, threads, left, judged)
    if judged:
        heading(f"Answers. {answers.LEGEND}", "Decoder", "Case", *answers.COLUMNS)
    for cells in judged:
        row(*cells)
