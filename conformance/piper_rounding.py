"""Shows whose rounding it is where edgefuse and ONNX Runtime disagree on a Piper voice.

    python -m conformance.piper_rounding cpu

It holds both against the same graph in float64 on `reference`, and prints the errors of each
sentence, then the largest and the median.
"""

import sys

import numpy as np
import onnx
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


def main(backend):
    path, feeds = piper()
    wide = onnx.load(path)
    widen(wide.graph)
    in_float64 = ef.load(wide.SerializeToString(), "reference")
    runs, rows = (ef.load(path, backend).run, session(path, optimized=True)), []

    def show(label, errors):
        print(f"| {label} | {' | '.join(f'{x:.1e}' for x in errors)} |", flush=True)

    print("| Phonemes | Between the two | edgefuse from float64 | ONNX Runtime from float64 |")
    for feed in feeds:
        truth = in_float64.run({**feed, "scales": feed["scales"].astype(np.float64)})["output"]
        ours, theirs = (run(feed)["output"] for run in runs)
        rows.append([error(ours, theirs), error(ours, truth), error(theirs, truth)])
        show(feed["input"].size, rows[-1])
    show("largest", np.max(rows, axis=0))
    show("median", np.median(rows, axis=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
