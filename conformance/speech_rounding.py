"""Shows whose rounding it is where edgefuse and ONNX Runtime disagree on synthesized speech.

    python -m conformance.speech_rounding piper cpu
    python -m conformance.speech_rounding kokoro cpu

It holds both against the same graph in float64 on `reference`, and prints the errors of each
sentence, then the largest and the median.
"""

import sys

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, numpy_helper

import edgefuse as ef
from conformance.onnx_models import error, piper, session


def widen(graph):
    """Turns every float32 of a graph without sub-graphs into float64."""
    attributes = [x for node in graph.node for x in node.attribute]
    for tensor in (*graph.initializer, *(x.t for x in attributes)):
        if tensor.data_type == TensorProto.FLOAT:
            wide = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for x in (*graph.input, *graph.output, *graph.value_info):
        if x.type.tensor_type.elem_type == TensorProto.FLOAT:
            x.type.tensor_type.elem_type = TensorProto.DOUBLE
    for x in attributes:
        if x.name in ("to", "dtype") and x.i == TensorProto.FLOAT:
            x.i = TensorProto.DOUBLE


def kokoro():
    """A few phonemes in a seeded style. That is no real voice, so the sound is not speech."""

    def feed(rng):
        phonemes = np.pad(rng.integers(43, 69, (1, 4)), [(0, 0), (1, 1)])
        style = rng.standard_normal((1, 256), np.float32) / 10
        return {"input_ids": phonemes, "style": style, "speed": np.float32([1.5])}

    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    return path, [feed(np.random.default_rng(seed)) for seed in range(5)]


def main(name, backend):
    path, feeds = {"piper": piper, "kokoro": kokoro}[name]()
    wide = onnx.load(path)
    widen(wide.graph)
    in_float64 = ef.load(wide.SerializeToString(), "reference")
    runs = ef.load(path, backend).run, session(path, optimized=True), session(path, optimized=False)
    rows = []

    def show(label, errors):
        print(f"| {label} | {' | '.join(f'{x:.1e}' for x in errors)} |", flush=True)

    print(
        "| Samples | Between the two | edgefuse from float64 | ONNX Runtime from float64 "
        "| ONNX Runtime from itself, unoptimized |"
    )
    for feed in feeds:
        doubles = {k: x.astype(np.float64) if x.dtype.kind == "f" else x for k, x in feed.items()}
        (truth,) = in_float64.run(doubles).values()
        (ours,), (theirs,), (plain,) = (run(feed).values() for run in runs)
        pairs = (ours, theirs), (ours, truth), (theirs, truth), (plain, theirs)
        rows.append([error(*pair) for pair in pairs])
        show(truth.size, rows[-1])
    show("largest", np.max(rows, axis=0))
    show("median", np.median(rows, axis=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
