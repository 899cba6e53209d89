"""Single operators, over usual shapes and awkward ones. Each case is a model of one node."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Fed:
    """An input of the model. Other arrays are its constants."""

    data: np.ndarray


def _random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def x(*shape):
    return Fed(_random(*shape))


def w(*shape):
    return _random(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def indices(limit, *shape):
    return Fed(np.random.default_rng(shape).integers(0, limit, shape))


def node(op_type, *inputs, outputs=1, opset=20, **attributes):
    """The model's bytes, and its feeds."""
    names = ["" if each is None else f"x{n}" for n, each in enumerate(inputs)]
    given = {name: each for name, each in zip(names, inputs, strict=True) if name}
    feeds = {name: each.data for name, each in given.items() if isinstance(each, Fed)}
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(np.asarray(a), n) for n, a in given.items() if n not in feeds],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds


def conv(shape, outputs, *window, group=1, stride=1, dilation=1):
    return node(
        *("Conv", x(*shape), w(outputs, shape[1] // group, *window), w(outputs)),
        group=group,
        strides=[stride] * len(window),
        dilations=[dilation] * len(window),
        pads=[n // 2 * dilation for n in window] * 2,
    )


def deconv(shape, outputs, window, stride):
    rank, weights = len(shape) - 2, w(shape[1], outputs, *window)
    pads = [(n - stride) // 2 for n in window] * 2
    return node("ConvTranspose", x(*shape), weights, strides=[stride] * rank, pads=pads)


def pool(kind, shape, size, stride):
    rank = len(shape) - 2
    window = {"kernel_shape": [size] * rank, "strides": [stride] * rank}
    return node(f"{kind}Pool", x(*shape), pads=[(size - 1) // 2] * 2 * rank, **window)


def resize(shape, *sizes, mode="linear", **options):
    return node("Resize", x(*shape), None, None, [*shape[:2], *sizes], mode=mode, **options)


def top(k, *shape, axis=-1):
    return node("TopK", x(*shape), [k], axis=axis, outputs=2)


def sample(shape, *grid, **options):
    places = np.tanh(_random(shape[0], *grid, 2))
    return node("GridSample", x(*shape), Fed(places), **options)


def align(shape, count, size, ratio):
    corners = np.random.default_rng(0).uniform(0, shape[2], (count, 2, 2)).astype(np.float32)
    boxes, batches = np.sort(corners, axis=1).reshape(count, 4), np.zeros(count, np.int64)
    sizes = {"output_height": size, "output_width": size, "sampling_ratio": ratio}
    return node("RoiAlign", x(*shape), Fed(boxes), Fed(batches), **sizes)


def norm(kind, shape, count, **options):
    return node(f"{kind}Normalization", x(*shape), w(count), w(count), **options)


def lstm(steps, batch, size):
    weights = (_random(1, 4 * size, size + n)[..., :size] / np.float32(size**0.5) for n in (0, 1))
    return node("LSTM", x(steps, batch, size), *weights, hidden_size=size)


CASES = {
    "Conv 3x3, 64 channels": lambda: conv((1, 64, 56, 56), 64, 3, 3),
    "Conv 3x3, 3 channels": lambda: conv((1, 3, 320, 320), 16, 3, 3, stride=2),
    "Conv 3x3, to 3 channels": lambda: conv((1, 32, 128, 128), 3, 3, 3),
    "Conv 3x3, 37 to 53 channels": lambda: conv((1, 37, 45, 61), 53, 3, 3),
    "Conv 3x3, dilated": lambda: conv((1, 128, 33, 33), 128, 3, 3, dilation=6),
    "Conv 3x3, groups of 4": lambda: conv((1, 128, 56, 56), 128, 3, 3, group=32),
    "Conv 3x3, groups of 8": lambda: conv((1, 152, 28, 28), 152, 3, 3, group=19),
    "Conv 3x3, groups of 24": lambda: conv((1, 216, 28, 28), 216, 3, 3, group=9),
    "Conv 1x1, 512 channels": lambda: conv((1, 512, 14, 14), 512, 1, 1),
    "Conv 1x7": lambda: conv((1, 128, 17, 17), 128, 1, 7),
    "Conv 7x7, depthwise": lambda: conv((1, 96, 56, 56), 96, 7, 7, group=96),
    "Conv 3x3, depthwise": lambda: conv((1, 144, 56, 56), 144, 3, 3, group=144),
    "Conv 5x5, depthwise, 3 channels": lambda: conv((1, 3, 256, 256), 3, 5, 5, group=3),
    "Conv 1-D": lambda: conv((1, 128, 2000), 128, 7),
    "Conv 1-D, depthwise": lambda: conv((1, 256, 500), 256, 31, group=256),
    "Conv 3-D": lambda: conv((1, 32, 8, 28, 28), 32, 3, 3, 3),
    "Conv 3-D, 1 channel": lambda: conv((1, 1, 32, 48, 48), 16, 3, 3, 3),
    "Conv 3-D, depthwise": lambda: conv((1, 54, 8, 28, 28), 54, 3, 3, 3, group=54),
    "ConvTranspose 2x2": lambda: deconv((1, 128, 32, 32), 64, (2, 2), 2),
    "ConvTranspose 4x4": lambda: deconv((1, 64, 32, 32), 32, (4, 4), 2),
    "ConvTranspose 1-D": lambda: deconv((1, 128, 200), 64, (16,), 8),
    "MatMul, weights": lambda: node("MatMul", x(197, 384), w(384, 1536)),
    "MatMul, one row": lambda: node("MatMul", x(1, 2048), w(2048, 1000)),
    "MatMul, odd sizes": lambda: node("MatMul", x(131, 257), w(257, 67)),
    "MatMul, activations": lambda: node("MatMul", x(12, 197, 64), x(12, 64, 197)),
    "MatMul, many small": lambda: node("MatMul", x(4096, 4, 8), x(4096, 8, 4)),
    "LSTM": lambda: lstm(100, 1, 256),
    "LSTM, batch 16": lambda: lstm(50, 16, 128),
    "MaxPool 3x3": lambda: pool("Max", (1, 64, 112, 112), 3, 2),
    "MaxPool 13x13": lambda: pool("Max", (1, 256, 20, 20), 13, 1),
    "MaxPool 9x9, 1 channel": lambda: pool("Max", (1, 1, 480, 640), 9, 1),
    "MaxPool 31x31, 3 channels": lambda: pool("Max", (1, 3, 256, 256), 31, 1),
    "MaxPool 3x3, 17 channels": lambda: pool("Max", (1, 17, 128, 128), 3, 1),
    "MaxPool 3-D": lambda: pool("Max", (1, 32, 16, 56, 56), 2, 2),
    "AveragePool 3x3": lambda: pool("Average", (1, 192, 35, 35), 3, 1),
    "AveragePool 11x11, 3 channels": lambda: pool("Average", (1, 3, 256, 256), 11, 1),
    "GlobalAveragePool": lambda: node("GlobalAveragePool", x(1, 96, 112, 112)),
    "Resize nearest": lambda: resize((1, 128, 40, 40), 80, 80, mode="nearest"),
    "Resize linear, up": lambda: resize((1, 64, 64, 64), 128, 128),
    "Resize linear, up 8 times": lambda: resize((1, 21, 64, 64), 512, 512),
    "Resize linear, down": lambda: resize((1, 3, 1080, 1920), 360, 640),
    "Resize cubic": lambda: resize((1, 3, 240, 320), 480, 640, mode="cubic"),
    "Resize antialiased": lambda: resize((1, 3, 720, 1280), 224, 224, antialias=1),
    "Resize antialiased, cubic": lambda: resize(
        (1, 3, 480, 640), 224, 224, mode="cubic", antialias=1
    ),
    "GridSample, 3 channels": lambda: sample((1, 3, 256, 256), 256, 256),
    "GridSample, 32 channels": lambda: sample((8, 32, 40, 40), 300, 4),
    "GridSample, border": lambda: sample((1, 64, 64, 64), 64, 64, padding_mode="border"),
    "RoiAlign": lambda: align((1, 256, 50, 50), 100, 7, 2),
    "RoiAlign, adaptive": lambda: align((1, 64, 50, 50), 100, 7, 0),
    "TopK 50 of 32,000": lambda: top(50, 4, 32000),
    "TopK 300 of 672,000": lambda: top(300, 1, 672000),
    "TopK 5 of 1,000": lambda: top(5, 256, 1000),
    "TopK 2 of 8": lambda: top(2, 8192, 8),
    "TopK, all": lambda: top(20000, 1, 20000),
    "TopK, first axis": lambda: top(3, 64, 4096, axis=0),
    "ArgMax, channels": lambda: node("ArgMax", x(1, 21, 256, 256), axis=1),
    "ArgMax, rows": lambda: node("ArgMax", x(32, 32000), axis=1),
    "CumSum, rows": lambda: node("CumSum", x(64, 8192), 1),
    "CumSum, columns": lambda: node("CumSum", x(1024, 512), 0),
    "Softmax, rows": lambda: node("Softmax", x(12, 197, 197)),
    "Softmax, channels": lambda: node("Softmax", x(1, 21, 128, 128), axis=1),
    "Softmax, pairs": lambda: node("Softmax", x(100000, 2)),
    "LayerNormalization": lambda: norm("Layer", (1500, 384), 384),
    "InstanceNormalization": lambda: norm("Instance", (1, 64, 128, 128), 64),
    "GroupNormalization": lambda: norm("Group", (1, 320, 64, 64), 320, num_groups=32, opset=21),
    "LRN": lambda: node("LRN", x(1, 64, 56, 56), size=5),
    "ReduceSum, middle": lambda: node("ReduceSum", x(64, 300, 50), [1]),
    "ReduceMax, short rows": lambda: node("ReduceMax", x(200000, 3), [1]),
    "ReduceMean, all": lambda: node("ReduceMean", x(1000, 1000)),
    "Transpose, channels last": lambda: node("Transpose", x(1, 64, 112, 112), perm=[0, 2, 3, 1]),
    "Transpose, 3 channels": lambda: node("Transpose", x(1, 640, 640, 3), perm=[0, 3, 1, 2]),
    "Transpose, heads": lambda: node("Transpose", x(1, 1500, 6, 64), perm=[0, 2, 1, 3]),
    "DepthToSpace": lambda: node("DepthToSpace", x(1, 48, 128, 128), blocksize=4, mode="CRD"),
    "Concat, last axis": lambda: node("Concat", x(100000, 4), x(100000, 1), axis=1),
    "Pad, reflect": lambda: node("Pad", x(1, 32, 128, 128), [0, 0, 4, 4] * 2, mode="reflect"),
    "Slice, strided": lambda: node("Slice", x(1, 3, 640, 640), [1, 1], [640] * 2, [2, 3], [2, 2]),
    "Tile": lambda: node("Tile", x(300, 1, 7), [1, 100, 3]),
    "Gather, rows": lambda: node("Gather", w(30000, 384), indices(30000, 2048)),
    "Gather, last axis": lambda: node("Gather", x(64, 8400), indices(8400, 3000), axis=1),
    "GatherElements": lambda: node("GatherElements", x(512, 512), indices(512, 512, 512), axis=1),
    "ScatterND": lambda: node(
        "ScatterND", x(8192, 64), indices(8192, 4096, 1), x(4096, 64), reduction="add"
    ),
    "Add, by channel": lambda: node("Add", x(1, 64, 112, 112), x(1, 64, 1, 1)),
    "Where": lambda: node("Where", Fed(_random(512, 512) > 0), x(4, 512, 512), np.float32(0)),
    "Gelu": lambda: node("Gelu", x(197, 3072)),
    "Sigmoid": lambda: node("Sigmoid", x(84, 8400)),
    "Pow": lambda: node("Pow", Fed(np.abs(_random(512, 512))), np.float32(2.2)),
    "Log": lambda: node("Log", Fed(np.abs(_random(512, 512)))),
    "NonZero": lambda: node("NonZero", Fed(_random(512, 512) > 1)),
    "DynamicQuantizeLinear": lambda: node("DynamicQuantizeLinear", x(384, 1536), outputs=3),
}
