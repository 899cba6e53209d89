"""Small ONNX files, with answers that NumPy gives."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.graphs import noise

WIDTH = 32


def file_of(nodes, inputs, outputs, constants=()):
    """`inputs` and `outputs` give each name's shape; all are float32."""
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in each.items()
        ]
        for each in (inputs, outputs)
    )
    constants = [numpy_helper.from_array(data, name) for name, data in dict(constants).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def perceptron(rows="rows", seed=0, width=WIDTH):
    """A model of two layers, from "x" to "y", and the function that it computes."""
    first, second = (noise(width, width, seed=2 * seed + n) / 4 for n in range(2))
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["product"], "one"),
        helper.make_node("Relu", ["product"], ["hidden"], "rectify"),
        helper.make_node("MatMul", ["hidden", "second"], ["y"], "two"),
    ]
    shape = [rows, width]
    model = file_of(nodes, {"x": shape}, {"y": shape}, {"first": first, "second": second})
    return model, lambda x: np.maximum(x @ first, 0) @ second


def perceptron_bytes(*args, **options):
    model, function = perceptron(*args, **options)
    return model.SerializeToString(), function
