"""The layers of insightface's and rembg's small models, with seeded weights.

Those applications download their own weights from GitHub, under terms of their own.
"""

import math

import numpy as np
from onnx import TensorProto, helper

from benchmarks.networks import Network, mobilenet_v2, resnet50

_LANDMARKS = (-1.1, -1, 1.1, -1, 0, 0.2, -0.9, 1.3, 0.9, 1.3)
"""Eyes, nose and corners of the mouth, in strides from an anchor."""


def _floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _conv(net, x, inputs, outputs, size, *, stride=1, group=1, dilation=1, gain=1.4, bias=None):
    """Batch norms are folded in, as they are in the real files."""
    shape = (outputs, inputs // group, size, size)
    weights = net.normal(shape, gain / math.sqrt(math.prod(shape[1:])))
    return net.node(
        *("Conv", x, weights, net.normal(outputs, 0.05) if bias is None else np.float32(bias)),
        strides=[stride] * 2,
        pads=[size // 2 * dilation] * 4,
        dilations=[dilation] * 2,
        group=group,
    )


def _like(net, x, other, mode):
    """`x` at the size of `other`, as PyTorch exports that."""
    parts = [net.node("Slice", net.node("Shape", y), [n], [n + 2]) for y, n in ((x, 0), (other, 2))]
    return net.node("Resize", x, "", "", net.node("Concat", *parts, axis=0), mode=mode)


def scrfd():
    """SCRFD-500M, the face detector of the pack buffalo_s. Its image's axes are named "?"."""
    net = Network()

    def separable(x, inputs, outputs, stride=1):
        x = net.node("Relu", _conv(net, x, inputs, inputs, 3, stride=stride, group=inputs))
        return net.node("Relu", _conv(net, x, inputs, outputs, 1))

    x = separable(net.node("Relu", _conv(net, "input.1", 3, 16, 3, stride=2)), 16, 16)
    channels, levels = 16, []
    for outputs, blocks in ((40, 2), (72, 3), (152, 2), (288, 6)):
        for block in range(blocks):
            x, channels = separable(x, channels, outputs, 1 if block else 2), outputs
        levels += [_conv(net, x, channels, 16, 1, gain=0.7)] if outputs > 40 else []
    for n in (1, 0):
        levels[n] = net.node("Add", levels[n], _like(net, levels[n + 1], levels[n], "nearest"))
    levels = [_conv(net, x, 16, 16, 3, gain=1) for x in levels]
    for n in (1, 2):
        finer = _conv(net, levels[n - 1], 16, 16, 3, stride=2, gain=1)
        levels[n] = _conv(net, net.node("Add", levels[n], finer), 16, 16, 3, gain=1)
    heads, ends = [separable(separable(x, 16, 64), 64, 64) for x in levels], []
    for gain, bias in ((5, (-1.8,)), (0.1, (3,) * 4), (0.05, _LANDMARKS)):
        for x in heads:  # Each place has two anchors.
            y = _conv(net, x, 64, 2 * len(bias), 3, gain=gain, bias=bias * 2)
            y = net.node("Reshape", net.node("Transpose", y, perm=[2, 3, 0, 1]), [-1, len(bias)])
            ends.append(_floats(net.node("Sigmoid", y) if len(bias) == 1 else y, None, len(bias)))
    return net.model([_floats("input.1", 1, 3, "?", "?")], ends, opset=13)


def mobile_face_net():
    """The face recogniser of buffalo_s, which Immich uses too."""
    net = Network()

    def unit(x, inputs, outputs, size, **options):
        x = _conv(net, x, inputs, outputs, size, gain=1.3, **options)
        return net.node("PRelu", x, net.near_one((outputs, 1, 1)) / 4)

    def bottleneck(x, inputs, hidden, outputs, stride):
        x = unit(unit(x, inputs, hidden, 1), hidden, hidden, 3, stride=stride, group=hidden)
        return _conv(net, x, hidden, outputs, 1, gain=1 if stride == 2 else 0.4)

    x = unit(unit("input.1", 3, 128, 3, stride=2), 128, 128, 3, group=64)
    stages = ((128, 128, 128, 128, 4), (128, 256, 256, 256, 6), (256, 512, 256, 256, 2))
    for inputs, widest, outputs, hidden, blocks in stages:
        x = bottleneck(x, inputs, widest, outputs, 2)
        for _ in range(blocks):
            x = net.node("Add", x, bottleneck(x, outputs, hidden, outputs, 1))
    x = net.node("Conv", unit(x, 256, 512, 1), net.normal((512, 1, 7, 7), 1 / 7), group=512)
    net.node("Gemm", net.node("Flatten", x), net.normal((512, 512), 512**-0.5), transB=1)
    return net.serialize([_floats("input.1", "None", 3, 112, 112)], "embedding", ["None", 512], 13)


def u2netp():
    """The small U²-Net: a U of eleven smaller ones."""
    net = Network()

    def unit(x, inputs, outputs, dilation=1, gain=1.4):
        return net.node("Relu", _conv(net, x, inputs, outputs, 3, dilation=dilation, gain=gain))

    def halved(x):
        return net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)

    def joined(coarse, fine, resized=True):
        coarse = _like(net, coarse, fine, "linear") if resized else coarse
        return net.node("Concat", coarse, fine, axis=1)

    def block(x, inputs, depth):
        """With no depth, it dilates its layers where the others halve their images."""
        dilations = [1] * (depth - 1) + [2] if depth else [1, 2, 4, 8]
        entry = unit(x, inputs, 64, gain=1.1)
        path = [unit(entry, 64, 16)]
        for dilation in dilations[1:]:
            path.append(unit(halved(path[-1]) if dilation == 1 else path[-1], 16, 16, dilation))
        y = path.pop()
        for n in reversed(range(len(path))):
            both = joined(y, path[n], dilations[n + 1] == 1)
            y = unit(both, 32, 16 if n else 64, dilations[n], 1.4 if n else 0.7)
        return net.node("Add", y, entry)

    depths, path = (7, 6, 5, 4, 0, 0), [block("input.1", 3, 7)]
    for depth in depths[1:]:
        path.append(block(halved(path[-1]), 64, depth))
    for n in reversed(range(5)):
        path[n] = block(joined(path[n + 1], path[n]), 128, depths[n])
    sides = [_conv(net, x, 64, 1, 3, gain=1) for x in path]
    sides[1:] = [_like(net, x, sides[0], "linear") for x in sides[1:]]
    fused = _conv(net, net.node("Concat", *sides, axis=1), 6, 1, 1, gain=1)
    masks = [_floats(net.node("Sigmoid", x), 1, 1, 320, 320) for x in (fused, *sides)]
    return net.model([_floats("input.1", 1, 3, 320, 320)], masks, opset=13)


def write(name, folder):
    """insightface takes every file of a folder, so the models of faces have their own."""
    make, place = {
        "scrfd": (scrfd, "faces"),
        "mobile_face_net": (mobile_face_net, "faces"),
        "u2netp": (u2netp, ""),
        "mobilenet_v2": (mobilenet_v2, ""),
        "resnet50": (resnet50, ""),
    }[name]
    (folder / place).mkdir(parents=True, exist_ok=True)
    (folder / place / f"{name}.onnx").write_bytes(make())
