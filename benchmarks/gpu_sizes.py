"""Times a GPU's program for every size beside the one for `shapes=`, far from the typical sizes.

    python -m benchmarks.gpu_sizes [--backend cuda] [--precision fp16] [--only top_50 encoder]

The figures are the kernels' time on the device. Expected answers are ONNX Runtime's on the CPU.
"""

import argparse

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import edgefuse as ef
from benchmarks import networks
from edgefuse.api.inspection import profile

TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2}


def _graph(shape, build, opset=13):
    net = networks.Network()
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    return net.serialize([x], build(net), None, opset=opset)


def _top(net, count):
    net.nodes.append(helper.make_node("TopK", ["x", count], ["values", "places"]))
    return "values"


def _sorted(net):
    return _top(net, net.node("Gather", net.node("Shape", "x"), [1]))


def _attention(net):
    """Causal, with each head of keys shared by four of queries."""
    k, v = (net.node("Slice", "x", [start], [start + 2], [1]) for start in (0, 2))
    return net.node("Attention", "x", k, v, is_causal=1)


MODELS = {
    "top_50": (
        lambda: _graph([1, "length"], lambda net: _top(net, net.weight([50]))),
        [100, 100_000, 4_000_000],
    ),
    "sort": (lambda: _graph([1, "length"], _sorted), [1000, 100_000]),
    "softmax": (
        lambda: _graph([1, "length"], lambda net: net.node("Softmax", "x")),
        [64, 4000, 4_000_000],
    ),
    "global_pool": (
        lambda: _graph([1, 3, "side", "side"], lambda net: net.node("GlobalAveragePool", "x")),
        [16, 2880],
    ),
    "product": (
        lambda: _graph(
            [1, "length", 1024], lambda net: net.node("MatMul", "x", net.normal((1024, 4096), 0.1))
        ),
        [1, 64, 4096],
    ),
    "attention": (lambda: _graph([1, 8, "length", 64], _attention, opset=23), [64, 4096]),
    "encoder": (lambda: networks.encoder("tokens"), [1, 64, 512]),
    "resnet50": (lambda: networks.resnet50("batch"), [1, 32]),
}


def _feeds(model, size):
    random = np.random.default_rng(0)

    def feed(spec):
        shape = [n if isinstance(n, int) else size for n in spec.shape]
        if spec.dtype.kind == "f":
            return random.random(shape, np.float32)
        return random.integers(1, 30000 if spec.name == "input_ids" else 2, shape)

    return {spec.name: feed(spec) for spec in model.inputs}


def _milliseconds(model, feeds):
    return 1e3 * min(sum(row.seconds for row in profile(model, feeds)) for _ in range(5))


def measure(name, backend, precision):
    """Prints a row for each size, and gives the largest error."""
    build, sizes = MODELS[name]
    data, errors = build(), []
    general, peer = ef.load(data, backend, precision=precision), onnxruntime.InferenceSession(data)
    for size in sizes:
        feeds = _feeds(general, size)
        shapes = {key: x.shape for key, x in feeds.items()}
        models = general, ef.load(data, backend, precision=precision, shapes=shapes)
        (expected,) = peer.run(None, feeds)
        answers = [y for model in models for y in model.run(feeds).values()]
        errors.append(max(np.abs(y - expected).max() for y in answers) / np.abs(expected).max())
        ours, constant = (_milliseconds(model, feeds) for model in models)
        cells = f"{ours:.3f} | {constant:.3f} | {ours / constant:.2f} | {errors[-1]:.0e}"
        print(f"| {name} | {size:,} | {cells} |", flush=True)
    return np.max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--precision", choices=TOLERANCE, default="fp32")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    print(f"{args.backend}: {ef.device(args.backend).name}")
    print("| Model | Size | General, ms | Constant, ms | General / constant | Error |")
    print("|---" * 6 + "|")
    errors = [measure(name, args.backend, args.precision) for name in args.only]
    if not np.max(errors) <= TOLERANCE[args.precision]:
        raise SystemExit("an answer is outside its tolerance")


if __name__ == "__main__":
    main()
