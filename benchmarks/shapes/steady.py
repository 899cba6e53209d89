"""Runs that repeat one feed, timed in turns: the general program, and NMS alone."""

import statistics
from functools import partial

from benchmarks.cpu import take_turns, typical
from benchmarks.shapes import feeds
from benchmarks.shapes.bench import heading, row

SIZES = {
    "minilm": (16, 64, 256),
    "yunet": ((320, 320), (480, 640), (736, 1280)),
    "ocr_recognizer": ((1, 320), (6, 480)),
    "wav2vec2": (24_000, 64_000),
    "piper": (40, 120),
}
DETECTIONS = {
    "yolo": (8400, 80, 2000),
    "ssdlite": (3234, 90, 2000),
    "yunet_nms": (170_000, 1, 20_000),
}
"""How many boxes and classes such a detector has, and how many candidates count as many."""
FEW_CANDIDATES = 30
ROUNDS = 5


def _race(bench, name, runs, feed):
    """The typical time of each run, and the cells of a row. The last run is ONNX Runtime's."""
    *ours, expected = (run(feed) for run in runs)
    error = bench.check(name, ours, [expected] * len(ours))
    calls = {n: partial(run, feed) for n, run in enumerate(runs)}
    timed = take_turns(calls, 1 if bench.quick else ROUNDS).values()
    times = [typical(turns) for turns in timed]
    worst = [1e3 * max(map(max, turns)) for turns in timed]
    cells = [f"{a:.3f} ({b:.3f})" for a, b in zip(times, worst, strict=True)]
    ratio = times[0] / times[1]
    return ratio, [*cells, f"{ratio:.2f}", error]


def _summarize(ratios):
    if ratios:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


def general(bench, names):
    heading(
        "The program for every size beside the one for `shapes=`. Median (worst) run, in ms.",
        *("Model", "Size", "General", "Constant", "ONNX Runtime", "General / constant", "Error"),
    )
    ratios = []
    for name in names:
        with bench.measuring(name):
            path = bench.models[name]
            ours, theirs = bench.ours.load(path, cache=False), bench.theirs.load(path)
            for size in SIZES[name][: 1 if bench.quick else None]:
                feed = feeds.SIZED[name](size)
                shapes = {key: x.shape for key, x in feed.items()}
                constant = bench.ours.load(path, cache=False, shapes=shapes)
                ratio, cells = _race(bench, name, (ours, constant, theirs), feed)
                ratios.append(ratio)
                row(name, size, *cells)
    _summarize(ratios)


def suppression(bench, names):
    heading(
        "NonMaxSuppression alone. Median (worst) run, in ms.",
        *("Boxes", "Classes", "Candidates", "edgefuse", "ONNX Runtime", "Ratio", "Error"),
    )
    ratios = []
    with bench.measuring("suppression"):
        path = bench.models["suppression"]
        runs = bench.ours.load(path, cache=False), bench.theirs.load(path)
        for boxes, classes, many in map(DETECTIONS.get, names):
            for count in (FEW_CANDIDATES, many):
                feed = feeds.candidates(boxes, classes, count)
                ratio, cells = _race(bench, "suppression", runs, feed)
                ratios.append(ratio)
                row(boxes, classes, count, *cells)
    _summarize(ratios)
