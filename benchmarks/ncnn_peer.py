"""The convolutional benchmark networks in ncnn, on Vulkan. As its own converter would, this folds
batch norm into the weights, and an activation into its convolution."""

import struct
import tempfile
from collections import Counter
from pathlib import Path

import ncnn
import numpy as np
import onnx

_ACTIVATIONS = {"Relu": "9=1", "Clip": "9=3 -23310=2,0.0,6.0"}
_PLAIN = {
    "Add": ("BinaryOp", "0=0"),
    "Relu": ("ReLU", ""),
    "GlobalAveragePool": ("Pooling", "0=1 4=1"),
    "Flatten": ("Flatten", ""),
}
_FLOAT32 = struct.pack("I", 0)
"""Precedes a layer's weights, but not its bias."""


def _layers(graph):
    """Each one's kind, inputs, output, parameters and weights."""
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    nodes = list(graph.node)
    while nodes:
        last = node = nodes.pop(0)
        given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        known, data = [weights[name] for name in node.input if name in weights], b""
        size, stride, pad = (given.get(x, [0])[0] for x in ("kernel_shape", "strides", "pads"))
        if node.op_type == "Conv":
            last = nodes.pop(0)
            scale, bias, mean, variance = (weights[name] for name in last.input[1:])
            scale = scale / np.sqrt(variance + np.float32(1e-5))
            known = known[0] * scale[:, None, None, None], bias - mean * scale
            kind = "Convolution" + "DepthWise" * (given["group"] > 1)
            text = f"0={len(bias)} 1={size} 3={stride} 4={pad} 5=1 6={known[0].size}"
            text += f" 7={given['group']}" * (given["group"] > 1)
            if nodes[0].op_type in _ACTIVATIONS:
                text += f" {_ACTIVATIONS[(last := nodes.pop(0)).op_type]}"
        elif node.op_type == "Gemm":
            kind, text = "InnerProduct", f"0={len(known[1])} 1=1 2={known[0].size}"
        elif node.op_type == "MaxPool":
            kind, text = "Pooling", f"0=0 1={size} 2={stride} 3={pad} 5=1"
        else:
            kind, text = _PLAIN[node.op_type]
        if known:
            data = _FLOAT32 + b"".join(x.tobytes() for x in known)
        yield kind, [x for x in node.input if x not in weights], last.output[0], text, data


def _files(graph):
    """The .param and the .bin. In ncnn, each reader of a tensor takes its own output of a Split."""
    layers = [("Input", [], graph.input[0].name, "", b""), *_layers(graph)]
    readers = Counter(name for layer in layers for name in layer[1])
    copies = {x: [f"{x}_{n}" for n in range(count)] for x, count in readers.items() if count > 1}
    lines, blobs = [], len(layers) + sum(map(len, copies.values()))
    for kind, inputs, output, text, _ in layers:
        inputs = [copies[x].pop() if x in copies else x for x in inputs]
        lines.append(f"{kind} layer{len(lines)} {len(inputs)} 1 {' '.join(inputs)} {output} {text}")
        if parts := copies.get(output):
            lines.append(f"Split layer{len(lines)} 1 {len(parts)} {output} {' '.join(parts)}")
    return "\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]), b"".join(
        x[4] for x in layers
    )


def runner(data, precision, image):
    """A function from a host array to a host array, at batch 1."""
    if not ncnn.get_gpu_count():
        raise SystemExit("ncnn finds no Vulkan device")
    graph, net = onnx.load_from_string(data).graph, ncnn.Net()
    net.opt.use_vulkan_compute = True
    for use in ("packed", "storage", "arithmetic"):
        setattr(net.opt, f"use_fp16_{use}", precision == "fp16")
    text, weights = _files(graph)
    with tempfile.TemporaryDirectory() as folder:
        (layers := Path(folder, "net.param")).write_text(text)
        (values := Path(folder, "net.bin")).write_bytes(weights)
        if net.load_param(str(layers)) or net.load_model(str(values)):
            raise SystemExit("ncnn refuses the network")
    source, result, pixels = graph.input[0].name, graph.output[0].name, image[0]

    def run():
        with net.create_extractor() as extractor:
            extractor.input(source, ncnn.Mat(pixels))
            return np.array(extractor.extract(result)[1])[None]

    return run
