"""The benchmark networks in PyTorch, set up as well as it allows: batch norm folded, channels last,
cuDNN choosing by measurement, and TF32 off."""

from functools import partial

import onnx
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from benchmarks import networks

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
torch.set_grad_enabled(False)
DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _laid_out(x, dtype):
    layout = _LAYOUTS.get(x.ndim, torch.contiguous_format)
    return x.to("cuda", dtype if x.is_floating_point() else x.dtype, memory_format=layout)


def _step(node, following, weights, dtype):
    """A function of the node's inputs that are not weights."""
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    known = [weights[name] for name in node.input if name in weights]
    window = {"stride": given.get("strides"), "padding": given.get("pads", [])[:2]}
    match node.op_type:
        case "Conv":
            scale, bias, mean, variance = (weights[name] for name in following.input[1:])
            scale = scale / (variance + 1e-5).sqrt()
            w, b = known[0] * scale[:, None, None, None], bias - mean * scale
            w, b = _laid_out(w, dtype), _laid_out(b, dtype)
            return partial(functional.conv2d, weight=w, bias=b, groups=given["group"], **window)
        case "MaxPool":
            return partial(functional.max_pool2d, kernel_size=given["kernel_shape"], **window)
        case "Gemm":
            w, b = (_laid_out(x, dtype) for x in known)
            return partial(functional.linear, weight=w, bias=b)
    return {
        "BatchNormalization": lambda x: x,
        "Relu": torch.relu_,
        "Clip": partial(functional.relu6, inplace=True),
        "Add": torch.add,
        "GlobalAveragePool": partial(functional.adaptive_avg_pool2d, output_size=1),
        "Flatten": partial(torch.flatten, start_dim=1),
    }[node.op_type]


def convolutional(data, dtype):
    """One of the convolutional networks, with the file's weights."""
    graph = onnx.load_from_string(data).graph
    weights = {x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in graph.initializer}
    steps = [
        (
            _step(node, after, weights, dtype),
            [x for x in node.input if x not in weights],
            node.output[0],
        )
        for node, after in zip(graph.node, [*graph.node[1:], None], strict=True)
    ]

    def forward(image):
        values = {"input": _laid_out(image, dtype)}
        for step, inputs, output in steps:
            values[output] = step(*[values[name] for name in inputs])
        return values["logits"].float()

    return forward


def encoder(dtype):
    """PyTorch's own encoder at MiniLM's size. Its weights are not the file's."""
    embedding = torch.nn.Embedding(30522, 384).to("cuda", dtype)
    layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
    layers = torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    layers = layers.to("cuda", dtype).eval()
    return lambda tokens: layers(embedding(tokens)).float()


def _on_device(weights, dtype):
    """Nested lists, tuples and dictionaries of arrays, as tensors."""
    if isinstance(weights, dict):
        return {name: _on_device(part, dtype) for name, part in weights.items()}
    if isinstance(weights, list | tuple):
        return [_on_device(part, dtype) for part in weights]
    return None if weights is None else torch.tensor(weights).to("cuda", dtype)


def whisper(dtype):
    """With the file's weights, one product for queries, keys and values, and fused attention."""
    convolutions, positions, layers, last = _on_device(networks.whisper_weights(), dtype)
    width = positions.shape[1]
    for layer in layers:
        layer["key"][1] = torch.zeros_like(layer["query"][1])
        parts = zip(layer["query"], layer["key"], layer["value"], strict=True)
        layer["all"] = [torch.cat(part) for part in parts]

    def forward(x):
        x = x.to(dtype)
        for stride, weights in enumerate(convolutions, 1):
            x = functional.gelu(functional.conv1d(x, *weights, stride=stride, padding=1))
        x = x.transpose(1, 2).contiguous() + positions
        for layer in layers:
            y = functional.layer_norm(x, [width], *layer["first norm"])
            y = functional.linear(y, *layer["all"]).unflatten(2, (3, networks.WHISPER_HEADS, -1))
            y = functional.scaled_dot_product_attention(*y.permute(2, 0, 3, 1, 4).unbind())
            x = x + functional.linear(y.transpose(1, 2).flatten(2), *layer["out"])
            y = functional.layer_norm(x, [width], *layer["second norm"])
            y = functional.gelu(functional.linear(y, *layer["up"]))
            x = x + functional.linear(y, *layer["down"])
        return functional.layer_norm(x, [width], *last).float()

    return forward


def module(model, dtype):
    """A module of one input and one output."""
    model = model.to("cuda", dtype).requires_grad_(False)
    for weights in model.parameters():
        weights.data = _laid_out(weights.data, dtype)
    return lambda x: tree_leaves(model(_laid_out(x, dtype)))[0].float()


def compiled(forward):
    """With the weights frozen into constants."""
    return torch.compile(forward, options={"freezing": True})


def runner(forward, array, *, graphed, on_device, stays=False):
    """A function that runs `forward` to its end, and returns the output: as an array or, if it
    `stays` on the device, as a function that fetches it."""
    resident, source = torch.tensor(array, device="cuda"), torch.from_numpy(array)
    pinned = source.pin_memory()
    for _ in range(3):
        result = forward(resident)
    graph = torch.cuda.CUDAGraph()
    if graphed:
        with torch.cuda.graph(graph):
            result = forward(resident)

    def run():
        if not on_device:
            pinned.numpy()[...] = array
            resident.copy_(pinned, non_blocking=True)
        if graphed:
            graph.replay()
        output = result if graphed else forward(resident)
        if stays:
            torch.cuda.synchronize()
            return lambda: output.cpu().numpy()
        return output.cpu().numpy()

    return run
