"""How long a model of fixed shapes takes to load. `benchmarks/cpu.py` checks their answers."""

from benchmarks.cpu import INTEGER
from benchmarks.shapes import runtimes
from benchmarks.shapes.bench import empty_cache, heading, row
from benchmarks.shapes.models import given
from benchmarks.shapes.process import replay

FILES = {name: INTEGER[name] for name in ("movenet", "mobilenet_v2_int8", "ssd", "deeplab")}
REPEATS = 3


def _seconds(bench, path):
    with empty_cache() as cache:
        return [replay(runtimes.model, bench.ours, path, [], cache).load for _ in range(2)]


def measure(bench, names):
    heading(
        "Loads of fixed shapes in a new process, with the imports. Least (worst), in seconds.",
        *("Model", "Cold", "Cached"),
    )
    for name in names:
        with bench.measuring(name):
            path = given(FILES[name])
            repeats = [_seconds(bench, path) for _ in range(1 if bench.quick else REPEATS)]
            row(name, *(f"{min(x):.2f} ({max(x):.2f})" for x in zip(*repeats, strict=True)))
