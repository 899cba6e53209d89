"""How the time and memory of `ef.load` grow with a model's nodes and with its weights.

    python benchmarks/scaling.py [--backend cpu] [--nodes 1000 10000] [--megabytes 100 1000]

Each model is an ONNX file that a fresh process loads with the cache off, and then runs once.
Time is processor time, and memory is the peak above that of a process with a tiny model.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 16


class Sketch:
    def __init__(self):
        self.nodes, self.constants, self.rng = [], [], np.random.default_rng(0)

    def add(self, operator, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, data):
        self.constants.append(numpy_helper.from_array(np.asarray(data), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.constant(self.rng.standard_normal(shape, np.float32) / np.float32(shape[0]))

    def save(self, path, output, width=WIDTH):
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (WIDTH, width))
        y = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "scaling", [x], [y], self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def layers(net, x, nodes):
    """Residual layers with a norm."""
    for _ in range(nodes // 5):
        y = net.add("Add", net.add("MatMul", x, net.weights(WIDTH, WIDTH)), net.weights(WIDTH))
        x = net.add("LayerNormalization", net.add("Add", net.add("Relu", y), x), net.weights(WIDTH))
    return x


def elementwise(net, x, nodes):
    """One chain with no anchor, in which each tensor is read twice."""
    for _ in range(nodes // 2):
        x = net.add("Add", net.add("Tanh", x), x)
    return x


def views(net, x, nodes):
    """One chain of reshapes and transposes that do not cancel."""
    shapes = itertools.cycle([net.constant([2, -1]), net.constant([32, -1])])
    for _ in range(nodes // 2):
        x = net.add("Transpose", net.add("Reshape", x, next(shapes)))
    return x


def branches(net, x, nodes):
    """Products of one input, all alive until one concatenation."""
    parts = [
        net.add("Relu", net.add("MatMul", x, net.weights(WIDTH, 3))) for _ in range(nodes // 2)
    ]
    return net.add("Concat", *parts, axis=1)


def appending(net, x, nodes):
    """Each result is appended to all before it, as in an unrolled recurrence."""
    whole = x
    for _ in range(nodes // 2):
        x = net.add("MatMul", x, net.weights(WIDTH, WIDTH))
        whole = net.add("Concat", whole, x, axis=0)
    return whole


def lookups(net, x, nodes):
    """Gathers whose indices come from data, and so are checked."""
    for _ in range(nodes // 2):
        x = net.add("Gather", x, net.add("ArgMax", x, axis=1, keepdims=0))
    return x


SHAPES = {f.__name__: f for f in (layers, elementwise, views, branches, appending, lookups)}


def save_nodes(path, name, nodes):
    net = Sketch()
    net.save(path, SHAPES[name](net, "x", nodes))


def save_weights(path, megabytes):
    net, x = Sketch(), "x"
    for _ in range(round(megabytes * 1e6 / (4 << 20))):
        x = net.add("Relu", net.add("MatMul", x, net.weights(1024, 1024)))
    net.save(path, x, 1024)


def load_once(path, backend):
    import edgefuse as ef

    def load_and_run(source):
        model = ef.load(source, backend, cache=False)
        model.run([np.ones(model.inputs[0].shape, np.float32)])
        status = Path("/proc/self/status").read_text()
        return time.process_time(), int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    before = load_and_run(path.with_name("tiny.onnx"))
    print(json.dumps([b - a for a, b in zip(before, load_and_run(path), strict=True)]))


def report(name, unit, sizes, save, path, backend):
    found = []
    for size in sizes:
        save(size)
        command = [sys.executable, __file__, "--backend", backend, "--load", path]
        found.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    cells = [
        f"{size:>6,} {unit}: {seconds:6.2f} s {memory:5.0f} MB"
        for size, (seconds, memory) in zip(sizes, found, strict=True)
    ]
    print(f"{name:12}", *cells, f"time x{found[-1][0] / found[0][0]:.1f}", sep="  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--only", nargs="+", choices=[*SHAPES, "weights"])
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.load:
        load_once(args.load, args.backend)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        save_nodes(path.with_name("tiny.onnx"), "layers", 5)
        for name in args.only or [*SHAPES, "weights"]:
            if name == "weights":
                rows = "MB", args.megabytes, lambda size: save_weights(path, size)
            else:
                rows = "nodes", args.nodes, lambda size, name=name: save_nodes(path, name, size)
            report(name, *rows, path, args.backend)


if __name__ == "__main__":
    main()
