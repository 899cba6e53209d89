"""MobileNetV2, ResNet-50, and MiniLM's and Whisper's encoders, as ONNX files with seeded weights.

The weights keep every layer's activations near unit size, so answers are worth comparing, in
half precision too.
"""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Network:
    """The nodes and weights of a graph that is being written."""

    def __init__(self):
        self.nodes, self.weights = [], []
        self.random = np.random.default_rng(0)

    def node(self, op_type, *inputs, **attributes):
        name = f"{op_type}_{len(self.nodes)}"
        names = [x if isinstance(x, str) else self.weight(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def weight(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.weights.append(numpy_helper.from_array(array, f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, shape, deviation):
        return self.random.standard_normal(shape, np.float32) * deviation

    def near_one(self, count):
        return self.random.uniform(0.8, 1.2, count)

    def serialize(self, inputs, output, shape, opset):
        self.nodes[-1].output[0] = output
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)]
        return self.model(inputs, outputs, opset)

    def model(self, inputs, outputs, opset):
        graph = helper.make_graph(self.nodes, outputs[0].name, inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def _conv_norm(net, x, inputs, outputs, size, *, stride=1, group=1, gain=1.0):
    shape = (outputs, inputs // group, size, size)
    x = net.node(
        *("Conv", x, net.normal(shape, gain / math.sqrt(math.prod(shape[1:])))),
        kernel_shape=[size] * 2,
        strides=[stride] * 2,
        pads=[size // 2] * 4,
        group=group,
    )
    scale, variance = net.near_one(outputs), net.near_one(outputs)
    bias, mean = net.normal(outputs, 0.05), net.normal(outputs, 0.05)
    return net.node("BatchNormalization", x, scale, bias, mean, variance)


def _classifier(net, x, channels, batch):
    x = net.node("Flatten", net.node("GlobalAveragePool", x))
    net.node(
        "Gemm", x, net.normal((1000, channels), channels**-0.5), net.normal(1000, 0.1), transB=1
    )
    image = helper.make_tensor_value_info("input", TensorProto.FLOAT, [batch, 3, 224, 224])
    return net.serialize([image], "logits", [batch, 1000], opset=17)


_RECTIFIER_GAIN = math.sqrt(2)
_INVERTED_RESIDUALS = (  # Expansion, channels, blocks, first stride.
    *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
    *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
)


def mobilenet_v2(batch=1):
    """torchvision's MobileNetV2. `batch` may be a name, for a dynamic axis."""
    net = Network()

    def conv_relu6(x, *sizes, **options):
        return net.node(
            "Clip", _conv_norm(net, x, *sizes, gain=_RECTIFIER_GAIN, **options), 0.0, 6.0
        )

    x, channels = conv_relu6("input", 3, 32, 3, stride=2), 32
    for expansion, outputs, blocks, first_stride in _INVERTED_RESIDUALS:
        for block in range(blocks):
            hidden = channels * expansion
            y = x if expansion == 1 else conv_relu6(x, channels, hidden, 1)
            y = conv_relu6(y, hidden, hidden, 3, stride=1 if block else first_stride, group=hidden)
            y = _conv_norm(net, y, hidden, outputs, 1, gain=0.5 if block else 0.9)
            x, channels = net.node("Add", x, y) if block else y, outputs
    return _classifier(net, conv_relu6(x, channels, 1280, 1), 1280, batch)


def resnet50(batch=1):
    """torchvision's ResNet-50, which strides in the 3x3 convolution of a block."""
    net = Network()

    def conv_relu(x, *sizes, **options):
        return net.node("Relu", _conv_norm(net, x, *sizes, gain=_RECTIFIER_GAIN, **options))

    x, channels = conv_relu("input", 3, 64, 7, stride=2), 64
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 1 if block or width == 64 else 2
            y = conv_relu(conv_relu(x, channels, width, 1), width, width, 3, stride=stride)
            y = _conv_norm(net, y, width, 4 * width, 1, gain=0.4)
            if not block:
                x = _conv_norm(net, x, channels, 4 * width, 1, stride=stride)
            x, channels = net.node("Relu", net.node("Add", y, x)), 4 * width
    return _classifier(net, x, channels, batch)


_WIDTH, _HEADS, _LAYERS, _VOCABULARY, _POSITIONS = 384, 12, 6, 30522, 512


def _linear(net, x, inputs, outputs):
    product = net.node("MatMul", x, net.normal((inputs, outputs), inputs**-0.5))
    return net.node("Add", net.normal(outputs, 0.05), product)


def _layer_norm(net, x):
    centered = net.node("Sub", x, net.node("ReduceMean", x, axes=[-1]))
    variance = net.node("ReduceMean", net.node("Pow", centered, 2.0), axes=[-1])
    y = net.node("Div", centered, net.node("Sqrt", net.node("Add", variance, 1e-12)))
    return net.node("Add", net.node("Mul", y, net.near_one(_WIDTH)), net.normal(_WIDTH, 0.05))


def _extent(net, x, axis):
    return net.node("Unsqueeze", net.node("Gather", net.node("Shape", x), axis), axes=[0])


def _reshape_features(net, x, *features):
    shape = net.node("Concat", _extent(net, x, 0), _extent(net, x, 1), list(features), axis=0)
    return net.node("Reshape", x, shape)


def _attention(net, x, mask):
    def heads(perm):
        y = _reshape_features(net, _linear(net, x, _WIDTH, _WIDTH), _HEADS, _WIDTH // _HEADS)
        return net.node("Transpose", y, perm=perm)

    scores = net.node("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    scores = net.node("Add", net.node("Div", scores, math.sqrt(_WIDTH // _HEADS)), mask)
    mixed = net.node("MatMul", net.node("Softmax", scores, axis=3), heads([0, 2, 1, 3]))
    mixed = _reshape_features(net, net.node("Transpose", mixed, perm=[0, 2, 1, 3]), _WIDTH)
    return _linear(net, mixed, _WIDTH, _WIDTH)


def _feed_forward(net, x):
    x = _linear(net, x, _WIDTH, 4 * _WIDTH)
    gate = net.node("Add", net.node("Erf", net.node("Div", x, math.sqrt(2))), 1.0)
    return _linear(net, net.node("Mul", net.node("Mul", x, gate), 0.5), 4 * _WIDTH, _WIDTH)


def encoder(tokens=64):
    """A BERT of MiniLM's size, spelled as PyTorch exports it. `tokens` may be a name.

    It takes the int64 `input_ids`, `attention_mask` and `token_type_ids`.
    """
    net = Network()
    mask = net.node("Unsqueeze", net.node("Unsqueeze", "attention_mask", axes=[1]), axes=[2])
    mask = net.node("Sub", 1.0, net.node("Cast", mask, to=TensorProto.FLOAT))
    mask = net.node("Mul", mask, np.finfo(np.float32).min)
    length = _extent(net, "input_ids", 1)
    positions = net.node("Slice", np.arange(_POSITIONS)[None], [0], length, [1], [1])
    x = net.node("Gather", net.normal((_VOCABULARY, _WIDTH), 0.5), "input_ids")
    for rows, index in ((2, "token_type_ids"), (_POSITIONS, positions)):
        x = net.node("Add", x, net.node("Gather", net.normal((rows, _WIDTH), 0.2), index))
    x = _layer_norm(net, x)
    for _ in range(_LAYERS):
        x = _layer_norm(net, net.node("Add", _attention(net, x, mask), x))
        x = _layer_norm(net, net.node("Add", _feed_forward(net, x), x))
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, [1, tokens])
        for name in ("input_ids", "attention_mask", "token_type_ids")
    ]
    return net.serialize(inputs, "last_hidden_state", [1, tokens, _WIDTH], opset=11)


WHISPER_HEADS, _WHISPER_LAYERS, _MELS, _FRAMES = 6, 4, 80, 3000


def whisper_weights():
    """For Whisper-tiny's encoder: its two convolutions, its positions, its layers and its last
    norm. A layer has a pair of weights and bias for each of its parts."""
    net = Network()

    def affine(outputs, *inputs):
        return net.normal((outputs, *inputs), math.prod(inputs) ** -0.5), net.normal(outputs, 0.05)

    def norm():
        return net.near_one(_WIDTH).astype(np.float32), net.normal(_WIDTH, 0.05)

    def layer():
        parts = {name: affine(_WIDTH, _WIDTH) for name in ("query", "key", "value", "out")}
        parts |= {"up": affine(4 * _WIDTH, _WIDTH), "down": affine(_WIDTH, 4 * _WIDTH)}
        return parts | {"key": (parts["key"][0], None), "first norm": norm(), "second norm": norm()}

    convolutions = affine(_WIDTH, _MELS, 3), affine(_WIDTH, _WIDTH, 3)
    positions = net.normal((_FRAMES // 2, _WIDTH), 0.5)
    return convolutions, positions, [layer() for _ in range(_WHISPER_LAYERS)], norm()


def whisper(batch=1):
    """Whisper-tiny's encoder, spelled as optimum exports it. It makes 1,500 tokens of 30 s."""
    net, (convolutions, positions, layers, last) = Network(), whisper_weights()
    size = _WIDTH // WHISPER_HEADS

    def gelu(x):
        gate = net.node("Add", net.node("Erf", net.node("Div", x, math.sqrt(2))), 1.0)
        return net.node("Mul", net.node("Mul", x, gate), 0.5)

    def linear(x, weights, bias):
        y = net.node("MatMul", x, weights.T)
        return y if bias is None else net.node("Add", bias, y)

    def heads(x, perm):
        return net.node("Transpose", net.node("Reshape", x, [0, 0, WHISPER_HEADS, size]), perm=perm)

    x = "input"
    for stride, weights in enumerate(convolutions, 1):
        x = gelu(net.node("Conv", x, *weights, pads=[1, 1], strides=[stride]))
    x = net.node("Add", net.node("Transpose", x, perm=[0, 2, 1]), positions)
    for layer in layers:
        y = net.node("LayerNormalization", x, *layer["first norm"])
        q = heads(net.node("Mul", linear(y, *layer["query"]), size**-0.5), [0, 2, 1, 3])
        scores = net.node("MatMul", q, heads(linear(y, *layer["key"]), [0, 2, 3, 1]))
        v = heads(linear(y, *layer["value"]), [0, 2, 1, 3])
        y = net.node("MatMul", net.node("Softmax", scores, axis=-1), v)
        y = net.node("Reshape", net.node("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, _WIDTH])
        x = net.node("Add", x, linear(y, *layer["out"]))
        y = gelu(linear(net.node("LayerNormalization", x, *layer["second norm"]), *layer["up"]))
        x = net.node("Add", x, linear(y, *layer["down"]))
    net.node("LayerNormalization", x, *last)
    features = helper.make_tensor_value_info("input", TensorProto.FLOAT, [batch, _MELS, _FRAMES])
    return net.serialize([features], "hidden", [batch, _FRAMES // 2, _WIDTH], opset=17)
