"""Writes what users store, with the edgefuse at hand: `python -m tests.released.store DIR`.

The files beside this one came from the release that their folder names. They are never written
again; a release that changes a format adds a folder.
"""

import operator
import pickle
import sys
from pathlib import Path

import numpy as np

import edgefuse as ef
from edgefuse.cli import main
from tests.api.files import WIDTH, perceptron_bytes
from tests.importers.tflite.builder import GraphBuilder, options

FIRST_FEEDS = [np.float32([1, 2, 3]), np.float32([10, 20, 30])]
SQUASH = """<ir_version: 9, opset_import: ["" : 19, "acme" : 1]>
    m (float[4] x) => (float[4] y) { a = acme.Flip(x)  y = acme.Negate(a) }"""


def accumulator():
    """A TFLite file that adds each input to a variable, and gives the total."""
    g, start = GraphBuilder(), np.float32([100, 200, 300])

    def handle(graph):
        table = options("VarHandle", container="", shared_name="total")
        return graph.add("VAR_HANDLE", [], graph.tensor("resource"), table)

    first = g.subgraph()
    first.add("ASSIGN_VARIABLE", [handle(first), first.constant(start)], [])
    g.add("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=first.index))
    before = g.add("READ_VARIABLE", [handle(g)], g.tensor("float32", (3,)))
    total = g.add("ADD", [before, g.input(start, name="x")], g.tensor("float32"), options("Add"))
    g.add("ASSIGN_VARIABLE", [handle(g), total], [])
    g.output(total)
    return g.build()


def sketch():
    b = ef.Builder()
    x = b.input("x", (None, WIDTH), "float32")
    (y,) = b.call(perceptron_bytes()[0], [ef.ops.relu(-x) * np.float32(2)]).values()
    b.output("y", ef.host_op(np.flipud)(y[:, :5] + 1))
    b.output("total", b.call(accumulator(), [ef.ops.sum(x, axis=0)[:3]]).popitem()[1])
    return b.graph()


def store(folder):
    import onnx

    stateful = ef.load(accumulator(), ef.device("cpu"), threads=1, cache=False)
    for x in FIRST_FEEDS:
        stateful.run([x])
    sketched = ef.load(sketch(), "cpu")
    sketched.run([np.ones((2, WIDTH), np.float32)])
    custom_ops = {"acme.Flip": ef.host_op(np.flip), "acme.Negate": operator.neg}
    source = onnx.parser.parse_model(SQUASH).SerializeToString()
    custom = ef.load(source, ["cpu", "reference"], custom_ops=custom_ops, precision="fp16")
    for name, model in (("stateful", stateful), ("sketch", sketched), ("custom", custom)):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model, protocol=4))
    source = folder / "perceptron.onnx"
    source.write_bytes(perceptron_bytes(4)[0])
    main(["export", str(source), str(folder / "perceptron.tosa")])
    source.unlink()


if __name__ == "__main__":
    store(Path(sys.argv[1]))
