"""Work whose sizes keep changing: from an empty cache, then after a restart with other sizes."""

import statistics
from functools import partial

from benchmarks.shapes import feeds, frames, runtimes
from benchmarks.shapes.bench import empty_cache, heading, row
from benchmarks.shapes.models import require
from benchmarks.shapes.process import replay

COUNTS = {
    "rapidocr": 15,
    "piper": 20,
    "decoder": 100,
    "yolo": 30,
    "ssdlite": 30,
    "filters": 200,
    "tail": 100,
    "yunet_nms": 4,
}
QUICK_COUNT = 3


def _work(name, models):
    """What opens it, its model, and what makes its feeds from a count and a seed."""
    if name == "rapidocr":
        require("rapidocr")
        return runtimes.rapidocr, None, feeds.pages
    if name == "piper":
        require("piper")
        return runtimes.piper, models[name], feeds.sentences
    path = models[name]
    series = {
        "decoder": partial(feeds.decoding, path),
        "yolo": partial(feeds.video, path, frames.YOLO),
        "ssdlite": partial(feeds.video, path, frames.SSDLITE),
        "filters": feeds.filtered,
        "tail": feeds.tails,
        "yunet_nms": feeds.crowds,
    }
    return runtimes.model, path, series[name]


def _megabytes(folder):
    return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file()) / 2**20


def _cells(record):
    load, runs = record.load, record.runs
    seconds = (f"{x:.2f}" for x in (load, load + runs[0], load + sum(runs)))
    milliseconds = (f"{1e3 * x:.2f}" for x in (statistics.median(runs), max(runs)))
    return *seconds, *milliseconds, f"{record.peak_megabytes:.0f}"


def _stream(bench, name, cache):
    opener, path, series = _work(name, bench.models)
    for seed, start in enumerate(("cold", "restart")):
        inputs = list(series(QUICK_COUNT if bench.quick else COUNTS[name], seed))
        before = _megabytes(cache)
        ours, theirs = (replay(opener, x, path, inputs, cache) for x in (bench.ours, bench.theirs))
        row(
            *(f"{name}, {start}", bench.ours.name, *_cells(ours)),
            f"{ours.compiled} of {len(inputs)}",
            f"{_megabytes(cache) - before:+.1f}",
            bench.check(name, ours.outputs, theirs.outputs),
        )
        row("", bench.theirs.name, *_cells(theirs), "", "", "")


def measure(bench, names):
    heading(
        "Changing sizes, each in a new process. Seconds count from before the imports.",
        *("Work", "Runtime", "Load, s", "First result, s", "In all, s", "Median run, ms"),
        *("Worst run, ms", "Peak, MB", "Runs that compiled", "Cache, MB", "Error"),
    )
    for name in names:
        with bench.measuring(name), empty_cache() as cache:
            _stream(bench, name, cache)
