"""What a shape that a model has not seen adds to a run, and how long a cached load takes."""

import itertools

import numpy as np

from benchmarks.shapes import feeds, runtimes
from benchmarks.shapes.bench import empty_cache, heading, row
from benchmarks.shapes.process import replay

# Small sizes, because the difference of two long runs is mostly noise.
SIZES = {
    "minilm": range(1, 42),
    "yunet": list(itertools.product(range(32, 225, 32), repeat=2)),
    "ocr_recognizer": [(1, width) for width in range(32, 193, 8)],
    "deep": range(1, 102),
}
QUICK_COUNT = 4


def _cells(record):
    # The first run of all also pages the weights in.
    first, again = 1e3 * np.reshape(record.runs, (-1, 2))[1:].T
    added = first - again
    figures = record.load, np.median(again), np.median(added), np.quantile(added, 0.9), added.max()
    return (f"{x:.2f}" for x in figures)


def _new_shapes(bench, name, cache):
    path, sizes = bench.models[name], np.random.default_rng(0).permutation(SIZES[name]).tolist()
    inputs = [feeds.SIZED[name](size) for size in sizes[: QUICK_COUNT if bench.quick else None]]
    twice = [feed for feed in inputs for _ in range(2)]
    cold = replay(runtimes.model, bench.ours, path, [], cache)
    ours, theirs = (
        replay(runtimes.model, x, path, twice, cache) for x in (bench.ours, bench.theirs)
    )
    row(
        *(name, bench.ours.name, f"{cold.load:.2f}", *_cells(ours)),
        f"{ours.compiled} of {len(twice)}",
        bench.check(name, ours.outputs, theirs.outputs),
    )
    row("", bench.theirs.name, "", *_cells(theirs), "", "")


def measure(bench, names):
    heading(
        "What a new shape adds: its first run less its second. Loads include the imports.",
        *("Model", "Runtime", "Cold load, s", "Cached load, s", "Median run, ms"),
        *("Added: median, ms", "90th percentile", "Worst", "Runs that compiled", "Error"),
    )
    for name in names:
        with bench.measuring(name), empty_cache() as cache:
            _new_shapes(bench, name, cache)
