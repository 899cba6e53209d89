"""The operands of a convolution or a dense layer, in each way that they can be quantized."""

import math

import numpy as np

SCHEMES = {
    # name: activations, weights, per channel, bias
    "float": ("float32", "float32", False, "float32"),
    "uint8": ("uint8", "uint8", False, "int32"),
    "int8": ("int8", "int8", False, "int32"),
    "per-channel": ("int8", "int8", True, "int32"),
    "int4": ("int8", "int4", True, "int32"),
    "int2": ("int8", "int2", True, "int32"),
    "int16": ("int16", "int8", True, "int64"),
    "int16-per-tensor": ("int16", "int8", False, "int64"),
    "int16-short-bias": ("int16", "int8", True, "int32"),
    "int16-int4": ("int16", "int4", True, "int64"),
    "hybrid": ("float32", "int8", False, "float32"),
    "hybrid-per-channel": ("float32", "int8", True, "float32"),
    "hybrid-int4": ("float32", "int4", True, "float32"),
}
_LARGEST = {"uint8": 127, "int8": 127, "int4": 7, "int2": 1}


def layer_operands(graph, scheme, x_shape, w_shape, axis=0, **declared):
    """The input, weights and bias, and the type and parameters of an output that rarely saturates.

    The outputs lie along `axis` of the weights. Scales for each channel differ a hundredfold.
    """
    dtype, kind, per_channel, bias_type = SCHEMES[scheme]
    channels = w_shape[axis]
    gain = math.sqrt(channels / math.prod(w_shape))
    x = graph.operand(x_shape, dtype, **declared)
    if kind == "float32":
        w = graph.constant(graph.random(w_shape) * np.float32(gain))
    else:
        largest, middle = _LARGEST[kind], 120 * (kind == "uint8")
        spread = graph.rng.permutation(np.geomspace(2, 0.02, channels)) if per_channel else 1
        scales = np.float32(spread * gain / largest * graph.rng.uniform(0.8, 1.2))
        data = (
            graph.random(w_shape, "uint8")
            if middle
            else graph.random(w_shape, "int8", -largest, largest)
        )
        w = graph.constant(data, kind, scale=scales, zero_point=middle, axis=axis % len(w_shape))
    if dtype == "float32":
        bias = graph.constant(graph.random((channels,)))
    else:
        unit = graph.parameters_of(x)["scale"] * scales
        bias = graph.constant(
            np.round(graph.random((channels,)) / unit).astype(bias_type), scale=unit
        )
    return x, w, bias, {"dtype": dtype, **graph.quantization(dtype, 6)}
