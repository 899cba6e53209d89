"""Small ONNX graphs whose sizes come from their data, and a deep one of tiny kernels."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.networks import Network

FILTERS, MOST_KEPT = 5, 200


def _floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _integers(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.INT64, shape)


def filters():
    """The positive items of each row of `x`, doubled."""
    net, outputs = Network(), []
    for n in range(FILTERS):
        row = net.node("Gather", "x", n)
        kept = net.node("Reshape", net.node("NonZero", net.node("Greater", row, 0.0)), [-1])
        outputs.append(_floats(net.node("Mul", net.node("Gather", row, kept), 2.0), None))
    return net.model([_floats("x", FILTERS, 64)], outputs, opset=17)


def tail():
    """`x[-k:]`, doubled."""
    net = Network()
    net.node("Mul", net.node("Slice", "x", net.node("Neg", "k"), [2**63 - 1], [0]), 2.0)
    return net.serialize([_floats("x", 256, 16), _integers("k", 1)], "y", [None, 16], opset=17)


def deep():
    """300 dense layers, so small that a run is mostly what surrounds its kernels."""
    net, x = Network(), "x"
    for _ in range(300):
        rotation, _ = np.linalg.qr(net.normal((32, 32), 1))
        x = net.node("Tanh", net.node("MatMul", x, rotation))
    return net.serialize([_floats("x", "rows", 32)], "y", ["rows", 32], opset=17)


def suppression():
    net = Network()
    kept = net.node("NonMaxSuppression", "boxes", "scores", [MOST_KEPT], [0.45], [0.25])
    inputs = [_floats("boxes", 1, "boxes", 4), _floats("scores", 1, "classes", "boxes")]
    return net.model(inputs, [_integers(kept, None, 3)], opset=17)


def _yunet_level(net, stride):
    """The centres and sizes of one level's boxes, and their scores."""
    columns = net.node("Div", net.node("Gather", net.node("Shape", "input"), 3), stride)
    count = net.node("Gather", net.node("Shape", f"cls_{stride}"), 1)
    cells = net.node("Unsqueeze", net.node("Range", 0, count, 1), axes=[1])
    grid = net.node(
        "Concat", net.node("Mod", cells, columns), net.node("Div", cells, columns), axis=1
    )
    shift, size = (net.node("Slice", f"bbox_{stride}", [n], [n + 2], [2]) for n in (0, 2))
    centre = net.node("Add", net.node("Cast", grid, to=TensorProto.FLOAT), shift)
    boxes = net.node(
        "Mul", net.node("Concat", centre, net.node("Exp", size), axis=2), float(stride)
    )
    return boxes, net.node("Sqrt", net.node("Mul", f"cls_{stride}", f"obj_{stride}"))


def yunet_with_suppression(path):
    """YuNet, which returns only the boxes of the faces that it keeps."""
    yunet, net = onnx.load(path).graph, Network()
    net.nodes, net.weights = list(yunet.node), list(yunet.initializer)
    levels = [_yunet_level(net, stride) for stride in (8, 16, 32)]
    boxes, scores = (net.node("Concat", *parts, axis=1) for parts in zip(*levels, strict=True))
    scores = net.node("Transpose", scores, perm=[0, 2, 1])
    kept = net.node(
        "NonMaxSuppression", boxes, scores, [MOST_KEPT], [0.3], [0.7], center_point_box=1
    )
    net.node("Gather", boxes, net.node("Gather", kept, 2, axis=1), axis=1)
    return net.serialize([_floats("input", 1, 3, "height", "width")], "faces", [1, None, 4], 11)
