"""Measures what a shape that a model has not seen costs on `cpu`.

    python -m conformance.onnx_shapes --yunet yunet_dynamic.onnx --exports FOLDER

After a few shapes, each new one is run twice, and the difference in processor time is its cost.
FOLDER is what `onnx_export.py` wrote.
"""

import argparse
import contextlib
import itertools
import resource
import time
from pathlib import Path
from unittest import mock

import numpy as np

import edgefuse as ef
from conformance import onnx_models
from edgefuse.compiler import pipeline


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever a graph is compiled."""
    compiled, original = [], pipeline.compile_graph

    def counting(*arguments, **options):
        compiled.append(None)
        return original(*arguments, **options)

    with mock.patch.object(pipeline, "compile_graph", counting):
        yield compiled


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def measure(name, source, feeds, warming):
    """`feeds` is a generator, which is sent the outputs of each run."""
    model, outputs, costs, memory = ef.load(source, "cpu", threads=1, cache=False), None, [], []
    for _ in range(warming):
        outputs = model.run(feeds.send(outputs))
    with compilations() as compiled, contextlib.suppress(StopIteration):
        while True:
            feed, times = feeds.send(outputs), [time.process_time()]
            for _ in range(2):
                outputs = model.run(feed)
                times.append(time.process_time())
            costs.append(-1000 * np.diff(times, 2).item())
            memory.append(resident_megabytes())
    print(
        f"{name}: {len(costs)} new shapes, {len(compiled)} compilations; each adds "
        f"{np.median(costs):.1f} ms (median), {np.quantile(costs, 0.9):.1f} ms (90th percentile); "
        f"resident {memory[len(memory) // 10]:.0f} MB after a tenth, {memory[-1]:.0f} MB at the end"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lengths", type=int, default=500, help="how many to give MiniLM")
    parser.add_argument("--yunet", type=Path)
    parser.add_argument("--exports", type=Path)
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    if arguments.lengths:
        lengths = random.permutation(np.arange(3, 5 + arguments.lengths))
        feeds = (onnx_models.sentence(length) for length in lengths)
        measure("minilm", onnx_models.minilm()[0], feeds, 2)
    if arguments.yunet:
        sizes = random.permutation(list(itertools.product(range(64, 321, 32), repeat=2)))
        feeds = ({"input": onnx_models.uniform(1, 3, *size)} for size in sizes)
        measure("yunet", arguments.yunet, feeds, 4)
    for path in sorted(arguments.exports.glob("distilgpt2_*.onnx")) if arguments.exports else ():
        measure(path.stem, path, onnx_models.decoding(202), 3)


if __name__ == "__main__":
    main()
